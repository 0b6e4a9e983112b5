"""Whisper's tokens: its languages, and the prompt with which its decoder starts."""

from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE, get_tokenizer

from lhotse_ext.errors import ConfigError
from lhotse_ext.text.languages import short_language

_ENGLISH_SIZE = 51864  # Multilingual models have one more token, and one for each language past 99.


def language_code(language: str | None) -> str | None:
    """Whisper's code for ``"German"``, ``"de"``, ``"deu"`` or ``"de-AT"``; None if it has no such language."""
    name = short_language(language)
    code = TO_LANGUAGE_CODE.get(name, name)
    return code if code in LANGUAGES else None


class Vocabulary:
    """The tokens of the model ``name``, whose decoder has ``size`` of them.

    :ivar languages: the codes of its languages, in the order of their tokens.
    """

    def __init__(self, name: str, size: int) -> None:
        extra = size - _ENGLISH_SIZE
        if extra not in (0, 1, 2):
            raise ConfigError(f"{name!r} has {size:,} tokens, which is not Whisper's vocabulary. Use another model.")
        self.is_multilingual = extra > 0
        self.tokenizer = get_tokenizer(self.is_multilingual, num_languages=98 + max(extra, 1))
        self.languages = list(LANGUAGES)[: self.tokenizer.num_languages] if self.is_multilingual else ["en"]
        first = self.tokenizer.sot + 1
        self.language_tokens = slice(first, first + len(self.languages))

    def language_code(self, language: str | None) -> str | None:
        """The code for a language, or None if this model lacks it."""
        code = language_code(language)
        return code if code in self.languages else None

    def prompt(self, code: str) -> list[int]:
        """The tokens that ask for a transcript without times. The first is the same for every language."""
        tokenizer = self.tokenizer
        if not self.is_multilingual:
            return [tokenizer.sot, tokenizer.no_timestamps]
        language = self.language_tokens.start + self.languages.index(code)
        return [tokenizer.sot, language, tokenizer.transcribe, tokenizer.no_timestamps]
