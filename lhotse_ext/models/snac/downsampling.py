"""SNAC's strided convolutions as a compiled loop, with three matrix products for every two outputs instead of four.

The kernel is twice as long as the stride. Call each stride's worth of input rows a group, and the kernel's halves
``A`` and ``B``. Two neighbouring outputs read the groups ``u``, ``v`` and ``w``, and share a product, as in
Karatsuba's multiplication::

    A u + B v  =  (A + B) v  +  A (u - v)
    A v + B w  =  (A + B) v  +  B (w - v)

These convolutions are 57% of the encoder's multiplications, so this saves 14% of them.
"""

import math
from typing import NamedTuple

import numpy as np

from lhotse_ext.models.cpu.compiling import inline, part
from lhotse_ext.models.cpu.products import ROWS, aligned, product
from lhotse_ext.models.cpu.vectors import LANES, load, store
from lhotse_ext.models.snac.kernels import TILE

_DEPTH = 192  # The most inputs that are multiplied in one go, so that their weights stay in the nearest cache.


class Downsampling(NamedTuple):
    """``weights`` hold ``A + B``, ``A`` and ``B`` in the order of reading, as :func:`arrange_weights` gives them."""

    weights: np.ndarray
    bias: np.ndarray
    stride: int
    padding: int


def arrange_weights(weights: np.ndarray) -> np.ndarray:
    """torch's ``(outputs, inputs, 2 * stride)`` as ``(3, stretches, outputs / LANES, depth, LANES)``."""
    outputs = len(weights)
    first, second = weights.transpose(2, 1, 0).reshape(2, -1, outputs)
    depth = math.gcd(len(first), _DEPTH)
    matrices = np.stack([first + second, first, second]).reshape(3, -1, depth, outputs // LANES, LANES)
    return aligned(matrices.transpose(0, 1, 3, 2, 4))


@part
def downsample(x: np.ndarray, y: np.ndarray, layer: Downsampling, factors: np.ndarray) -> None:
    """Fill ``y``, which has an even number of rows. The caller supplies the padding rows of ``x``.

    :param factors: room for ``depth`` values for each pair of rows.
    """
    pairs, channels, weights = len(y) // 2, y.shape[1], layer.weights
    group, depth = layer.stride * x.shape[1], weights.shape[3]
    for pair in range(pairs):
        for c in range(0, channels, LANES):
            store(y, 2 * pair * channels + c, load(layer.bias, c))

    at = 0
    for term in range(3):
        if term == 1:  # The shared product is in the even rows, and the odd rows start from it too.
            for pair in range(pairs):
                for c in range(2 * pair * channels, (2 * pair + 1) * channels, LANES):
                    store(y, c + channels, load(y, c))
        first_row = 1 if term == 2 else 0
        for k in range(0, group, depth):
            _gather_factors(x, factors, term, pairs, group, k, depth)
            for c in range(0, channels, LANES):
                for pair in range(0, pairs, ROWS):
                    rows = min(ROWS, pairs - pair)
                    # Between them, a tile's products fetch the next stretch of weights.
                    ahead = (weights, at + depth * LANES + pair * depth * LANES // TILE, ROWS * LANES // TILE)
                    sums = product((factors, pair * depth, depth, 1), rows, (weights, at), depth, ahead)
                    for i in range(rows):
                        target = (2 * (pair + i) + first_row) * channels + c
                        store(y, target, sums[i] + load(y, target))
                at += depth * LANES


@inline
def _gather_factors(x: np.ndarray, factors: np.ndarray, term: int, pairs: int, group: int, k: int, depth: int) -> None:
    """For each pair, ``depth`` values from ``k`` on of ``v`` (term 0), ``u - v`` (term 1) or ``w - v`` (term 2)."""
    neighbour = -group if term == 1 else group
    for pair in range(pairs):
        middle = (2 * pair + 1) * group + k
        for i in range(0, depth, LANES):
            value = load(x, middle + i)
            if term:
                value = load(x, middle + neighbour + i) - value
            store(factors, pair * depth + i, value)
