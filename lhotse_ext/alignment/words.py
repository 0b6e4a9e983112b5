"""Splitting a transcript into the words that get times. Every character but white space stays in some word."""

import re
import unicodedata
from itertools import pairwise

from lhotse_ext.text.transcripts import UNSPACED

# Small kana and the length mark only colour the sound before them.
_DEPENDENT = set("ぁぃぅぇぉゃゅょゎァィゥェォャュョヮー")
_SPOKEN_SIGNS = set("#%&@§‰°+=×÷±")  # noqa: RUF001
_LONGEST_SEGMENTED_WORD = 8
# Dashes and ellipses, which part words even with no space beside them, and often stand for a pause.
_BREAK = re.compile(r"[\u2014\u2015\u2026]|--|\.\.\.")


def is_spoken(character: str) -> bool:
    """Whether a character stands for sound: letters, their marks, digits, and signs such as ``%`` and ``$``."""
    category = unicodedata.category(character)
    return category[0] in "LMN" or category == "Sc" or character in _SPOKEN_SIGNS


def split_words(text: str) -> list[str]:
    """The words of ``text`` as written, in order.

    Punctuation stays with the word that it touches, and joins the word before it when it stands alone. A dash
    or an ellipsis ends a word. In a script without spaces each character is a word, unless spaces already segment
    the text into words.
    """
    chunks = text.split()
    segmented = len(chunks) > 1 and all(len(chunk) <= _LONGEST_SEGMENTED_WORD for chunk in chunks)
    starts: list[int] = []
    for chunk in re.finditer(r"\S+", text):
        previous = None  # Where the chunk's last spoken character is.
        for position, character in enumerate(chunk[0], chunk.start()):
            if not _can_start_word(character):
                continue
            if previous is None:
                starts.append(chunk.start())
            elif _BREAK.search(text, previous, position) or (
                not segmented and UNSPACED.search(text[previous] + character)
            ):
                starts.append(position)
            previous = position
    if not starts:
        return []
    edges = [0, *(_with_opening_marks(text, start) for start in starts[1:]), len(text)]
    return [text[start:end].strip() for start, end in pairwise(edges)]


def _can_start_word(character: str) -> bool:
    return is_spoken(character) and unicodedata.category(character)[0] != "M" and character not in _DEPENDENT


def _with_opening_marks(text: str, start: int) -> int:
    """``start``, moved back over the brackets and quotation marks that open there."""
    while (before := text[:start].rstrip()) and unicodedata.category(before[-1]) in ("Ps", "Pi"):
        if len(before) < start and len(before) > 1 and not before[-2].isspace():
            break  # It touches the word before it, as German's closing quotation mark does.
        start = len(before) - 1
    return start
