"""What the sound alone says about a few minutes of a recording: where people speak, and where they pause.

The detector of speech is right about long gaps, but is late and sees no short ones. The level shows a gap of 20 ms, but
so it does the silence before the burst of a "t" or "k". So only a long pause is known to lie between words. A short one
must be confirmed by the words' times. Times here count steps of 10 ms.
"""

from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lhotse_ext.models.vad import SpeechDetector

RATE, STEP_SAMPLES, STEPS_PER_SECOND = 16000, 160, 100

_BEGINS_SPEECH, _CONTINUES_SPEECH = 0.5, 0.25  # The detector's probabilities.
# A step is quiet if it is within 4 dB of the background. Whatever that is, it is always quiet 40 dB under the speech
# around it, or 20 dB where the detector hears none, and never less than 10 dB under it.
_ABOVE_NOISE, _ALWAYS_QUIET, _QUIET_IN_A_GAP, _NEVER_QUIET = 4, 40, 20, 10
_DETECTOR_ERROR = 15
_LONG_PAUSE = 22
_LONGEST_SILENCE, _LONGEST_NOISE = 150, 70  # Inside a clip.
_REACH = 50  # The speech before a gap is taken to end within so many steps of where the detector says.
_PADDING = 20
#: Where each band begins, in hundreds of Hz, and its weight in the level. An "s" is faint, but is no pause.
_BANDS, _STRESS = [1, 4, 8, 14, 22, 32, 44, 60], np.array([1, 1, 2, 4, 6, 8, 8, 8])
_BACKGROUND_STEPS, _BACKGROUND_SHARE = 300, 0.03


class Loss(Enum):
    """Why a stretch of a recording is in no clip. The value completes "it was left out as"."""

    NO_SPEECH = "silence, music or noise"
    NO_PAUSE = "speech without a sure pause within --max-duration"
    TOO_SHORT = "speech that is shorter than --min-duration"
    SPEAKERS = "speech at which speakers change or overlap"
    LOOP = "speech on which Whisper loops"
    INVENTED = "text that Whisper wrote over no speech"
    UNSURE = "speech that Whisper is unsure of"
    UNWRITTEN = "speech that Whisper wrote nothing for"
    NOT_IN_TEXT = "speech that differs from the text"
    UNREADABLE = "audio that cannot be used"


