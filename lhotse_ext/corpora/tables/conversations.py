"""Rows that hold a conversation about their recording: ``messages``, or an instruction and an answer as text."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lhotse_ext.corpora.names import fold, meaning_of
from lhotse_ext.corpora.tables.choices import choice_columns, typed, with_choices
from lhotse_ext.errors import DataError
from lhotse_ext.text.conversations import (
    Messages,
    check_answered,
    exchange,
    is_answered,
    read_messages,
    recordings_in,
    several_recordings,
)

#: A column of messages. Hugging Face may store a list of turns as a list of roles beside a list of contents.
_MESSAGES = re.compile(r"(messages|conversations?|dialog(ue)?|chat)(?P<roles>\.(role|from))?", re.IGNORECASE)
_INSTRUCTION = re.compile(r"(text|user)?(instruction|prompt|question|query|request|user|input)(text)?")
_ANSWER = re.compile(r"(text)?(answer|response|output|reply|assistant|completion|target)s?(text)?")
_NUMBERED = re.compile(r"(audio|wav|speech|clip|file)(_?(path|file))?_?[2-9b](_(path|file))?", re.IGNORECASE)
_HISTORY = re.compile("history")
_SYSTEM = re.compile(r"system(prompt|message|instruction)?")


@dataclass(frozen=True)
class ChatColumns:
    """The columns that make up each row's conversation. Its messages win over its instruction and answer."""

    messages: Sequence[str] = ()
    #: Their cells are joined, as are Alpaca's ``instruction`` and ``input``.
    instruction: Sequence[str] = ()
    answer: Sequence[str] = ()
    system: Sequence[str] = ()
    #: Holds the exchanges before the instruction, as LLaMA-Factory writes them.
    history: Sequence[str] = ()
    #: The options of a question, which are added to it.
    choices: Sequence[str] = ()
    #: Columns such as ``audio2``. A row that fills one is about several recordings.
    further_audio: Sequence[str] = ()
    #: Whether the corpus has answers. One that has none serves to ask a model.
    has_answers: bool = True

    @property
    def names(self) -> set[str]:
        """All these columns."""
        return {*self.messages, *self.instruction, *self.answer, *self.system, *self.history, *self.choices}

    def read(self, values: Mapping[str, Any], has_transcript: bool = False) -> Messages | None:
        """A row's conversation. Beside a transcript it may have none.

        :raises DataError: it is missing or cannot be used.
        """
        if further := [column for column in self.further_audio if values.get(column)]:
            raise DataError(
                f"{further[0]!r} holds audio too, so {several_recordings(1 + len(further))} "
                "To hear one column alone, pass --column audio=NAME."
            )
        system = _joined(values, self.system)
        if turns := next(filter(None, (_turns_in(values, column) for column in self.messages)), None):
            messages = read_messages(turns)
            if system and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
        else:
            instruction, answer = _joined(values, self.instruction), _joined(values, self.answer)
            if not answer and has_transcript:
                return None
            if not answer and (self.has_answers or not instruction):
                column = next(iter([*self.answer, *self.messages, *self.instruction]))
                raise DataError(f"the column {column!r} is empty. Fill it in.")
            instruction = with_choices(instruction, [values.get(column) for column in self.choices], answer)
            messages = exchange(instruction, answer, system, next(map(values.get, self.history), None))
        if self.has_answers:
            check_answered(messages)
        return messages


