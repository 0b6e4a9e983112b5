"""A conversation about one recording: the forms in which corpora write it, and the one form in which cuts hold it."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lhotse_ext.errors import DataError

#: Where the recording is heard, in a user's turn.
AUDIO = "<audio>"

#: Turns in order. Each has a ``role``, which is system, user or assistant, and its ``content`` as text.
Messages = list[dict[str, str]]

_ROLES = {"system": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")
_AUDIO_KEYS = ("audio", "audio_url", "audio_path", "path", "url")
_FORM = 'Write a list such as [{"role": "user", "content": "<audio> Who speaks?"}, {"role": "assistant", ...}].'


def read_messages(value: Any) -> Messages:
    """The turns in a list as transformers or ShareGPT write it, or in a table's cell that spells out such a list.

    :raises DataError: it is no conversation about one recording.
    """
    turns = _as_list(value)
    if not turns or not all(isinstance(turn, Mapping) for turn in turns):
        raise DataError(f"the messages are {value!r:.60}. {_FORM}")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    places = sum(each["content"].count(AUDIO) for each in messages if each["role"] == "user")
    if (count := max(places, len(recordings_in(turns)))) > 1:
        raise several_recordings(count)
    if not any(each["role"] == "user" for each in messages):
        raise DataError("the messages have no turn of the user's, in which the recording could be heard. Add one.")
    return messages


def exchange(instruction: str, answer: str = "", system: str = "", history: Any = None) -> Messages:
    """The conversation of one instruction, and of its answer and a system message where those are not empty.

    :param history: the exchanges before it, each a list of an instruction and an answer.
    """
    turns = [("system", system)] if system else []
    for earlier in _as_list(history):
        if not isinstance(earlier, list | tuple) or len(earlier) != 2:
            raise DataError(f"the history holds {earlier!r:.60}. Make each item a list of a question and its answer.")
        turns += zip(("user", "assistant"), earlier, strict=True)
    turns += [("user", instruction or AUDIO), *([("assistant", answer)] if answer else [])]
    return read_messages([{"role": role, "content": content} for role, content in turns])


def turn_with_audio(messages: Messages) -> int:
    """The index of the user's turn that has the recording: the one that says so, or else the first."""
    users = [index for index, each in enumerate(messages) if each["role"] == "user"]
    return next((index for index in users if AUDIO in messages[index]["content"]), users[0])


def is_answered(messages: Messages) -> bool:
    """Whether the assistant says anything once it has heard the recording."""
    return any(each["role"] == "assistant" for each in messages[turn_with_audio(messages) :])


def check_answered(messages: Messages) -> None:
    """Refuse a conversation from which nothing about the recording can be learnt."""
    if not is_answered(messages):
        raise DataError("no answer of the assistant's follows the recording. Add one, or remove the row.")


def recordings_in(value: Any) -> list[str]:
    """The audio files that the turns themselves name, as in ``{"type": "audio", "path": "a.wav"}``."""
    turns = [turn for turn in _as_list(value) if isinstance(turn, Mapping)]
    parts = [part for turn in turns if isinstance(content := turn.get("content"), list) for part in content]
    named = (next(filter(None, map(each.get, _AUDIO_KEYS)), None) for each in (*turns, *filter(_is_audio, parts)))
    names = (name.get("url") if isinstance(name, Mapping) else name for name in named)
    return [name for name in names if isinstance(name, str)]


def several_recordings(count: int) -> DataError:
    """The rejection of a row that has more recordings than a cut can."""
    return DataError(f"it has {count} recordings, and a row may have only one. Join them, or give each its own row.")


def _as_list(value: Any) -> list[Any]:
    """A cell holds JSON, or Python's own spelling if pandas wrote it. What is no list gives an empty one."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return _as_list(parse(value.strip()))
    return value if isinstance(value, list) else []


def _is_audio(part: Any) -> bool:
    return isinstance(part, Mapping) and "audio" in str(part.get("type"))


def _message(turn: Mapping[str, Any], number: int) -> dict[str, str]:
    name = turn.get("role") or turn.get("from")
    if (role := _ROLES.get(str(name).strip().lower())) is None:
        raise DataError(f"message {number} has the role {name!r:.40}. Make it system, user or assistant.")
    if turn.get("tool_calls") or turn.get("function_call") or 0 in (turn.get("weight"), turn.get("loss")):
        raise DataError(f"message {number} calls a tool or is marked not to be learnt. Remove that, or the row.")
    content = turn["value"] if turn.get("content") is None and "value" in turn else turn.get("content")
    parts = content if isinstance(content, list) else [content]
    if role != "user" and any(map(_is_audio, parts)):
        raise DataError(f"message {number} has a recording, as only the user's may. Give spoken answers as pairs.")
    texts = [AUDIO if _is_audio(part) else part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if role == "user" and not content and recordings_in([turn]):
        texts = [AUDIO]
    if not all(isinstance(text, str | int | float) and text == text for text in texts):  # NaN is an empty cell.
        raise DataError(f"message {number} holds {content!r:.60}, which is neither text nor the recording. Mend it.")
    text = " ".join(map(str, texts))
    if role == "assistant" and not text.strip():
        raise DataError(f"message {number}, the assistant's, is empty. Fill it in.")
    if not text.isascii() and text.encode(errors="replace").decode() != text:
        raise DataError(f"message {number} holds half of a character. Retype it.")
    return {"role": role, "content": text}
