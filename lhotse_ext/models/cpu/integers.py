"""Float32 values as scaled 16-bit integers, for products that cannot overflow.

A sum's terms are taken in runs of at most ``RUN``. On each side, a run becomes a float32 step and integers, which an
int32 array holds in pairs. The integers' products are added up exactly, so no processor gives another result.

No sum can leave 32 bits, whatever the input. The steps are chosen by the runs' Euclidean norms:

1. Divided by its step, a run has a norm of at most 32,700 in a lane, and of at most 65,400 in a row. Float32's errors
   add under 0.01% to that, and squares that underflow are made up for by ``_FLOOR``.
2. Rounding moves each value by at most 1/2, and so the norm by at most sqrt(RUN) / 2. The integers' norms therefore
   stay below 2^15 and 2^16. That keeps a lane's integers within int16, and a row's step also heeds its largest value.
3. By the Cauchy-Schwarz inequality, the sum of any of the products is less than 2^15 * 2^16 in size.

A run whose norm is not finite becomes zeros with a step that is not finite, and so gives NaN.
"""

from typing import Any, NamedTuple

import numpy as np

from lhotse_ext.models.cpu.compiling import inline, kernel
from lhotse_ext.models.cpu.vectors import LANES, constant, load, multiply_add, round_to_pair, square_root, store

#: Terms that share a step. Shorter runs are more exact, and longer ones are faster.
RUN = 512
_LIMIT = 32700.0
_FLOOR = 1e-30  # Added to each sum of squares, so that zeros too have a step.


class Scaled(NamedTuple):
    """Int32 ``pairs`` of 16-bit integers, and the float32 ``steps`` of their runs."""

    pairs: np.ndarray
    steps: np.ndarray


@inline
def scale_lanes(x: np.ndarray, first: int, count: int, target: tuple[np.ndarray, int, int]) -> Any:
    """Scale the run of ``count`` vectors that starts at ``first``, each lane by itself, and return the steps.

    :param target: an array for the pairs, a flat index and the distance from pair to pair.
    """
    pairs, at, distance = target
    even = odd = constant(_FLOOR)
    for pair in range(count // 2):
        a, b = load(x, first + 2 * pair * LANES), load(x, first + (2 * pair + 1) * LANES)
        even, odd = multiply_add(a, a, even), multiply_add(b, b, odd)
    unpaired = load(x, first + (count - 1) * LANES) if count % 2 else constant(0.0)
    step = square_root(multiply_add(unpaired, unpaired, even + odd)) * (1 / _LIMIT)
    inverse = 1.0 / step
    for pair in range(count // 2):
        a, b = load(x, first + 2 * pair * LANES), load(x, first + (2 * pair + 1) * LANES)
        store(pairs, at + pair * distance, round_to_pair(a * inverse, b * inverse))
    if count % 2:
        store(pairs, at + count // 2 * distance, round_to_pair(unpaired * inverse, 0.0))
    return step


@kernel
def scale_rows(x: np.ndarray, count: int, y: Scaled) -> None:
    """Scale the first ``count`` values of each row into ``(rows, pairs)``, with steps ``(rows, runs)``.

    An odd ``count`` leaves half a pair as it was. It meets the zero with which :func:`scale_lanes` fills its own.
    """
    integers = y.pairs.view(np.int16)
    for row in range(len(x)):
        for first in range(0, count, RUN):
            values, target = x[row, first : min(first + RUN, count)], integers[row, first:]
            squares, largest = np.float32(_FLOOR), np.float32(0)
            for i in range(len(values)):
                squares, largest = squares + values[i] * values[i], max(largest, abs(values[i]))
            step = np.maximum(np.sqrt(squares) / np.float32(2), largest) / np.float32(_LIMIT)
            y.steps[row, first // RUN], inverse = step, np.float32(1) / step
            for i in range(len(values)):
                target[i] = np.int32(np.rint(values[i] * inverse)) if np.isfinite(step) else 0
