"""Word and character error rates: openai-whisper's normalisers, then ``jiwer``."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from functools import cache

import jiwer

from lhotse_ext.text.languages import short_language
from lhotse_ext.text.transcripts import UNSPACED

_SPACE_BESIDE_UNSPACED = re.compile(f"(?<={UNSPACED.pattern}) | (?={UNSPACED.pattern})")


@dataclass(frozen=True)
class ErrorCounts:
    """The errors in some transcripts, and the length of their references. Counts can be added."""

    word_errors: int = 0
    words: int = 0
    character_errors: int = 0
    characters: int = 0

    @property
    def wer(self) -> float:
        """The word error rate, as a fraction. Without any words it is the number of errors, as in ``jiwer``."""
        return self.word_errors / max(self.words, 1)

    @property
    def cer(self) -> float:
        """The character error rate, as a fraction."""
        return self.character_errors / max(self.characters, 1)

    def __add__(self, other: "ErrorCounts") -> "ErrorCounts":
        return ErrorCounts(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))


def error_rates(references: Iterable[str], hypotheses: Iterable[str], languages: Iterable[str | None]) -> ErrorCounts:
    """The errors of all the hypotheses together, as :func:`score` counts them. The result has ``wer`` and ``cer``."""
    counts = (count_errors(*each) for each in zip(references, hypotheses, languages, strict=True))
    return sum(counts, ErrorCounts())


def count_errors(reference: str, hypothesis: str, language: str | None) -> ErrorCounts:
    """The errors of one hypothesis. In a script without spaces, each character counts as a word."""
    said, heard = normalise(reference, language), normalise(hypothesis, language)
    words = jiwer.process_words(UNSPACED.sub(r" \g<0> ", said), UNSPACED.sub(r" \g<0> ", heard))
    characters = jiwer.process_characters(_SPACE_BESIDE_UNSPACED.sub("", said), _SPACE_BESIDE_UNSPACED.sub("", heard))
    return ErrorCounts(*_errors_and_length(words), *_errors_and_length(characters))


def normalise(text: str, language: str | None) -> str:
    """``text`` without case, punctuation and remarks in brackets. English also gets one way to write each number."""
    is_english = short_language(language) in ("en", "english")
    return " ".join(_normaliser(is_english)(text).split())


@cache
def _normaliser(is_english: bool) -> Callable[[str], str]:
    from whisper.normalizers import BasicTextNormalizer, EnglishTextNormalizer

    if is_english:
        english = EnglishTextNormalizer()
        return lambda text: english(text.replace("\u2019", "'"))  # It knows contractions only by the plain apostrophe.
    basic = BasicTextNormalizer()
    basic.clean = _without_signs
    return basic


def _without_signs(text: str) -> str:
    """Unlike openai-whisper's, this keeps combining marks. They are the vowels of Hindi, Tamil, Thai and others."""
    text = unicodedata.normalize("NFKC", text)
    return "".join(" " if unicodedata.category(character)[0] in "SP" else character for character in text)


def _errors_and_length(found: jiwer.WordOutput | jiwer.CharacterOutput) -> tuple[int, int]:
    missed = found.substitutions + found.deletions
    return missed + found.insertions, missed + found.hits
