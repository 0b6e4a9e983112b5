"""The token ids that Whisper is fine-tuned on."""

import logging
import re
from typing import Any

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.models.sources import ModelSource

_ENGLISH_ONLY_END = 50256  # This is GPT-2's end token. The multilingual vocabulary is one token longer.
# Whisper's tokenizers differ in which of these they know, and spell the others out as text.
_TAG = re.compile(r"<\|[^|<>]*\|>")

_log = logging.getLogger(__name__)


class WhisperLabels:
    """A label is the language, the task, no-timestamps, the text and the end. The model adds the start token.

    English-only models have no language or task token.
    """

    def __init__(self, source: ModelSource, language: str | None, task: str) -> None:
        from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE

        from lhotse_ext.models.tokenizer_files import load_tokenizer

        self._tokenizer = load_tokenizer(source.name).tokenizer
        self._end, self._no_timestamps = self._id("endoftext"), self._id("notimestamps")
        if self._end is None or self._no_timestamps is None:
            raise source.error("its tokenizer is not Whisper's")
        self.multilingual = self._end != _ENGLISH_ONLY_END
        codes = {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE
        known = [code for code in LANGUAGES if self._id(code) is not None] if self.multilingual else ["en"]
        self._codes = {name: code for name, code in codes.items() if code in known}

        tasks = ("transcribe", "translate") if self.multilingual else ("transcribe",)
        if task not in tasks:
            raise ConfigError(f"For {source.name!r}, task must be {' or '.join(tasks)}, not {task!r}.")
        self._task, self._language = self._id(task), language
        self._overruled: set[str] = set()
        try:
            self._prefix(language or "en")
        except DataError as error:
            raise ConfigError(str(error)) from None

    def encode(self, text: str, language: str | None) -> list[int]:
        """The label for ``text``. The clip's own ``language`` counts only if none was set for all clips."""
        if tag := _TAG.search(text):
            raise DataError(
                f"The transcript holds the tag {tag[0]!r:.40}, but it may hold no timestamp, no-speech, language, "
                "start or end token. Leave only the words in it, or remove the clip."
            )
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if self._language and language:
            self._warn_if_overruled(str(language), self._language)
        return [*self._prefix(self._language or language), self._no_timestamps, *ids, self._end]

    def _warn_if_overruled(self, own: str, chosen: str) -> None:
        if own not in self._overruled and self._code(own) != self._code(chosen):
            self._overruled.add(own)
            _log.warning(
                f"Clips whose language is {own!r} are labelled as {chosen!r}, which was set for all clips. "
                "If that is not meant, set language to theirs, or to null (None) for each clip's own."
            )

    def _code(self, language: str) -> str | None:
        name = language.strip().lower()
        return self._codes.get(name) or self._codes.get(re.split("[-_]", name)[0])  # As in zh-CN and en_us.

    def _prefix(self, language: str | None) -> list[int]:
        if not language and self.multilingual:
            raise DataError('The clip has no language. Give it one, or set one for all, as in language="en".')
        code = self._code(str(language or "en"))
        if code is None and self.multilingual:
            raise DataError(f"This model has no language {language!r}. Use a code or name such as de or German.")
        if code is None:
            raise DataError(f"This model is English-only. For the language {language!r}, use a multilingual one.")
        return [self._id(code), self._task] if self.multilingual else []

    def _id(self, token: str) -> Any:
        """The id of ``<|token|>``, or None if the vocabulary lacks it."""
        return self._tokenizer.token_to_id(f"<|{token}|>")
