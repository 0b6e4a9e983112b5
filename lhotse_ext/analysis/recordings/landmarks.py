"""The syllables that stand out most from those around them. They do not depend on where a clip starts or ends."""

import numpy as np

from lhotse_ext.models.cpu.compiling import kernel, part

_MOST_LANDMARKS = 8
_SMOOTHING = np.hanning(13).astype(np.float32)
_DELAY = len(_SMOOTHING) // 2

# These are shares of the highest peak. Lower peaks may be noise, which a codec changes.
_LEAST_PEAK, _LEAST_SOUND = 0.2, 0.05

_NEAR_FRAMES, _FARTHEST_FRAMES = 5, 1000
_CLEARLY_HIGHER = 1.1  # Two peaks of nearly one height both count, as a copy may have them the other way round.


@kernel
def find_landmarks(spectra: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Find the peaks in loudness that are farthest from any higher one.

    :return: their frames, with fractions, the most prominent first; and the first and the last frame with sound.
    """
    loudness = _loudness(spectra)
    highest = 0.0
    for value in loudness:
        highest = max(highest, value)

    prominences = np.zeros(len(loudness))
    first = last = -1
    for at in range(1, len(loudness) - 1):
        if loudness[at] > _LEAST_SOUND * highest:
            first, last = at if first < 0 else first, at
        if loudness[at] > max(_LEAST_PEAK * highest, loudness[at - 1]):
            reach = _reach(loudness, at)
            if reach > _NEAR_FRAMES:
                prominences[at] = reach + loudness[at] / highest / 2  # Of equal reaches, the higher peak wins.

    frames, count = np.zeros(_MOST_LANDMARKS), 0
    while count < _MOST_LANDMARKS:
        at = 0
        for other in range(len(prominences)):
            if prominences[other] > prominences[at]:
                at = other
        if not prominences[at]:
            break
        # The top of the parabola through the peak and its neighbours.
        rise, fall = loudness[at] - loudness[at - 1], loudness[at] - loudness[at + 1]
        frames[count] = at + (rise - fall) / (rise + fall) / 2 - _DELAY
        prominences[at], count = 0, count + 1
    return frames[:count], max(first - _DELAY, 0), min(last - _DELAY, len(spectra) - 1)


@part
def _loudness(spectra: np.ndarray) -> np.ndarray:
    """The smoothed sum of each frame's magnitudes. It comes ``_DELAY`` frames late, and fades to 0 at both ends."""
    loudness = np.zeros(len(spectra) + 2 * _DELAY)
    for frame in range(len(spectra)):
        total = np.float32(0)
        for index in range(spectra.shape[1]):
            total += spectra[frame, index]
        for step in range(len(_SMOOTHING)):
            loudness[frame + step] += total * _SMOOTHING[step]
    return loudness


@part
def _reach(loudness: np.ndarray, at: int) -> int:
    """The distance to a near frame that is higher, or else to any that is clearly higher."""
    end = len(loudness) - 1
    farthest = min(_FARTHEST_FRAMES, end + _NEAR_FRAMES)
    for reach in range(1, farthest):
        rival = max(loudness[max(at - reach, 0)], loudness[min(at + reach, end)])
        if rival > loudness[at] * (1 if reach <= _NEAR_FRAMES else _CLEARLY_HIGHER):
            return reach
    return farthest
