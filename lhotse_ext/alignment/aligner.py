"""What both aligners share: from a clip and its transcript to Lhotse's items.

The text is split into words, and a model finds where it hears each. Models mark the middle of sounds: CTC writes a
word's last letter while the word still rings. So each word then grows outwards until it meets a pause or its neighbour.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from lhotse.supervision import AlignmentItem

from lhotse_ext.audio.samples import resample, to_mono
from lhotse_ext.errors import DataError
from lhotse_ext.text.transcripts import UNEXPLAINED, UNSPACED

# Small kana and the length mark only colour the sound before them.
_DEPENDENT = set("ぁぃぅぇぉゃゅょゎァィゥェォャュョヮー")
_SPOKEN_SIGNS = set("#%&@§‰°+=×÷±")  # noqa: RUF001
_LONGEST_SEGMENTED_WORD = 8
# Dashes and ellipses, which part words even with no space beside them, and often stand for a pause.
_BREAK = re.compile(r"[\u2014\u2015\u2026]|--|\.\.\.")
_PLAIN_WORD = re.compile(r"[A-Za-z]+[,.]?")

#: Seconds in a step of :func:`quiet_steps`.
STEP = 0.01

# A step is quiet if it is within 5 dB of the clip's background. Whatever the background, it is always quiet 45 dB
# under the loudest step, and never less than 18 dB under it.
_ABOVE_NOISE, _ALWAYS_QUIET, _NEVER_QUIET = 5, 45, 18
# The other constants count steps.
_SHORTEST_PAUSE = 3
_SURE_PAUSE = 12  # This is longer than the silence inside a word, before the burst of a "t" or "k".
_REACH_BACK, _REACH_FORWARD = 25, 40  # A word may grow this far. The rest is noise or untranscribed speech.
_LEAD = 3  # Without a pause, a word starts about this long before the model hears it.
_LEAST_UNEXPLAINED = 30
_SHORTEST_WORD = 0.04  # Seconds.


Alignment = dict[str, list[AlignmentItem]]


class Core(NamedTuple):
    """The frames, ``start`` up to ``end``, in which a model hears a word."""

    start: int
    end: int
    score: float | None = None


class Heard(NamedTuple):
    """The words' cores, and the speech that belongs to no word, if the model can tell that from other sound."""

    cores: list[Core]
    unexplained: list[AlignmentItem] | None = None


class Aligner(ABC):
    """Finds when each word of a known transcript is spoken."""

    sampling_rate: int
    frame_length: int

    def align(self, samples: Any, sampling_rate: int, text: str, language: str | None = None) -> list[AlignmentItem]:
        """The words of ``text``, in seconds from the start of ``samples``.

        :raises DataError: the text has no words, or cannot be what the clip says.
        """
        return self.alignment(samples, sampling_rate, text, language)["word"]

    def alignment(self, samples: Any, sampling_rate: int, text: str, language: str | None = None) -> Alignment:
        """A supervision's ``alignment``: what :meth:`align` gives as ``word``, and any speech that ``text`` lacks."""
        words = split_words(text)
        if not words:
            raise DataError(f"The transcript {text!r} has no words. Add them, or remove the cut.")
        samples = resample(to_mono(samples), sampling_rate, self.sampling_rate)
        if len(samples) < _SHORTEST_WORD * len(words) * self.sampling_rate:
            raise self.too_short(words, samples)
        if samples.min() == samples.max():
            raise DataError("The audio is silent. Replace it, or remove the cut.")
        quiet = quiet_steps(samples, self.sampling_rate)
        cores, unexplained = self._cores(samples, words, language, quiet)
        shift = self.frame_length / self.sampling_rate
        edges = find_edges([(core.start * shift, core.end * shift) for core in cores], quiet)
        items = [
            AlignmentItem(word, round(start, 3), round(end - start, 3), core.score)
            for word, (start, end), core in zip(words, edges, cores, strict=True)
        ]
        if unexplained is None:
            unexplained = _sound_outside(edges, quiet)
        return {"word": items} | ({UNEXPLAINED: unexplained} if unexplained else {})

    def too_short(self, words: Sequence[str], samples: np.ndarray) -> DataError:
        return DataError(
            f"{len(samples) / self.sampling_rate:.2f} s of audio cannot hold the transcript's {len(words)} words. "
            "Check that they belong together."
        )

    @abstractmethod
    def check_language(self, language: str) -> None:
        """Raise ConfigError if the model is known not to be for ``language``."""

    @abstractmethod
    def _cores(self, samples: np.ndarray, words: Sequence[str], language: str | None, quiet: np.ndarray) -> Heard:
        """Find one core for each word. They are in order, and none is empty or overlaps another."""


def is_spoken(character: str) -> bool:
    """Whether a character stands for sound: letters, their marks, digits, and signs such as ``%`` and ``$``."""
    category = unicodedata.category(character)
    return category[0] in "LMN" or category == "Sc" or character in _SPOKEN_SIGNS


def split_words(text: str) -> list[str]:
    """The words of ``text`` as written, in order. Every character but white space stays in some word.

    Punctuation stays with the word that it touches, and joins the word before it when it stands alone. A dash
    or an ellipsis ends a word. In a script without spaces each character is a word, unless spaces already segment
    the text into words.
    """
    chunks = text.split()
    segmented = len(chunks) > 1 and all(len(chunk) <= _LONGEST_SEGMENTED_WORD for chunk in chunks)
    return [text[start:end].strip() for start, end in pairwise(word_edges(text, by_character=not segmented))]


