"""Weaving an answer's text and audio into one sequence. Nothing here reads a cut or a file.

Both ways keep the order of the text and of the audio and add nothing, so the ids alone tell them apart again.
"""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Word(NamedTuple):
    """A word and its frames of codes, from ``start_frame`` up to ``end_frame``."""

    word: str
    start_frame: int
    end_frame: int


def by_words(word_tokens: Sequence[Sequence[int]], words: Sequence[Word], frames: np.ndarray) -> list[int]:
    """Each word's text ids, then the frames up to the next word. The opening pause follows the first word's text.

    :param frames: audio ids, ``(frames, slots)``.
    """
    starts = np.maximum.accumulate([0, *(word.start_frame for word in words[1:])])
    ids: list[int] = []
    for tokens, stretch in zip(word_tokens, np.split(frames, starts[1:]), strict=True):
        ids += [*tokens, *stretch.ravel().tolist()]
    return ids


def by_ratio(text_tokens: Sequence[int], frames: np.ndarray, ratio: tuple[int, int]) -> list[int]:
    """``ratio[0]`` text ids, then ``ratio[1]`` whole frames, and so on. When one runs out, the other goes on."""
    tokens, count = ratio
    ids: list[int] = []
    for turn in range(math.ceil(max(len(text_tokens) / tokens, len(frames) / count))):
        ids += text_tokens[turn * tokens : (turn + 1) * tokens]
        ids += frames[turn * count : (turn + 1) * count].ravel().tolist()
    return ids


def without_repeats(codes: np.ndarray, words: Sequence[Word] = ()) -> tuple[np.ndarray, list[Word]]:
    """Drop each frame whose slot 0 repeats the one before, as Orpheus does, and move the words to match.

    This loses audio: such frames mostly differ in their other slots.
    """
    kept = np.flatnonzero(np.diff(codes[:, 0], prepend=-1))
    moved = [Word(word.word, *np.searchsorted(kept, [word.start_frame, word.end_frame]).tolist()) for word in words]
    return codes[kept], moved


def tokens_by_word(text: str, ids: Sequence[int], ends: Sequence[int], words: Sequence[str]) -> list[list[int]]:
    """Share out the ``ids`` of ``text`` among ``words``, which may differ from it in case, punctuation or spelling.

    The text is tokenized whole, as the language model knows it, and never word by word.

    :param ends: for each id, the position in ``text`` at which its token ends.
    """
    return _split(ids, np.searchsorted(ends, _word_starts(text, words)[1:], "right"))


def tokens_by_length(ids: Sequence[int], words: Sequence[str]) -> list[list[int]]:
    """Share out ``ids`` in proportion to the words' lengths: an estimate, for when the tokenizer is unknown."""
    # Even the shortest word takes a token, but a pause, which other aligners list as a blank word, takes none.
    ends = np.cumsum([len(word) + 3 if word.strip() else 0 for word in words])
    return _split(ids, np.rint(ends[:-1] / max(1, ends[-1]) * len(ids)).astype(int))


def _split(ids: Sequence[int], boundaries: np.ndarray) -> list[list[int]]:
    return [list(ids[start:end]) for start, end in pairwise([0, *boundaries.tolist(), len(ids)])]


def _word_starts(text: str, words: Sequence[str]) -> list[int]:
    """Where each word starts in ``text``, with its space. A word that the text lacks starts where the next does."""
    positions = [position for position, character in enumerate(text) if character.isalnum()]
    written = [text[position].lower() for position in positions]
    heard = [character.lower() for word in words for character in word if character.isalnum()]
    places = np.arange(len(heard) + 1)  # For each letter that was heard, the index of the written one.
    if heard != written:
        places[-1] = len(written)
        for _, start, end, first, last in SequenceMatcher(None, heard, written, autojunk=False).get_opcodes():
            places[start:end] = np.minimum(first + np.arange(end - start), last)
    letter_counts = [sum(map(str.isalnum, word)) for word in words]
    starts = []
    for place in places[np.cumsum([0, *letter_counts[:-1]])]:
        if place == 0:
            starts.append(0)
        elif place == len(positions):
            starts.append(len(text))
        else:
            space = text.rfind(" ", positions[place - 1], positions[place])
            starts.append(positions[place] if space < 0 else space)
    return starts
