"""What a core can multiply: contenders that ignore their input, and return the GFLOP that they did."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from lhotse_ext.models.cpu.products import ROWS, aligned_zeros, product
from lhotse_ext.models.cpu.threads import threaded_map
from lhotse_ext.models.cpu.vectors import LANES, load, store

_DEPTH = 96
_SIZE = 1536


def peak(gflop: float) -> Callable[[Any], float]:
    """Multiply-adds on data in the first-level cache, shared out among torch's number of threads."""
    threads, step = torch.get_num_threads(), 2e-9 * ROWS * LANES * _DEPTH
    repeats = round(gflop / step / threads)

    def run(_: Any) -> float:
        with threaded_map() as each:
            list(each(lambda _: _multiply(aligned_zeros(_DEPTH + ROWS, LANES), repeats), range(threads)))
        return step * repeats * threads

    return run


def blas(library: str) -> Callable[[Any], float]:
    """A large square product in ``"numpy"`` or ``"torch"``."""
    a, b = np.random.default_rng(0).random((2, _SIZE, _SIZE), np.float32)
    module, a, b, out = (np, a, b, a.copy()) if library == "numpy" else (torch, *map(torch.tensor, (a, b, a)))

    def run(_: Any) -> float:
        module.matmul(a, b, out=out)
        return 2e-9 * _SIZE**3

    return run


@numba.njit(nogil=True)
def _multiply(x: np.ndarray, repeats: int) -> None:
    for _ in range(repeats):
        sums = product((x, 0, 1, ROWS), ROWS, (x, 0), _DEPTH)
        for i in range(ROWS):
            store(x, (_DEPTH + i) * LANES, load(x, (_DEPTH + i) * LANES) + sums[i])