def word_edges(text: str, by_character: bool) -> list[int]:
    """Where each of :func:`split_words` begins, and then the text's length. It is empty if there are no words.

    :param by_character: whether each character of a script without spaces is a word.
    """
    starts: list[int] = []
    for chunk in re.finditer(r"\S+", text):
        if _PLAIN_WORD.fullmatch(chunk[0]):
            starts.append(chunk.start())
            continue
        previous = None  # Where the chunk's last spoken character is.
        for position, character in enumerate(chunk[0], chunk.start()):
            if not _can_start_word(character):
                continue
            if previous is None:
                starts.append(chunk.start())
            elif _BREAK.search(text, previous, position) or (
                by_character and UNSPACED.search(text[previous] + character)
            ):
                starts.append(position)
            previous = position
    return [0, *(_with_opening_marks(text, start) for start in starts[1:]), len(text)] if starts else []


def spoken(word: str) -> str:
    """The characters of a word that stand for sound."""
    return "".join(filter(is_spoken, unicodedata.normalize("NFC", word)))


def _can_start_word(character: str) -> bool:
    return is_spoken(character) and unicodedata.category(character)[0] != "M" and character not in _DEPENDENT


def _with_opening_marks(text: str, start: int) -> int:
    """``start``, moved back over the brackets and quotation marks that open there."""
    for mark in reversed(range(start)):
        if text[mark].isspace():
            continue
        if unicodedata.category(text[mark]) not in ("Ps", "Pi"):
            break
        if mark + 1 < start and mark and not text[mark - 1].isspace():
            break  # It touches the word before it, as German's closing quotation mark does.
        start = mark
    return start


def quiet_steps(samples: np.ndarray, sampling_rate: int) -> np.ndarray:
    """For each step, whether the clip is no louder there than its background."""
    length = round(STEP * sampling_rate)
    power = samples[: len(samples) // length * length].reshape(-1, length).var(axis=1)
    level = 10 * np.log10(np.convolve(np.pad(power, 1, "edge"), [0.25, 0.5, 0.25], "valid") + 1e-20)
    peak = level.max()
    # Digital silence says nothing about the noise in the recorded parts, but is itself a background.
    background = np.percentile(level, 5)
    return level < np.clip(background + _ABOVE_NOISE, peak - _ALWAYS_QUIET, peak - _NEVER_QUIET)


def stretches(evidence: np.ndarray, least: float) -> Iterator[tuple[int, int]]:
    """The start and the end of each stretch over which ``evidence`` adds up to ``least`` or more."""
    start = end = 0
    total = best = 0.0
    for place, value in enumerate([*evidence.tolist(), -np.inf]):
        if (total := total + value) > best:
            best, end = total, place + 1
        if total <= 0 or best - total >= least:
            if best >= least:
                yield start, end
            start, total, best = place + 1, 0, 0


def _sound_outside(edges: Sequence[tuple[float, float]], quiet: np.ndarray) -> list[AlignmentItem]:
    """The lasting sound that lies in no word. It may be speech, or music."""
    evidence = np.where(quiet, -1.0, 1.0)
    for start, end in edges:
        evidence[round(start / STEP) : round(end / STEP)] = -1
    found = stretches(evidence, _LEAST_UNEXPLAINED)
    return [AlignmentItem("", round(start * STEP, 3), round((end - start) * STEP, 3)) for start, end in found]


def find_edges(cores: Sequence[tuple[float, float]], quiet: np.ndarray) -> list[tuple[float, float]]:
    """Each word's start and end in seconds: in order, never empty and never overlapping.

    :param cores: for each word, in order and without overlap, the seconds between which the model heard it.
    :param quiet: the result of :func:`quiet_steps`.
    """
    spans = [_trimmed(round(start / STEP), round(end / STEP), quiet) for start, end in cores]
    ends, starts = [0, *(end for _, end in spans)], [*(start for start, _ in spans), len(quiet)]
    gaps = [_gap(end, start, quiet) for end, start in zip(ends, starts, strict=True)]
    if gaps[0][0] == gaps[0][1]:  # With no pause before it, the first word starts with the clip.
        gaps[0] = (0, 0)
    if gaps[-1][0] == gaps[-1][1]:
        gaps[-1] = (len(quiet), len(quiet))
    return [
        (max(before[1], start - _REACH_BACK) * STEP, min(after[0], end + _REACH_FORWARD) * STEP)
        for (start, end), before, after in zip(spans, gaps, gaps[1:], strict=False)
    ]


def _trimmed(start: int, end: int, quiet: np.ndarray) -> tuple[int, int]:
    """The core without the pauses at its ends."""
    loud = np.flatnonzero(~quiet[start:end])
    return (start + int(loud[0]), start + int(loud[-1]) + 1) if len(loud) else (start, end)


def _gap(end: int, start: int, quiet: np.ndarray) -> tuple[int, int]:
    """The steps between one core's ``end`` and the next one's ``start`` that belong to neither word."""
    changes = np.flatnonzero(np.diff(quiet[end:start], prepend=False, append=False))
    runs = end + changes.reshape(-1, 2)
    lengths = runs[:, 1] - runs[:, 0]
    if len(sure := runs[lengths >= _SURE_PAUSE]):  # What lies between two of these is a breath or a click.
        return int(sure[0, 0]), int(sure[-1, 1])
    if len(runs) and lengths.max() >= _SHORTEST_PAUSE:
        return int(runs[lengths.argmax(), 0]), int(runs[lengths.argmax(), 1])
    meeting = max(end, start - _LEAD)
    return meeting, meeting
