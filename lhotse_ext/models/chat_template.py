"""A conversation as the ids that a tokenizer's own chat template gives, with the assistant's turns told apart.

Few templates mark those turns, and many write a turn differently once another follows it. So the whole conversation
is rendered once, with each answer between two characters that no text has, and is then tokenized without them.
"""

import json
import os
import re
from typing import Any, NamedTuple

import numpy as np

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extras import require
from lhotse_ext.text.conversations import AUDIO, Messages, turn_with_audio

# Unicode keeps these noncharacters for a program's own use.
_OPEN, _CLOSE, _AUDIO, _BREAK = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_OURS = re.compile(f"[{_OPEN}-{_BREAK}]")
_EDGE = re.compile(f"[{_OPEN}{_CLOSE}]")


class ChatTokens(NamedTuple):
    """A conversation's ids, without any for its recording."""

    ids: list[int]
    #: For each id, whether it belongs to one of the assistant's turns or ends one.
    answered: list[bool]
    #: How many of the ids come before the recording.
    before_audio: int


class ChatTemplate:
    """
    :param tokenizer: a hub name, a folder or a fast tokenizer of transformers, with a chat template.
    :ivar end_ids: the ids that end an answer.
    :ivar filler: an id of plain text, for places whose embedding is replaced or never seen.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer = _loaded(tokenizer)
        try:
            probe = self._render(
                [{"role": "user", "content": "?"}, {"role": "assistant", "content": f"{_OPEN}A{_CLOSE}"}]
            )
        except DataError as error:
            raise ConfigError(f"{tokenizer.name_or_path}: {error}") from None
        # DeepSeek's turns, among others, begin with tokens that are not declared special.
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        markers = {each.content for each in added if each.special or (each.content.strip() and each.content in probe)}
        self._marker = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        self._backend = _with_breaks(tokenizer.backend_tokenizer, markers)
        self._audio_id = self._backend.token_to_id(_AUDIO)

        closing = probe.rpartition(_CLOSE)[2]
        end = self._marker.search(closing)
        if not (end or tokenizer.eos_token):
            raise ConfigError(f"{tokenizer.name_or_path} has no token that ends an answer. Give it an eos_token.")
        #: What must follow the last answer if the template ends it with no token, or a model would never stop.
        self._missing_end = "" if end else tokenizer.eos_token
        closing = closing[: end.end()] if end else closing.rstrip()
        self._end = re.compile(rf"\s*(?:{self._marker.pattern})|{re.escape(closing)}|")
        ends = {self._backend.token_to_id(end[0]) if end else None, tokenizer.eos_token_id}
        self.end_ids: list[int] = sorted(each for each in ends if each is not None)
        self.filler: int = self._backend.encode("_").ids[-1]

    def encode(self, messages: Messages) -> ChatTokens:
        """:raises DataError: the template refuses the conversation, or leaves some of it out."""
        # The pieces are in turn the template's and the users' text, and an answer.
        pieces = _EDGE.split(self._render(self._marked(messages)))
        if len(pieces) != 1 + 2 * sum(each["role"] == "assistant" for each in messages):
            raise DataError("The chat template leaves out one of the answers. Give each its own row.")
        text, spans = pieces[0], []
        for answer, rest in zip(pieces[1::2], pieces[2::2], strict=True):
            end = len(text) + len(answer) + len(self._end.match(rest)[0])  # type: ignore[index]
            spans.append((len(text.rstrip(" ")), end))  # A space in front belongs to the first word.
            text += answer + rest
        if self._missing_end and messages[-1]["role"] == "assistant":
            text += self._missing_end
            spans[-1] = (spans[-1][0], len(text))

        encoding = self._backend.encode(text, add_special_tokens=False)
        ids, (starts, ends) = encoding.ids, np.transpose(encoding.offsets)
        if ids.count(self._audio_id) != 1:
            raise DataError("The chat template leaves out or repeats the turn with the recording. Use another.")
        answered = np.zeros(len(ids), bool)
        for start, end in spans:
            answered |= (ends > start) & (starts < end)
        place = ids.index(self._audio_id)
        return ChatTokens(ids[:place] + ids[place + 1 :], np.delete(answered, place).tolist(), place)

    def prompt(self, messages: Messages) -> ChatTokens:
        """The ids up to where the answer to the user's last turn begins, exactly as training has them."""
        last = max(index for index, each in enumerate(messages) if each["role"] == "user")
        ids, answered, before_audio = self.encode([*messages[: last + 1], {"role": "assistant", "content": "A"}])
        first = max(index for index in range(1, len(ids)) if answered[index] and not answered[index - 1])
        return ChatTokens(ids[:first], answered[:first], before_audio)

    def _marked(self, messages: Messages) -> Messages:
        heard, marked = turn_with_audio(messages), []
        for index, message in enumerate(messages):
            text = message["content"]
            if found := _OURS.search(text):
                raise DataError(f"Message {index + 1} holds {found[0]!r}, which is not a character. Remove it.")
            if index == heard:
                text = text.replace(AUDIO, _AUDIO) if AUDIO in text else f"{_AUDIO} {text}"
            text = self._marker.sub(lambda marker: _BREAK.join(marker[0]), text)
            if message["role"] == "assistant":  # Inside the white space, which the template may trim.
                text = text.replace(text.strip(), f"{_OPEN}{text.strip()}{_CLOSE}", 1)
            marked.append({"role": message["role"], "content": text})
        return marked

    def _render(self, messages: Messages) -> str:
        from jinja2 import TemplateError

        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False)
        except TemplateError as error:
            raise DataError(f"The chat template refuses the conversation ({error}). Change its turns.") from None


def _loaded(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | os.PathLike):
        transformers = require("transformers", "train", "A chat template")
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(
                f"Cannot load the tokenizer {tokenizer!r} ({cause}). Give a hub name or a folder."
            ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"{tokenizer!r:.80} has no chat template. Pass a fast tokenizer of transformers, or its name."
        )
    if not tokenizer.chat_template:
        raise ConfigError(
            f"The tokenizer {tokenizer.name_or_path!r} has no chat template. Choose the model's instruction-tuned "
            "version, or put a chat_template.jinja into its folder."
        )
    return tokenizer


def _with_breaks(backend: Any, markers: set[str]) -> Any:
    """A copy that has a token for the recording, and reads a marker with breaks in it as plain text.

    It looks for markers first, and only then removes the breaks.
    """
    from tokenizers import AddedToken, Tokenizer

    parts = json.loads(backend.to_str())
    for token in parts["added_tokens"]:
        token["normalized"] &= token["content"] not in markers
    steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}, parts["normalizer"]]
    parts["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
    copy = Tokenizer.from_str(json.dumps(parts | dict.fromkeys(("post_processor", "truncation", "padding"))))
    copy.add_special_tokens([AddedToken(_AUDIO, normalized=False)])
    return copy
