"""From the stretch in which a model hears a word to the word's edges, by the loudness around it.

Models mark the middle of sounds: CTC writes a word's last letter while the word still rings. So each word grows
outwards until it meets a pause or its neighbour.
"""

from collections.abc import Sequence

import numpy as np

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


def quiet_steps(samples: np.ndarray, sampling_rate: int) -> np.ndarray:
    """For each step, whether the clip is no louder there than its background."""
    length = round(STEP * sampling_rate)
    power = samples[: len(samples) // length * length].reshape(-1, length).var(axis=1)
    level = 10 * np.log10(np.convolve(np.pad(power, 1, "edge"), [0.25, 0.5, 0.25], "valid") + 1e-20)
    peak = level.max()
    # Digital silence says nothing about the noise in the recorded parts, but is itself a background.
    background = np.percentile(level, 5)
    return level < np.clip(background + _ABOVE_NOISE, peak - _ALWAYS_QUIET, peak - _NEVER_QUIET)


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
