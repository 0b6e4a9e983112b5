"""The innermost step of every matrix product, and memory laid out for it.

Unlike a BLAS call it reads overlapping rows in place, leaves its sums in registers for the caller to finish, and
adds in one fixed order. That order is why results do not depend on threads or on the processor's vector width.
"""

import math
from typing import Any

import numpy as np

from lhotse_ext.models.cpu.compiling import inline
from lhotse_ext.models.cpu.vectors import LANES, add_product, constant, load, prefetch

#: Sums held together. They take 24 of AVX-512's 32 registers, 12 of AVX2's 16 or 24 of NEON's 32.
ROWS = 8 if LANES == 48 else 6
_LINE = 16  # Values in a cache line.


@inline
def product(matrix: Any, rows: int, panel: Any, depth: int, ahead: Any = None) -> Any:
    """Up to ``ROWS`` rows of ``matrix`` times ``depth`` vectors of ``panel``, as a tuple with a vector for each row.

    Both arrays are float32, or both are int32 arrays of pairs (:mod:`lhotse_ext.models.cpu.integers`).

    :param matrix: an array, a flat index, the step between rows and the step along them.
    :param panel: an array and a flat index.
    :param ahead: an array, a flat index and a step: memory to fetch meanwhile, one step for each of ``depth``.
    """
    values, at, step, along = matrix
    last = rows - 1  # The sums past the last row repeat it, so that nothing outside the matrix is read.
    if ahead is not None and ahead[2] == 1:  # So few lines are cheaper to ask for at once than inside the loop.
        for k in range(0, depth, _LINE):
            prefetch(ahead[0], ahead[1] + k)
    a = b = c = d = e = f = g = h = constant(0.0)
    for k in range(depth):
        vector = load(panel[0], panel[1] + k * LANES)
        if ahead is not None and ahead[2] > 1:
            prefetch(ahead[0], ahead[1] + k * ahead[2])
        first = at + k * along
        a = add_product(values, first, vector, a)
        b = add_product(values, first + min(1, last) * step, vector, b)
        c = add_product(values, first + min(2, last) * step, vector, c)
        d = add_product(values, first + min(3, last) * step, vector, d)
        e = add_product(values, first + min(4, last) * step, vector, e)
        f = add_product(values, first + min(5, last) * step, vector, f)
        if ROWS == 8:
            g = add_product(values, first + min(6, last) * step, vector, g)
            h = add_product(values, first + min(7, last) * step, vector, h)
    return a, b, c, d, e, f, g, h


def aligned(values: np.ndarray) -> np.ndarray:
    """A float32 copy that starts on a cache line, so that no load straddles two."""
    copy = aligned_zeros(*values.shape)
    copy[...] = values
    return copy


def aligned_zeros(*shape: int, dtype: type[np.float32 | np.int32] = np.float32) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = math.prod(shape)
    spare = np.zeros(size + 16, dtype)
    skip = -spare.ctypes.data % 64 // 4
    return spare[skip : skip + size].reshape(shape)
