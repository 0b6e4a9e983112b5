"""The loops that are too slow in NumPy. They run without the GIL, and check no bounds: their callers own the shapes."""

import math

import numba
import numpy as np

from lhotse_ext.models.cpu.compiling import kernel
from lhotse_ext.models.cpu.products import ROWS, aligned, product
from lhotse_ext.models.cpu.vectors import LANES, store

_ENOUGH_SAMPLES = 6000
_MAGNITUDE_BINS = 24
_HELD_SCORE = -0.1

# A sum is vectorised only if its terms may be added in any order.
_any_order = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")


def as_input(samples: np.ndarray) -> np.ndarray:
    """The samples in the one form that the kernels are compiled for. They are copied only if need be."""
    if samples.dtype == np.float32 and samples.flags.c_contiguous and samples.flags.writeable:
        return samples
    return samples.astype(np.float32, order="C")


def as_panels(matrix: np.ndarray) -> np.ndarray:
    """Lay out ``(depth, columns)`` for :func:`multiply_windows`, which adds columns of zeros up to whole vectors."""
    padded = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % LANES)])
    return aligned(padded.reshape(len(matrix), -1, LANES).swapaxes(0, 1))


@kernel
def multiply_windows(values: np.ndarray, step: int, panels: np.ndarray, out: np.ndarray) -> None:
    """Set ``out[i]`` to ``values[i * step :][:depth]`` times the matrix in ``panels``. The windows may overlap."""
    depth = panels.shape[1]
    for first in range(0, len(out), ROWS):
        rows = min(ROWS, len(out) - first)
        for panel in range(len(panels)):
            sums = product((values, first * step, step, 1), rows, (panels, panel * depth * LANES), depth)
            for row in range(rows):
                store(out, (first + row) * out.shape[1] + panel * LANES, sums[row])


@kernel
def magnitudes(pairs: np.ndarray, out: np.ndarray) -> None:
    """Each row of ``pairs`` has the real parts of the row of ``out``, and then the imaginary parts."""
    bins = out.shape[1]
    for frame in range(len(out)):
        for index in range(bins):
            real, imaginary = pairs[frame, index], pairs[frame, bins + index]
            out[frame, index] = np.sqrt(real * real + imaginary * imaginary)


@_any_order
def _variance(samples: np.ndarray) -> float:
    origin = samples[0]  # Sums around it keep their precision under a constant offset.
    total = squares = np.float32(0)
    for index in range(len(samples)):
        value = samples[index] - origin
        total += value
        squares += value * value
    return max(float(squares / len(samples) - (total / len(samples)) ** 2), 0.0)


@kernel
def variances(samples: np.ndarray, step: int, out: np.ndarray) -> None:
    """The variance of each stretch of ``step`` samples."""
    for frame in range(len(out)):
        out[frame] = _variance(samples[frame * step : (frame + 1) * step])


@kernel
def clipped_share(samples: np.ndarray) -> float:
    """The share of samples that pile up at some magnitude, as they do where peaks were cut off.

    In speech each larger magnitude is rarer than the one before. The pile remains after a change of gain, and though
    a codec or resampling spreads it. Some thousands of evenly spaced samples are enough to see it.
    """
    chosen = samples[:: max(1, len(samples) // _ENOUGH_SAMPLES)].copy()
    centre, peak = np.float32(_total(chosen) / len(chosen)), np.float32(1e-20)
    for index in range(len(chosen)):
        chosen[index] = abs(chosen[index] - centre)
        peak = max(peak, chosen[index])
    counts, scale = np.zeros(_MAGNITUDE_BINS + 1, np.int64), np.float32(_MAGNITUDE_BINS - 0.01) / peak
    for value in chosen:
        counts[int(value * scale)] += 1
    piled, fewest = 0, len(chosen)
    for count in counts[_MAGNITUDE_BINS // 8 :]:
        if count > 1.5 * fewest + 4 * math.sqrt(fewest) + 12:  # More than chance or a steady vowel would give.
            piled += count - fewest
        if count:  # Coarse samples leave bins empty.
            fewest = min(fewest, count)
    return piled / len(chosen)


@_any_order
def _total(values: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index]
    return float(total)


@_any_order
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(first)):
        total += first[index] * second[index]
    return float(total)


@kernel
def speech_likeness(spectra: np.ndarray, lag: int, held: float) -> float:
    """How much more a frame resembles the one ``lag`` later than the clip's average, on average by loudness.

    Resemblance is the cosine of two spectra. Speech moves from sound to sound and scores about 0.2. Noise and one
    repeated sound score 0, and a frame that resembles the later one by more than ``held`` counts against the clip.
    """
    count, bins = spectra.shape
    norms, average = np.empty(count, np.float32), np.zeros(bins, np.float32)
    total_norm = 1e-30
    for frame in range(count):
        norms[frame] = math.sqrt(_dot(spectra[frame], spectra[frame])) + 1e-15
        total_norm += norms[frame]
        for index in range(bins):
            average[index] += spectra[frame, index]
    total, weights = 0.0, 1e-30
    for frame in range(count - lag):
        near = _dot(spectra[frame], spectra[frame + lag]) / norms[frame] / norms[frame + lag]
        usual = _dot(spectra[frame], average) / norms[frame] / total_norm
        weight = min(norms[frame], norms[frame + lag])
        weights += weight
        total += weight * (_HELD_SCORE if near > held else near - usual)
    return total / weights
