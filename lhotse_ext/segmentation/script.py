"""A recording's text, of any length: finding what was heard in it, and judging where the two differ.

Each window is looked up by itself, in an index of the text's runs of three words. So the time does not grow with the
text, and a reader may skip, go back or say other things. Whisper mishears too. So where a few words differ, it is asked
how likely the text's words are: for what it has merely misheard, they come a close second.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from lhotse_ext.alignment.aligner import spoken, word_edges
from lhotse_ext.segmentation.listener import Heard, Word
from lhotse_ext.transcription.errors import normalise

# These count units: words, and single digits.
_SEED = 3
_MOST_PLACES = 64  # Of a seed that the text has more often, the nearest are looked at.
_DRIFT = 12  # By so many, a window may get ahead of the text or behind it and still be one match.
_MOST_MISHEARD = 5
#: The most doubt (see :meth:`Heard.doubt`) of a mishearing: between any words, and between those that are spelt alike.
_MOST_DOUBT, _MOST_DOUBT_IF_ALIKE, _ALIKE = 3.0, 5.0, 0.7
_PLAINLY_MORE = 8  # So many letters on one side only are neither missed nor put on the wrong side of a pause.
_AROUND_LETTERS = re.compile(r"(\W*)(.*?)(\W*)\Z", re.DOTALL)


class _Piece(NamedTuple):
    """Some of the words that were heard, and the words of the text that they stand against."""

    heard: range
    written: range
    is_same: bool


class _Units:
    """Words as they are compared. Numbers are single digits, so that "1455" meets "fourteen fifty-five".

    :ivar starts: each word's first unit, and then the number of units.
    """

    def __init__(self, words: Iterator[str]) -> None:
        units = list(map(units_of, words))
        self.codes = np.fromiter(map(hash, chain.from_iterable(units)), np.int64)
        self.starts = np.cumsum([0, *map(len, units)])

    def word_at(self, unit: int) -> int | None:
        """The word that begins with a unit, if one does."""
        word = int(np.searchsorted(self.starts, unit))
        return word if self.starts[word] == unit else None


class Script:
    """A text with its index."""

    def __init__(self, text: str) -> None:
        self._text, self._edges = text, np.array(word_edges(text, by_character=True) or [0])
        self._units = _Units(text[start:end] for start, end in pairwise(self._edges))
        seeds = _seeds(self._units.codes)
        self._places = np.argsort(seeds, kind="stable")
        self._seeds = seeds[self._places]

    def written(self, words: range) -> str:
        """Some words as they are written, with the space after them."""
        return self._text[self._edges[words.start] : self._edges[words.stop]]

    def match(self, words: list[Word], heard: Heard, near: int) -> list[Word]:
        """A window's words, with the text's spelling and their places in it. Those that it lacks stay as they are.

        :param near: the word of the text at which the window is expected to begin.
        """
        units, result, done = _Units(word.text for word in words), [], 0
        for pieces in self._passages(units, 0, len(units.codes), int(self._units.starts[near])):
            for whole in self._with_ends(pieces, words, done):
                for piece in self._said_of(whole, words, heard) if whole.heard.start >= done else ():
                    own = words[piece.heard.start : piece.heard.stop]
                    scores = [score for word in own for score in word.log_probabilities]
                    joined = Word(self.written(piece.written), own[0].start, own[-1].end, scores, own[0].window)
                    joined.place = piece.written
                    result += [*words[done : piece.heard.start], joined]
                    done = piece.heard.stop
        return result + words[done:]

    def _passages(self, units: _Units, start: int, end: int, near: int) -> list[list[_Piece]]:
        """The passages of the text that the units from ``start`` to ``end`` follow, in the order heard."""
        codes = units.codes[start:end]
        place = self._likeliest_place(codes, near)
        first = max(0, place - _DRIFT)
        stretch = self._units.codes[first : max(0, place + len(codes) + _DRIFT)]
        blocks = SequenceMatcher(None, codes.tolist(), stretch.tolist(), autojunk=False).get_matching_blocks()[:-1]
        # A passage goes on across what may have been misheard. The one with the longest run is taken.
        groups: list[list[tuple[int, int]]] = []
        for ours, theirs, size in blocks:
            pairs = [(start + ours + offset, first + theirs + offset) for offset in range(size)]
            if not groups or max(np.subtract(pairs[0], groups[-1][-1])) > _MOST_MISHEARD + 1:
                groups.append([])
            groups[-1] += pairs
        pairs = max(groups, key=len, default=[])
        is_expected = bool(pairs) and abs(pairs[0][1] - near) <= _MOST_MISHEARD and 2 * len(pairs) >= len(codes)
        if len(pairs) <= _SEED and not is_expected:  # So few words are alike by chance.
            return []
        before = self._passages(units, start, pairs[0][0], near) if pairs[0][0] - start > _SEED else []
        after = self._passages(units, pairs[-1][0] + 1, end, pairs[-1][1]) if end - pairs[-1][0] > _SEED + 1 else []
        return [*before, *filter(None, [self._pieces(units, pairs)]), *after]

    def _likeliest_place(self, codes: np.ndarray, near: int) -> int:
        """Where most seeds say that the units begin. Of places that are about as good, it is the nearest."""
        votes = []
        for offset, seed in enumerate(_seeds(codes)):
            places = self._places[np.searchsorted(self._seeds, seed) : np.searchsorted(self._seeds, seed, "right")]
            first = max(0, int(np.searchsorted(places, near)) - _MOST_PLACES // 2)
            votes += (places[first : first + _MOST_PLACES] - offset).tolist()
        if not votes:
            return near
        places = np.sort(votes)
        support = np.searchsorted(places, places + _DRIFT // 2, "right") - np.searchsorted(places, places - _DRIFT // 2)
        good = places[support >= 0.6 * support.max()]
        return int(good[np.where(good < near, 3 * (near - good), good - near).argmin()])  # Readers seldom go back.

    def _pieces(self, units: _Units, pairs: list[tuple[int, int]]) -> list[_Piece]:
        """Divide a passage wherever a word begins on both sides, next to units that are the same."""
        same = set(pairs)
        points = sorted(same | {(ours + 1, theirs + 1) for ours, theirs in pairs})
        # Where only one side has more words, their neighbours go with them: it is not known which side of a pause
        # they lie on.
        counts = Counter(chain.from_iterable(((0, ours), (1, theirs)) for ours, theirs in points))
        points = [(ours, theirs) for ours, theirs in points if counts[0, ours] == counts[1, theirs] == 1]
        corners = [(units.word_at(ours), self._units.word_at(theirs), ours, theirs) for ours, theirs in points]
        whole = [(a, b, ours, theirs) for a, b, ours, theirs in corners if a is not None and b is not None]
        return [
            _Piece(range(a, c), range(b, d), np.array_equal(units.codes[ours:end], self._units.codes[theirs:their_end]))
            for (a, b, ours, theirs), (c, d, end, their_end) in pairwise(whole)
        ]

    def _with_ends(self, pieces: list[_Piece], words: list[Word], done: int) -> list[_Piece]:
        """Add the window's few words before and after a passage, against the text's words that are most like them."""
        first, last, count = pieces[0], pieces[-1], len(self._edges) - 1
        sizes = range(1, _MOST_MISHEARD + 1)
        before = [
            _Piece(range(done, first.heard.start), range(first.written.start - size, first.written.start), False)
            for size in sizes
            if size <= first.written.start and done < first.heard.start
        ]
        after = [
            _Piece(range(last.heard.stop, len(words)), range(last.written.stop, last.written.stop + size), False)
            for size in sizes
            if last.written.stop + size <= count and last.heard.stop < len(words)
        ]

        def distance(piece: _Piece) -> float:
            letters = sum(len(words[index].text) for index in piece.heard) + len(self.written(piece.written))
            return (1 - self._likeness(piece, words)) * letters

        return sorted(before, key=distance)[:1] + pieces + sorted(after, key=distance)[:1]

    def _said_of(self, piece: _Piece, words: list[Word], heard: Heard) -> list[_Piece]:
        """What is said of a piece as it is written: all, nothing, or the two words around a heading or a sentence."""
        if piece.is_same or self._is_misheard(piece, words, heard):
            return [piece]
        if not (ends := self._around_more(piece, words)):
            return []
        more = "".join(words[index].text for index in piece.heard[1:-1]) + self.written(piece.written[1:-1])
        return ends if len(_letters(more)) >= _PLAINLY_MORE else []

    def _around_more(self, piece: _Piece, words: Sequence[Word]) -> list[_Piece]:
        """A piece's first and last word, if it differs only in that one side has more words between them."""
        ours, theirs = piece.heard, piece.written
        if min(len(ours), len(theirs)) != 2:
            return []
        ends = [_Piece(ours[:1], theirs[:1], True), _Piece(ours[-1:], theirs[-1:], True)]
        return ends if all(self._likeness(end, words) == 1 for end in ends) else []

    def _likeness(self, piece: _Piece, words: Sequence[Word]) -> float:
        said = "".join(words[index].text for index in piece.heard)
        return SequenceMatcher(None, _letters(said), _letters(self.written(piece.written))).ratio()

    def _is_misheard(self, piece: _Piece, words: list[Word], heard: Heard) -> bool:
        """Whether the text is right where Whisper has written something else."""
        if max(len(piece.heard), len(piece.written)) > _MOST_MISHEARD + 2:
            return False
        said, written = "".join(words[index].text for index in piece.heard), self.written(piece.written)
        if (likeness := self._likeness(piece, words)) == 1:
            return True
        language = heard.transcript.language
        if re.search(r"\d", said + written) and _one_spelling(said, language) == _one_spelling(written, language):
            return True
        doubt = heard.doubt(words, piece.heard.start, piece.heard.stop, _in_style_of(said, written))
        is_alike = likeness >= _ALIKE and not self._around_more(piece, words)  # Else only the neighbours are alike.
        return doubt <= (_MOST_DOUBT_IF_ALIKE if is_alike else _MOST_DOUBT)