def find_chat(
    path: Path,
    rows: Sequence[Mapping[str, Any]],
    free: Sequence[str],
    files: Sequence[str],
    roles: Mapping[str, Sequence[str]],
) -> ChatColumns | None:
    """The columns of the conversations in a sample of ``rows``, if they have any.

    :param free: the columns that have no role yet, but for those in ``files``, which hold audio or name it.
    :param roles: those that have one, with the user's choices.
    :raises DataError: if several columns could hold the instruction, or the answer.
    """

    def named(role: str, pattern: re.Pattern[str]) -> list[str]:
        filled = (c for c in free if pattern.fullmatch(fold(c)) and any(row.get(c) not in ("", None) for row in rows))
        return list(roles.get(role, filled))

    messages = roles.get("messages", [c for c in free if any(holds_messages(c, row) for row in rows)])
    instruction, answer = named("instruction", _INSTRUCTION), named("answer", _ANSWER)
    answer = [column for column in answer if column not in instruction]
    if roles.get("text") and "answer" not in roles:  # A transcribed corpus may list all the answers that it accepts.
        answer = [column for column in answer if not any(isinstance(row.get(column), list) for row in rows)]
    if messages and not roles.get("answer") and all(any(row.get(c) for c in messages) for row in rows):
        instruction, answer = [], []
    # Without an instruction the recording must be the question, as it is in a column such as "question_audio".
    is_spoken = (meaning_of(roles["audio"][0]) or [""])[0] == "source_audio"
    answers_speech = roles.get("answer") or (roles.get("text") and is_spoken)
    only_asks = not roles.get("text") and (roles.get("instruction") or "instruction" in map(fold, instruction))
    if not (messages or (answer and (instruction or answers_speech)) or only_asks):
        return None
    instruction.sort(key=lambda column: fold(column) == "input")
    for role, columns in ("instruction", [c for c in instruction if fold(c) != "input"]), ("answer", answer):
        if any(len({str(row.get(column) or "") for column in columns} - {""}) > 1 for row in rows):
            raise DataError(
                f"{path}: the {role} could be in column {' or '.join(map(repr, columns))}. "
                f"Choose one with --column {role}=NAME."
            )
    system, history, choices = named("system", _SYSTEM), named("history", _HISTORY), choice_columns(free)
    further = [column for column in files if _NUMBERED.fullmatch(column)]
    chat = ChatColumns(messages, instruction, answer, system, history, choices, further, has_answers=False)
    return replace(chat, has_answers=bool(answer) or any(_has_answer(chat, row) for row in rows))


def _has_answer(chat: ChatColumns, values: Mapping[str, Any]) -> bool:
    with suppress(DataError):  # The row will be rejected for it.
        if messages := chat.read(values):
            return is_answered(messages)
    return False


def holds_messages(column: str, values: Mapping[str, Any]) -> bool:
    """Whether a column is named for messages, and holds turns in this row. ``conversation`` may well be an id."""
    value = values.get(column)
    if not (name := _MESSAGES.fullmatch(column.strip())) or not isinstance(value, list | str):
        return False
    if name["roles"]:
        return isinstance(value, list)
    # A list of objects with these keys, which {"conversations": [clip, clip]} is not.
    first = value[:2000] if isinstance(value, str) else str([list(turn) for turn in value[:1] if type(turn) is dict])
    return bool(re.match(r"""\s*\[.*["'](content|value)["']""", first, re.DOTALL))


def _turns_in(values: Mapping[str, Any], column: str) -> Any:
    """The cell of a column of messages, with a list of roles and a list of contents put together again."""
    stem, _, key = column.rpartition(".")
    names = values.get(column)
    contents = values.get(f"{stem}.{'value' if key == 'from' else 'content'}")
    if isinstance(names, list) and isinstance(contents, list) and len(names) == len(contents):
        return [{"role": name, "content": content} for name, content in zip(names, contents, strict=True)]
    return names.strip() if isinstance(names, str) else names


def named_recordings(values: Mapping[str, Any]) -> list[str]:
    """The audio files that a row's messages name themselves."""
    return [name for column in values if holds_messages(column, values) for name in recordings_in(values[column])]


def _joined(values: Mapping[str, Any], columns: Sequence[str]) -> str:
    """The filled cells as they were typed, line breaks included, each a paragraph."""
    cells = []
    for column in columns:
        value = values.get(column)
        if isinstance(value, list) and len(value) > 1:
            raise DataError(f"{column!r} holds a list of {len(value)}. Give each its own row.")
        value = next(iter(value), None) if isinstance(value, list) else value
        cells.append(typed(value))
    return "\n\n".join(dict.fromkeys(filter(None, cells)))