@dataclass
class Pause:
    """A run of quiet steps.

    :ivar low: its quietest step.
    :ivar depth: how many dB that is under the speech around it.
    :ivar is_gap: whether it is long, and the detector of speech has noticed it too.
    :ivar is_edge: whether it is known to lie between words, so that a clip may begin or end in it.
    """

    start: int
    end: int
    low: int
    depth: float = 0
    is_gap: bool = False
    is_edge: bool = False

    @property
    def length(self) -> int:
        return self.end - self.start

    def clip_end(self, padding: int = _PADDING) -> int:
        """Where the clip before it ends. In a short pause, the quiet may be the faint end of either word."""
        if self.length < _LONG_PAUSE:
            return self.low
        return self.start + min(padding, self.length // 2)

    def clip_start(self, padding: int = _PADDING) -> int:
        """Where the clip after it starts, which is never before :meth:`clip_end`."""
        if self.length < _LONG_PAUSE:
            return self.low
        return self.end - min(padding, self.length // 2)


class Section:
    """A few minutes of audio, which begin between two words.

    :ivar speech: for each step, whether the detector hears speech.
    :ivar quiet: for each step, whether it is no louder than the background.
    :ivar pauses: in order. The first begins the section and the last ends it, though they may be empty.
    :ivar losses: for each step, the :class:`Loss` that keeps it out of every clip, or None. Later stages add theirs.
    """

    def __init__(self, samples: np.ndarray, detector: SpeechDetector) -> None:
        self.samples, self.steps = samples, len(samples) // STEP_SAMPLES
        frames = np.arange(self.steps) * STEP_SAMPLES // detector.frame_length
        probabilities = detector.probabilities(samples)[frames]
        self.speech = np.zeros(self.steps, bool)
        for start, end in runs(probabilities >= _CONTINUES_SPEECH):
            self.speech[start:end] = probabilities[start:end].max() >= _BEGINS_SPEECH
        bands = _band_powers(samples)
        self._excess = _above_background(bands)
        self._depth = self._below_speech(10 * np.log10(bands @ _STRESS))
        depth = np.where(_around(self.speech, _DETECTOR_ERROR).any(1), _ALWAYS_QUIET, _QUIET_IN_A_GAP)
        self.quiet = self._depth > np.where(self._excess < _ABOVE_NOISE, _NEVER_QUIET, depth)
        self.losses = np.full(self.steps, None, object)
        self.pauses = [self._pause(start, end) for start, end in runs(self.quiet)]
        self._add_ends()
        for start, end in runs(~self.speech):
            if end - start > _LONGEST_SILENCE or (~self.quiet[start:end]).sum() > _LONGEST_NOISE:
                self._leave_out(start, end)

    def lose(self, start: int, end: int, loss: Loss) -> None:
        """Keep some steps out of every clip. The first reason that is given for a step stands."""
        steps = self.losses[max(0, start) : end]
        steps[~steps.astype(bool)] = loss

    def pauses_in(self, start: int, end: int) -> list[Pause]:
        """The pauses that touch the steps from ``start`` to ``end``."""
        first = bisect_left(self.pauses, start, key=lambda pause: pause.end)
        return self.pauses[first : bisect_right(self.pauses, end, key=lambda pause: pause.start)]

    def _below_speech(self, level: np.ndarray) -> np.ndarray:
        """How many dB each step is under the loudest speech near it."""
        if not len(spoken := np.flatnonzero(self.speech)):
            return np.full(self.steps, np.inf)
        loudest = _around(np.where(self.speech, level, -np.inf), 40).max(1)
        return np.interp(np.arange(self.steps), spoken, loudest[spoken]) - level

    def _pause(self, start: int, end: int) -> Pause:
        # Among steps that are about as quiet as each other, the middle one is taken.
        from_middle = np.abs(np.arange(start, end) - (start + end - 1) / 2)
        low = start + int((self._excess[start:end] + from_middle / 3).argmin())
        is_gap = end - start >= _LONG_PAUSE and not self.speech[start : end + _DETECTOR_ERROR // 2].all()
        return Pause(start, end, low, self._depth[low], is_gap, is_edge=is_gap)

    def _add_ends(self) -> None:
        """No other clip needs the pauses at the two ends, so they count as twice as long, reaching outside."""
        first = self.pauses.pop(0).end if self.quiet[0] else 0
        last = self.pauses.pop().start if self.quiet[-1] and self.pauses else self.steps
        self.pauses = [
            Pause(-first, first, 0, 0, True, True),
            *self.pauses,
            Pause(last, 2 * self.steps - last, self.steps, 0, True, True),
        ]

    def _leave_out(self, start: int, end: int) -> None:
        """Leave out a long gap in the speech, from the pause after the last word to that before the next."""
        before = self._edge_in(start, min(start + _REACH, end)) if start else self.pauses[0]
        after = self._edge_in(max(start, end - _REACH), end) if end < self.steps else self.pauses[-1]
        self.lose(before.start, after.end, Loss.NO_SPEECH)

    def _edge_in(self, start: int, end: int) -> Pause:
        """The longest pause there. Where music goes on from the speech, the quietest step must do."""
        start, end = start + _DETECTOR_ERROR // 2, end - _DETECTOR_ERROR // 2
        if not self.pauses_in(start, end):
            low = start + int(self._excess[start:end].argmin())
            insort(self.pauses, Pause(low, low, low, self._depth[low], is_gap=True), key=lambda pause: pause.start)
        pause = max(self.pauses_in(start, end), key=lambda pause: pause.length)
        pause.is_edge = True
        return pause


def runs(mask: np.ndarray) -> list[list[int]]:
    """The start and the end of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def _band_powers(samples: np.ndarray) -> np.ndarray:
    """``(steps, bands)``."""
    steps = samples[: len(samples) // STEP_SAMPLES * STEP_SAMPLES].reshape(-1, STEP_SAMPLES)
    taper = np.minimum(1, 3 * np.hanning(STEP_SAMPLES), dtype=np.float32)
    return np.add.reduceat(np.abs(np.fft.rfft(steps * taper)) ** 2, _BANDS, axis=1) + 1e-12


def _above_background(bands: np.ndarray) -> np.ndarray:
    """How many dB each step is above the quietest steps near it. Faint speech shows in the bands with least noise."""
    loudness, excess = np.log(bands).mean(1), np.empty(len(bands))
    for start in range(0, len(bands), _BACKGROUND_STEPS):
        own, near = (
            slice(start, start + _BACKGROUND_STEPS),
            slice(max(0, start - _BACKGROUND_STEPS), start + 2 * _BACKGROUND_STEPS),
        )
        background = bands[near][loudness[near] <= np.quantile(loudness[near], _BACKGROUND_SHARE)].mean(0)
        excess[own] = 10 * np.log10((bands[own] / background).mean(1))
    return excess


def _around(values: np.ndarray, reach: int) -> np.ndarray:
    """A row for each value, with those that are at most ``reach`` from it."""
    return sliding_window_view(np.pad(values, reach, "edge"), 2 * reach + 1)
