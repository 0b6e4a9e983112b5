"""The rules about transcripts that reading, aligning, batching and analysing must agree on."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cache

from lhotse import SupervisionSegment
from lhotse.cut import Cut

#: The kind of alignment under which ``align`` lists the speech that a transcript lacks.
UNEXPLAINED = "unexplained"
#: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han: scripts that put no space between words.
UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"
)
_OVERHANG_SECONDS = 0.1  # Corpora round their segments' times.
#: What other aligners write for a pause, and for a word that is not in their dictionary.
_PAUSES = {"sil", "sp", "<sil>", "<eps>", "[sil]", "<s>", "</s>"}
_UNKNOWN_WORDS = {"spn", "<unk>", "[unk]", "<spoken_noise>", "[bracketed]"}
#: Numbers, signs, abbreviations and marks such as [noise], which other aligners spell out or leave out.
_NOT_AS_SPOKEN = re.compile(r"[\d#%&@§°+=$£€<\[]|\b[A-Z]\w{0,3}\.")
_SENTENCE_MARKS = re.compile(r"[.,?!]")


def overhangs(supervision: SupervisionSegment, cut: Cut) -> bool:
    """Whether a supervision reaches so far outside its cut that some of its words may not be heard."""
    return supervision.start < -_OVERHANG_SECONDS or supervision.end > cut.duration + _OVERHANG_SECONDS


def words_are_stale(supervision: SupervisionSegment) -> bool:
    """Whether a supervision has word times that were found for another text than its own."""
    words = [word.symbol for word in (supervision.alignment or {}).get("word") or []]
    return bool(words and supervision.text) and not words_fit(supervision.text, words)


def words_fit(text: str, words: Sequence[str]) -> bool:
    """Whether an aligner may have made ``words`` of ``text``. Case, spacing and punctuation do not count."""
    if list(words) == text.split() or _letters("".join(words)) == _letters(text):
        return True
    written = [word for word in text.split() if _letters(word) or _NOT_AS_SPOKEN.search(word)]
    heard = [word.lower() for word in words if _letters(word) and word.lower() not in _PAUSES]
    may_be_spelt_out = are_normalised(words)
    matcher = SequenceMatcher(None, list(map(_letters, written)), list(map(_letters, heard)), autojunk=False)
    for _, first, last, first_heard, last_heard in matcher.get_opcodes():
        ours, theirs = written[first:last], heard[first_heard:last_heard]
        if _letters("".join(ours)) == _letters("".join(theirs)) or not _UNKNOWN_WORDS.isdisjoint(theirs):
            continue
        has_number = any(map(str.isdecimal, "".join(theirs)))
        if has_number or not may_be_spelt_out or not _NOT_AS_SPOKEN.search(" ".join(ours)):
            return False
    return True


def are_normalised(words: Sequence[str]) -> bool:
    """Whether words are in one case and without punctuation, as aligners that use a dictionary write them."""
    spelt = "".join(word for word in words if word.lower() not in _PAUSES | _UNKNOWN_WORDS)
    return spelt in (spelt.lower(), spelt.upper()) and not _SENTENCE_MARKS.search(spelt)


def _letters(text: str) -> str:
    return "".join(filter(_is_letter, unicodedata.normalize("NFKD", text).casefold()))


@cache
def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"
