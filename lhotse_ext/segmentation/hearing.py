"""From a section's speech to its words, and from the words' times to more pauses at which a clip may end.

Whisper is given windows that are as long as it can take, since a short one costs as much. They end in long pauses. A
window that finds none is *open*: it ends anywhere, its last words are dropped, and the next begins at a pause that its
words have confirmed. A window that goes wrong is heard again in shorter ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lhotse_ext.alignment.aligner import spoken
from lhotse_ext.segmentation.listener import Heard, Word
from lhotse_ext.segmentation.pauses import STEP_SAMPLES, Loss, Pause, Section, runs
from lhotse_ext.segmentation.script import Script
from lhotse_ext.transcription.transcriber import LEAST_LOG_PROBABILITY, MOST_COMPRESSION, MOST_NO_SPEECH

# These count steps.
_LONGEST_WINDOW, _SHORTEST_RETRY = 2800, 700
_UNTRUSTED = 100  # At the end of an open window.
_BEFORE_WORD, _AFTER_WORD = 30, 50  # A word's sound reaches this far from its letters.
_SLOWEST_LETTER, _SLOWEST_DIGIT, _FASTEST_LETTER = 40, 80, 2.4
_SHORTEST_WORD, _WORTH_A_RETRY = 15, 100
_SURELY_SPEECH = 200  # The detector takes a note of music for speech, but not this much of it.
_SLIP = 150  # A short word may be placed so far from where it is said.
_CLOSURE = 12  # The silence inside a word is shorter.


@dataclass(frozen=True)
class _Window:
    """Steps to be heard, on the way to ``goal`` in windows of at most ``limit``."""

    start: int
    end: int
    goal: int
    limit: int
    is_open: bool


class Hearing:
    """The work on one section.

    :param script: the recording's text, if it has one.
    :param position: the word of that text at which the section is expected to begin.
    """

    def __init__(self, section: Section, script: Script | None, position: int) -> None:
        self._section, self._script, self._position = section, script, position
        self._words: list[Word] = []

    def words(self, hear: Callable[[list[np.ndarray]], Iterator[Heard]], advance: Callable[[int], None]) -> list[Word]:
        """The section's words, in order. What goes wrong is entered among its losses.

        :param hear: transcribes windows.
        :param advance: is told the step that the work has reached.
        """
        section = self._section
        stretches = [self._padded(*each) for each in runs(~section.losses.astype(bool))]
        windows = [window for each in stretches for window in self._windows(*each, _LONGEST_WINDOW)]
        while windows:
            audio = [section.samples[each.start * STEP_SAMPLES : each.end * STEP_SAMPLES] for each in windows]
            following: list[_Window] = []
            for window, heard in zip(windows, hear(audio), strict=True):
                following += self._take(window, heard)
                advance(min([window.end, *(each.start for each in following)]))
            windows = following
        return sorted(self._words, key=lambda word: word.start)

    def _padded(self, start: int, end: int) -> tuple[int, int]:
        before, after = self._section.pauses_in(start, start), self._section.pauses_in(end, end)
        return before[0].clip_start() if before else start, after[-1].clip_end() if after else end

    def _windows(self, start: int, goal: int, limit: int) -> Iterator[_Window]:
        """The windows from ``start`` on, as far as the first open one."""
        while self._section.speech[start:goal].any():
            if goal - start <= limit:
                yield _Window(start, goal, goal, limit, is_open=False)
                return
            pauses = self._section.pauses_in(start + limit // 3, start + limit)
            if not (edges := [each for each in pauses if each.is_edge and each.clip_end() <= start + limit]):
                yield _Window(start, start + limit, goal, limit, is_open=True)
                return
            # A longer pause is more likely to end a sentence, and a later one saves windows.
            pause = max(edges, key=lambda each: min(each.length, 60) / 60 + 2 * (each.start - start) / limit)
            yield _Window(start, pause.clip_end(), goal, limit, is_open=False)
            start = pause.clip_start()

    def _take(self, window: _Window, heard: Heard) -> list[_Window]:
        """Keep a window's words, and give the windows that must be heard because of it."""
        section, loss = self._section, self._fault_of(window, heard)
        words = [] if loss else heard.words(window.start, section.quiet[window.start : window.end])
        for word, after in pairwise(words):
            if word.leans_forward and section.quiet[word.start : word.end].all():
                word.start, word.end = after.start - 1, after.start
        end = window.end - _UNTRUSTED if window.is_open else window.end
        doubts = [(window.start, window.end, loss)] if loss else list(self._doubts(words, window.start, end))
        if sum(last - first for first, last, _ in doubts) >= _WORTH_A_RETRY:
            limit = (window.end - window.start) * 3 // 5
            if limit >= _SHORTEST_RETRY:
                return list(self._windows(window.start, window.goal if window.is_open else window.end, limit))

        edges = [pause for pair in pairwise(words) for pause in self._between(*pair) if pause.end < end]
        following = []
        if window.is_open:
            end = edges[-1].clip_start() if edges and edges[-1].start > window.start + _UNTRUSTED else window.end
            if end == window.end:  # The next window then begins inside a word.
                doubts.append((window.start, window.end + _AFTER_WORD, Loss.NO_PAUSE))
            following = list(self._windows(end, window.goal, _LONGEST_WINDOW))
        elif words:
            self._drop_what_follows(words[-1], window.end)
        for pause in edges:
            pause.is_edge = True
        doubts = [_with_neighbours(*doubt, words) for doubt in doubts]
        if self._script:
            words = self._script.match(words, heard, self._position_at(window.start))
        for first, last, why in doubts:
            if first < end:
                section.lose(first, last, why)
        self._words += [word for word in words if word.start < end]
        return following

    def _fault_of(self, window: _Window, heard: Heard) -> Loss | None:
        transcript = heard.transcript
        if not transcript.finished or transcript.compression_ratio > MOST_COMPRESSION:
            return Loss.LOOP
        if self._script:  # The text is a better judge of the rest.
            return None
        is_unsure = transcript.mean_log_probability < LEAST_LOG_PROBABILITY
        is_brief = self._section.speech[window.start : window.end].sum() < _SURELY_SPEECH
        if transcript.no_speech_probability > MOST_NO_SPEECH and (is_unsure or is_brief):
            return Loss.INVENTED
        return Loss.UNSURE if is_unsure else None

    def _doubts(self, words: list[Word], start: int, end: int) -> Iterator[tuple[int, int, Loss]]:
        """The steps at which there is speech without words, or words without speech."""
        section = self._section
        sound = section.speech & ~section.quiet
        near, heard = np.zeros_like(sound), np.zeros_like(sound)
        for word in words:
            letters = spoken(word.text)
            slowest = _SLOWEST_LETTER if letters.isalpha() else _SLOWEST_DIGIT
            if word.end - word.start <= slowest * len(letters.encode()):
                near[max(0, word.start - _BEFORE_WORD) : word.end + slowest] = heard[word.start : word.end] = True
            if section.quiet[max(0, word.start - _CLOSURE) : word.end + _CLOSURE].all():
                yield word.start, word.end, Loss.INVENTED
        for three in zip(words, words[1:], words[2:], strict=False):
            letters = " ".join(spoken(word.text) for word in three)
            if len(letters) >= 10 and three[-1].end - three[0].start < _FASTEST_LETTER * len(letters):
                yield three[0].start, three[-1].end, Loss.INVENTED
        edges = [pause for pause in section.pauses_in(start, end) if pause.is_edge]
        for before, after in pairwise(edges):
            if not heard[before.end : after.start].any():
                near[before.end : after.start] = False
        for first, last in runs(~near[start:end]):
            if len(steps := start + first + np.flatnonzero(sound[start + first : start + last])) >= _SHORTEST_WORD:
                yield int(steps[0]), int(steps[-1]) + 1, Loss.UNWRITTEN

    def _drop_what_follows(self, last: Word, end: int) -> None:
        """The detector may take the first note of music for speech. It is no word's end if a pause comes first."""
        for pause in self._section.pauses_in(last.end, last.end + _BEFORE_WORD) if spoken(last.text).isalpha() else ():
            if pause.length >= _CLOSURE and (~self._section.quiet[pause.end : end]).sum() > _BEFORE_WORD:
                pause.is_edge = pause.is_gap = True
                self._section.lose(pause.start, end, Loss.NO_SPEECH)

    def _between(self, word: Word, following: Word) -> list[Pause]:
        """The pauses that surely lie between two words. Of several short ones, any may be inside a word."""
        pauses = self._section.pauses_in(word.end, following.start)
        pauses = [pause for pause in pauses if word.start < pause.start and pause.end < following.end]
        if spoken(following.text).isalpha():  # Sound long before its first letter is the end of the word before.
            pauses = [pause for pause in pauses if pause.is_gap or following.start - pause.end < _CLOSURE]
        if longer := [pause for pause in pauses if pause.length >= _CLOSURE]:
            return [max(longer, key=lambda pause: pause.length)]
        return pauses if len(pauses) == 1 else []

    def _position_at(self, step: int) -> int:
        """The word of the text that follows the last one before ``step``."""
        earlier = [(word.start, word.place.stop) for word in self._words if word.place and word.start < step]
        return max(earlier)[1] if earlier else self._position


def _with_neighbours(start: int, end: int, loss: Loss, words: list[Word]) -> tuple[int, int, Loss]:
    """Widen a doubt to the words on both sides, if one of them may belong there, or if a word there may be theirs."""
    before = [word for word in words if start - _SLIP < word.end <= start][-1:]
    after = [word for word in words if end <= word.start < end + _SLIP][:1]
    taken = [word for word in before + after if loss is Loss.INVENTED or word.is_short]
    return min([start, *(word.start for word in taken)]), max([end, *(word.end for word in taken)]), loss
