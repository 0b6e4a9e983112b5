"""Choosing a section's clips: those that keep the most speech, with their edges at the best pauses."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import fmean

import numpy as np

from lhotse_ext.segmentation.listener import Word
from lhotse_ext.segmentation.pauses import STEPS_PER_SECOND, Loss, Pause, Section, runs
from lhotse_ext.segmentation.script import Script
from lhotse_ext.segmentation.sources import Turn
from lhotse_ext.transcription.transcriber import LEAST_LOG_PROBABILITY

# Costs are in steps of speech: so many are given up rather than have a clip, or one edge of a clip, of this kind.
_A_CLIP, _AFTER_A_CLAUSE, _INSIDE_A_CLAUSE, _IN_NO_PAUSE = 5, 6, 10, 6
# In fluent speech an edge may clip a sound: the more likely, the less the text suggests a pause and the louder it is.
_IN_FLUENT_SPEECH, _WITHOUT_A_MARK, _FOR_A_DECIBEL, _SAFE_DEPTH = 30, 100, 4, 55
_AMPLE_PAUSE = 50
_MOST_PADDING = 50  # To reach the least duration.
_TURN_ROUNDING, _TURN_REACH = 3, 50
_FEW_WORDS = 3
_SLIPPED = 25  # A short word that ends so soon after the one before it may have been squeezed in there.
_LEAST_ROOM = 10  # No word is said in less sound.
_ONSET, _TAIL = 20, 50  # The most sound of its own that a word usually has before its letters, and after them.
_SENTENCE_END = re.compile(r"(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)[.?!\u2026\u3002\uff01\uff1f\u061f\u06d4\u0964]\W*$")
_CLAUSE_END = re.compile(r"[,;:\u2013\u2014\u3001\uff0c\uff1b\uff1a\u060c]\W*$")
_NOBODY = -1


@dataclass(frozen=True)
class Clip:
    """Some steps of a section, and the words in them."""

    start: int
    end: int
    words: list[Word]
    speaker: str | None


class Planner:
    """Finds the best of all the ways to divide a section, by dynamic programming over its pauses.

    :param turns: with their times in seconds from the section's start.
    :param limits: the least and the most steps of a clip.
    """

    def __init__(
        self, section: Section, words: list[Word], script: Script | None, turns: Sequence[Turn], limits: tuple[int, int]
    ) -> None:
        self._section, self._words, self._has_script = section, words, script is not None
        self._shortest, self._longest = limits
        self._names = list(dict.fromkeys([None, *(turn.speaker for turn in turns)]))
        self._speakers = self._label_steps(turns)
        #: How many times up to each word the speech has left the text's order, or its language.
        self._jumps = np.cumsum([0, *(self._is_jump(*pair, script) for pair in pairwise(words))])
        for word in words if script else ():
            if not word.place:
                section.lose(word.start, word.end, Loss.NOT_IN_TEXT)
        self._spoken = np.cumsum([0, *(section.speech & ~section.quiet)])
        self._move_slipped_words()
        self._starts = [word.start for word in words]
        self._edges = [pause for pause in section.pauses if pause.is_edge and not self._is_in_doubt(pause)]
        for word in self._beside_missed_words():
            section.lose(word.start, word.end, Loss.NOT_IN_TEXT)
        self._lost = np.cumsum([0, *section.losses.astype(bool)])

    def clips(self) -> list[Clip]:
        """The clips in order. They do not overlap."""
        edges, costs = self._edges, list(map(self._cost, self._edges))
        best: list[tuple[float, int, Clip | None]] = [(0, 0, None)]  # Up to each edge: the gain and the last clip.
        for last, after in enumerate(edges[1:], 1):
            best.append((best[-1][0], last - 1, None))
            for first in reversed(range(last)):
                start, end = edges[first].end, after.start
                if end - start > self._longest or self._lost[end] > self._lost[start]:
                    break
                gain = best[first][0] + self._spoken[end] - self._spoken[start] - costs[first] - costs[last]
                gain -= _A_CLIP * (1 + (1 - (end - start) / self._longest) ** 2 / 2)  # Even lengths are better.
                if gain > best[last][0] and (clip := self._clip(edges[first], after)):
                    best[last] = (gain, first, clip)
        clips, last = [], len(edges) - 1
        while last > 0:
            _, last, clip = best[last]
            clips += [clip] if clip else []
        return clips[::-1]

    def distrust(self, step: int) -> None:
        """Let no clip begin or end in the pause that lies at this step."""
        self._edges = [pause for pause in self._edges if not pause.start <= step <= pause.end]

    def trusts(self, clip: Clip) -> bool:
        """Whether a clip may still begin and end where it does."""
        return all(any(pause.start <= step <= pause.end for pause in self._edges) for step in (clip.start, clip.end))

    def left_out(self, clips: Sequence[Clip], end: int) -> Iterator[tuple[int, int, Loss]]:
        """The stretches before ``end`` that are in no clip, each with the reason."""
        section, rest = self._section, np.ones(end, bool)
        for clip in clips:
            rest[clip.start : clip.end] = False
        no_speech = section.losses[:end] == Loss.NO_SPEECH
        for start, stop in runs(rest & no_speech):
            yield start, stop, Loss.NO_SPEECH
        for start, stop in runs(rest & ~no_speech):
            yield start, stop, self._reason(start, stop)

    def words_in(self, start: int, end: int) -> list[Word]:
        return self._words[bisect_left(self._starts, start) : bisect_left(self._starts, end)]

    def _reason(self, start: int, end: int) -> Loss:
        if losses := Counter(filter(None, self._section.losses[start:end])):
            return losses.most_common(1)[0][0]
        if not (words := self.words_in(start, end)):
            return Loss.NO_SPEECH
        if self._is_unsure(words):
            return Loss.UNSURE
        if len(self._speakers_in(start, end)) > 1:
            return Loss.SPEAKERS
        return Loss.TOO_SHORT if words[-1].end - words[0].start < self._shortest else Loss.NO_PAUSE

    def _clip(self, before: Pause, after: Pause) -> Clip | None:
        """The clip between two pauses, if there may be one."""
        first, last = (bisect_left(self._starts, pause.low) for pause in (before, after))
        words = self._words[first:last]
        if not words or self._jumps[first] != self._jumps[last - 1] or self._is_unsure(words):
            return None
        speakers = self._speakers_in(before.end + _TURN_ROUNDING, after.start - _TURN_ROUNDING)
        if len(speakers) > 1:
            return None
        speaker = speakers.pop() if speakers else 0
        start, end = before.clip_start(), after.clip_end()
        if end - start < self._shortest:
            start, end = before.clip_start(_MOST_PADDING), after.clip_end(_MOST_PADDING)
        while start < before.end and self._speakers_in(start, before.end) - {speaker}:
            start += 1
        while end > after.start and self._speakers_in(after.start, end) - {speaker}:
            end -= 1
        return Clip(start, end, words, self._names[speaker]) if self._shortest <= end - start <= self._longest else None

    def _cost(self, pause: Pause) -> float:
        """What speaks against an edge in this pause."""
        following = bisect_left(self._starts, pause.low)
        if not 0 < following < len(self._words) or pause.length > 2 * _AMPLE_PAUSE:
            return 0
        before, after = self._words[following - 1].text, self._words[following].text
        cost = _IN_NO_PAUSE * max(0, 1 - pause.length / _AMPLE_PAUSE)
        if not pause.is_gap:
            cost += _IN_FLUENT_SPEECH + _FOR_A_DECIBEL * max(0, _SAFE_DEPTH - pause.depth)
        if _SENTENCE_END.search(before) and not after[0].islower():
            return cost
        if _CLAUSE_END.search(before) or _SENTENCE_END.search(before):
            return cost + _AFTER_A_CLAUSE
        return cost + (_INSIDE_A_CLAUSE if pause.is_gap else _WITHOUT_A_MARK)

    def _move_slipped_words(self) -> None:
        """Put a sentence's short first word after the gap that it was placed before, if only there it has room."""
        for earlier, word, later in zip(self._words, self._words[1:], self._words[2:], strict=False):
            if word.leans_forward and _SENTENCE_END.search(earlier.text):
                gaps = [pause for pause in self._section.pauses_in(word.start, later.start) if pause.is_gap]
                if len(gaps) == 1 and gaps[0].end < later.start:
                    before, after = self._sound(earlier.end, gaps[0].start), self._sound(gaps[0].end, later.start)
                    if before < _LEAST_ROOM <= after:
                        word.start, word.end = gaps[0].end, later.start

    def _is_in_doubt(self, pause: Pause) -> bool:
        """Whether it is not known on which side of the pause the word before it is said."""
        following = bisect_left(self._starts, pause.low)
        if 1 < following < len(self._words) and self._words[following - 1].leans_forward:
            earlier, word = self._words[following - 2 : following]
            if word.end - earlier.end < _SLIPPED or _CLAUSE_END.search(earlier.text):
                return True
        return following > 0 and self._words[following - 1].end > pause.end + _TURN_ROUNDING

    def _beside_missed_words(self) -> Iterator[Word]:
        """The words with which no clip may begin or end, since its audio might hold a word that its text lacks.

        Where the text has words that Whisper did not write, it may have missed them, and have moved its other words
        into their sound. So the first edge to be trusted on each side is one that has no sound to spare.
        """
        words = self._words
        # For each word beside an edge, by its number: whether there is more sound between them than its own.
        loose_starts: dict[int, bool] = {}
        loose_ends: dict[int, bool] = {}
        for pause in self._edges:
            following = bisect_left(self._starts, pause.low)
            if following < len(words):
                loose_starts[following] = self._sound(pause.end, words[following].start) > _ONSET
            if following:
                loose_ends.setdefault(following - 1, self._sound(words[following - 1].end, pause.start) > _TAIL)
        places = [(number, word.place) for number, word in enumerate(words) if word.place]
        for (before, place), (after, next_place) in pairwise(places):
            if place.stop != next_place.start:
                for loose, away in (loose_starts, range(after, len(words))), (loose_ends, range(before, -1, -1)):
                    yield from (words[number] for number in takewhile(loose.get, filter(loose.__contains__, away)))

    def _sound(self, start: int, end: int) -> int:
        """How many of some steps hold speech."""
        return int(self._spoken[end] - self._spoken[min(start, end)])

    def _is_unsure(self, words: Sequence[Word]) -> bool:
        return not self._has_script and mean_log_probability(words) < LEAST_LOG_PROBABILITY

    def _is_jump(self, word: Word, following: Word, script: Script | None) -> bool:
        if not (script and word.place and following.place):
            return word.window.language != following.window.language
        skipped = range(word.place.stop, following.place.start)
        if 0 < len(skipped) <= _FEW_WORDS and not _SENTENCE_END.search(script.written(skipped)):
            is_heading = len(skipped) > 1 and _SENTENCE_END.search(word.text) and not following.text[0].islower()
            if not is_heading:  # Whisper may have missed them.
                self._section.lose(word.start, following.end, Loss.NOT_IN_TEXT)
        return skipped.start != skipped.stop

    def _speakers_in(self, start: int, end: int) -> set[int]:
        return set(np.unique(self._speakers[start:end]).tolist()) - {_NOBODY} if len(self._names) > 1 else set()

    def _label_steps(self, turns: Sequence[Turn]) -> np.ndarray:
        """The number of each step's speaker. That of speech which is far from every turn is 0, for "unknown"."""
        section = self._section
        speakers, is_near = np.full(section.steps, _NOBODY), np.zeros(section.steps, bool)
        for turn in turns:
            start, end = (max(0, round(time * STEPS_PER_SECOND)) for time in (turn.start, turn.end))
            number, steps = self._names.index(turn.speaker), speakers[start:end]
            for first, last in runs((steps != _NOBODY) & (steps != number)):
                if last - first > _TURN_ROUNDING:
                    section.lose(start + first, start + last, Loss.SPEAKERS)
            steps[:] = number
            is_near[max(0, start - _TURN_REACH) : end + _TURN_REACH] = True
        speakers[section.speech & ~section.quiet & ~is_near] = 0
        return speakers


def mean_log_probability(words: Sequence[Word]) -> float:
    return fmean(score for word in words for score in word.log_probabilities)
