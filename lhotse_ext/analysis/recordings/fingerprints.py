"""A clip's fingerprint, which survives a change of gain, format or rate, and a little trimming.

Its landmarks are the syllables that stand out most from those around them, so they do not depend on where the clip
starts. Each has a signature of the spectrum around it: the signs of 256 fixed random projections. The more alike two
stretches are, the fewer of those bits differ. A clip of a word or two also has a sketch, which is all its spectra.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from lhotse_ext.analysis.recordings import kernels
from lhotse_ext.analysis.recordings.contours import FREQUENCIES, Contours

SIGNATURE_BYTES = 32
SKETCH_SHIFT = 0.01

_MOST_LANDMARKS = 8
_LEAST_HEIGHT = 0.2  # Of the highest peak. Lower ones may be noise, which a codec changes.
_SMOOTHING = np.hanning(13).astype(np.float32)
_AROUND = np.linspace(-0.1375, 0.1375, 12)  # The seconds from a landmark at which its spectra are taken.
# A clip gets a sketch if its sound is short, or if it has few landmarks and is not very long.
_SHORT_SECONDS, _FEW_LANDMARKS, _LONGEST_SKETCH = 2.0, 4, 10.0
_SKETCHED_HEIGHT = 0.05  # Of the highest peak. A sketch leaves out the ends that are lower.
_BESIDE = np.array([-0.12, -0.06, 0.06, 0.12])


class Fingerprint(NamedTuple):
    """
    :param times: float32 ``(landmarks,)``, in seconds from where the sound starts.
    :param signatures: uint8 ``(landmarks, SIGNATURE_BYTES)``.
    :param sketch: uint8 ``(frames, frequencies)``, from where the sound starts. It is empty for a longer clip.
    """

    times: np.ndarray
    signatures: np.ndarray
    sketch: np.ndarray


def fingerprint(contours: Contours) -> Fingerprint | None:
    """The result is None for a clip without any peak, such as silence."""
    loudness = np.convolve(np.einsum("ij->i", contours.spectra), _SMOOTHING)
    highest, delay = float(loudness.max()), len(_SMOOTHING) // 2
    times = (_peaks(loudness, highest) - delay) * contours.shift
    if not len(times):
        return None
    sounding = np.flatnonzero(loudness > _SKETCHED_HEIGHT * highest) - delay
    start, end = max(sounding[0], 0) * contours.shift, min(sounding[-1], len(contours.spectra) - 1) * contours.shift

    sketch = np.empty((0, len(FREQUENCIES)), np.uint8)
    if end - start <= (_LONGEST_SKETCH if len(times) <= _FEW_LANDMARKS else _SHORT_SECONDS):
        spectra = _spectra_at(contours, np.arange(start, end, SKETCH_SHIFT))
        sketch = (spectra * (255 / spectra.max(initial=1e-20))).round().astype(np.uint8)
        # Trimming reaches into the only landmark of a word, but not into all the stretches beside it.
        if len(times) <= 2:
            times = np.concatenate([times, times[-1] + _BESIDE])

    patches, panels = _spectra_at(contours, (times[:, None] + _AROUND).reshape(-1)), _projections()
    projected = np.empty((len(times), len(panels) * panels.shape[2]), np.float32)
    kernels.multiply_windows(patches.reshape(-1), panels.shape[1], panels, projected)
    signatures = np.packbits(projected[:, : 8 * SIGNATURE_BYTES] > 0, axis=1)
    return Fingerprint((times - start).astype(np.float32), signatures, sketch)


def _spectra_at(contours: Contours, times: np.ndarray) -> np.ndarray:
    """The square roots of the magnitudes, which keep the loudest harmonic from deciding alone."""
    spectra = np.empty((len(times), len(FREQUENCIES)), np.float32)
    kernels.interpolated_roots(contours.spectra, times / contours.shift, spectra)
    return spectra


def _peaks(loudness: np.ndarray, highest: float) -> np.ndarray:
    """The positions, with fractions, of the peaks that are farthest from any higher one. The farthest is last."""
    reaches = np.zeros(len(loudness), np.float32)
    kernels.peak_reaches(loudness, _LEAST_HEIGHT * highest, reaches)
    peaks = np.flatnonzero(reaches)
    peaks = peaks[np.lexsort((loudness[peaks], reaches[peaks]))[-_MOST_LANDMARKS:]]
    # The top of the parabola through a peak and its neighbours.
    before, at, after = loudness[peaks - 1], loudness[peaks], loudness[peaks + 1]
    return peaks + (after - before) / (2 * ((at - before) + (at - after)))


@cache
def _projections() -> np.ndarray:
    """They ignore each frequency's mean and each moment's mean, which much speech has in common."""
    weights = np.random.default_rng(0).standard_normal((len(_AROUND), len(FREQUENCIES), 8 * SIGNATURE_BYTES))
    weights -= weights.mean(axis=0, keepdims=True)
    weights -= weights.mean(axis=1, keepdims=True)
    return kernels.as_panels(weights.reshape(-1, 8 * SIGNATURE_BYTES))