def _in_style_of(said: str, written: str) -> str:
    """The text's words with Whisper's marks around them, so that it judges the words alone."""
    (opening, own, closing), (_, words, _) = (_AROUND_LETTERS.findall(each)[0] for each in (said, written))
    words = words.lower() if words.isupper() else words
    return f"{opening}{words[:1].upper() if own[:1].isupper() else words[:1]}{words[1:]}{closing}"


def _one_spelling(text: str, language: str) -> str:
    """The letters, with one way to write each number. Words in brackets count, though the normaliser drops them."""
    return _letters(normalise(re.sub(r"[(\[<]", " ", text), language))


def _letters(text: str) -> str:
    return spoken(unicodedata.normalize("NFKC", text)).casefold()


@lru_cache(1 << 16)
def units_of(word: str) -> tuple[str, ...]:
    """English gets one spelling for each word and number. Both sides do, so that does other languages no harm."""
    letters = _letters(word)
    if letters.isascii() and letters.isalpha():
        plain = _letters(normalise(re.sub(r"[^a-z-]", "", word.lower()), "en")) or letters
        letters = "1" if plain == "one" else plain
    return tuple(re.findall(r"\d|\D+", letters) or [word])


def _seeds(codes: np.ndarray) -> np.ndarray:
    """A hash of each run of three units."""
    return codes[:-2] * 961 + codes[1:-1] * 31 + codes[2:]
