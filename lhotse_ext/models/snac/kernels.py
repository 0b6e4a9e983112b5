"""Compiled loops for SNAC's encoder on the CPU.

Activations are float32 ``(time, channels)``, C-contiguous, with a multiple of ``LANES`` channels. Convolutions
are "valid": the caller supplies the padding rows. Every output value is summed in one fixed order, so it does
not depend on how a clip is divided into pieces.
"""

from typing import Any

import numba
import numpy as np

from lhotse_ext.models.snac.simd import (
    LANES,
    add,
    broadcast,
    constant,
    fraction,
    kernel,
    load,
    multiply,
    multiply_add,
    store,
)

TAPS = 7
_ROWS = 6  # Output rows whose sums are held in registers together.
_TILE = 48  # Rows that pass through a residual unit together, without leaving the cache.
_RING = 128  # A power of two that holds a tile and the context of SNAC's widest dilation, 9.
_BLOCK_ROWS, _BLOCK_DEPTH = 48, 384  # The part of a convolution's input kept in the second-level cache.

# sin(pi r) / r as a polynomial in r^2: a minimax fit on |r| <= 0.5 with relative error 6e-9.
_S0, _S1, _S2, _S3, _S4 = 3.141592637, -5.167709686, 2.550069739, -0.598242191, 0.077560498


def panels(matrix: np.ndarray) -> np.ndarray:
    """Lay out ``(depth, outputs)`` weights as ``(outputs / LANES, depth, LANES)``, the order of reading."""
    return aligned(matrix.reshape(len(matrix), -1, LANES).transpose(1, 0, 2))


def snake_parameters(alpha: np.ndarray) -> np.ndarray:
    """``(2, channels)``: Snake's frequency in half turns, and its gain."""
    return aligned(np.stack([alpha.astype(np.float64) / np.pi, 1 / (alpha + np.float32(1e-9))]))


def aligned(values: np.ndarray) -> np.ndarray:
    """A float32 copy that starts on a cache line, so that no vector straddles two."""
    copy = aligned_empty(values.size).reshape(values.shape)
    copy[...] = values
    return copy


@kernel
def aligned_empty(size: int) -> np.ndarray:
    """``size`` uninitialised float32 values that start on a cache line."""
    spare = np.empty(size + 16, np.float32)
    skip = (-np.int64(spare.ctypes.data) % 64) // 4
    return spare[skip : skip + size]


@numba.njit(forceinline=True)
def _snake(x: Any, frequency: Any, gain: Any) -> Any:
    """``x + sin(alpha x)^2 / alpha``. The square has period pi, so the sine's sign does not matter."""
    r = fraction(multiply(x, frequency))
    square = multiply(r, r)
    series = multiply_add(square, constant(_S4), constant(_S3))
    series = multiply_add(square, series, constant(_S2))
    series = multiply_add(square, series, constant(_S1))
    series = multiply_add(square, series, constant(_S0))
    sine = multiply(r, series)
    return multiply_add(multiply(sine, gain), sine, x)


@numba.njit(forceinline=True)
def _rows(first: int, last: int) -> tuple[int, ...]:
    """Six row numbers from ``first``. Past ``last`` it is repeated, which only does the same work twice."""
    return (
        first,
        min(first + 1, last),
        min(first + 2, last),
        min(first + 3, last),
        min(first + 4, last),
        min(first + 5, last),
    )


@numba.njit(forceinline=True)
def _load_rows(array: np.ndarray, at: int, rows: Any, step: int) -> Any:
    return (
        load(array, at + rows[0] * step),
        load(array, at + rows[1] * step),
        load(array, at + rows[2] * step),
        load(array, at + rows[3] * step),
        load(array, at + rows[4] * step),
        load(array, at + rows[5] * step),
    )


@numba.njit(forceinline=True)
def _store_rows(array: np.ndarray, at: int, rows: Any, step: int, values: Any) -> None:
    for i in range(_ROWS):
        store(array, at + rows[i] * step, values[i])


@numba.njit(forceinline=True)
def _product(x: np.ndarray, at: int, rows: Any, step: int, panel: np.ndarray, sums: Any) -> Any:
    """Add six rows of ``x``, ``step`` values apart, times a ``(depth, LANES)`` panel to six vectors."""
    a, b, c, d, e, f = sums
    for k in range(len(panel)):
        weights = load(panel, k * LANES)
        a = multiply_add(broadcast(x, at + rows[0] * step + k), weights, a)
        b = multiply_add(broadcast(x, at + rows[1] * step + k), weights, b)
        c = multiply_add(broadcast(x, at + rows[2] * step + k), weights, c)
        d = multiply_add(broadcast(x, at + rows[3] * step + k), weights, d)
        e = multiply_add(broadcast(x, at + rows[4] * step + k), weights, e)
        f = multiply_add(broadcast(x, at + rows[5] * step + k), weights, f)
    return a, b, c, d, e, f


@kernel
def snake(x: np.ndarray, y: np.ndarray, parameters: np.ndarray) -> None:
    """``y = Snake(x)``."""
    channels = x.shape[1]
    for t in range(len(y)):
        for c in range(0, channels, LANES):
            at = t * channels + c
            store(y, at, _snake(load(x, at), load(parameters, c), load(parameters, channels + c)))


@kernel
def convolution(x: np.ndarray, y: np.ndarray, weights: np.ndarray, bias: np.ndarray, stride: int) -> None:
    """A dense convolution, as one matrix product: channels-last, each output's window is contiguous.

    :param weights: :func:`panels` of ``(taps * input channels, output channels)``.
    """
    count, channels = y.shape
    step = stride * x.shape[1]
    for top in range(0, count, _BLOCK_ROWS):
        bottom = min(top + _BLOCK_ROWS, count)
        for k in range(0, weights.shape[1], _BLOCK_DEPTH):
            for c in range(0, channels, LANES):
                panel = weights[c // LANES, k : k + _BLOCK_DEPTH]
                for t in range(top, bottom, _ROWS):
                    rows = _rows(t, bottom - 1)
                    sums = _load_rows(y, c, rows, channels) if k else _load_rows(bias, c, rows, 0)
                    _store_rows(y, c, rows, channels, _product(x, k, rows, step, panel, sums))


@kernel
def depthwise(x: np.ndarray, y: np.ndarray, taps: np.ndarray, bias: np.ndarray) -> None:
    """A depthwise convolution with ``(TAPS, channels)`` weights."""
    channels = x.shape[1]
    for t in range(len(y)):
        for c in range(0, channels, LANES):
            total = load(bias, c)
            for k in range(TAPS):
                total = multiply_add(load(x, (t + k) * channels + c), load(taps, k * channels + c), total)
            store(y, t * channels + c, total)


@kernel
def residual_unit(
    x: np.ndarray,
    y: np.ndarray,
    first_snake: np.ndarray,
    taps: np.ndarray,
    taps_bias: np.ndarray,
    second_snake: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    dilation: int,
) -> None:
    """``y = x + pointwise(Snake(depthwise(Snake(x))))``, reading ``x`` and writing ``y`` once."""
    count, channels = y.shape
    context = (TAPS - 1) * dilation
    ring = aligned_empty(_RING * channels)  # Snake(x) of row t lies at row t % _RING.
    hidden = aligned_empty(_TILE * channels)
    ready = 0
    for top in range(0, count, _TILE):
        size = min(_TILE, count - top)
        for t in range(ready, top + size + context):
            for c in range(0, channels, LANES):
                value = _snake(load(x, t * channels + c), load(first_snake, c), load(first_snake, channels + c))
                store(ring, (t & (_RING - 1)) * channels + c, value)
        ready = top + size + context

        for t in range(size):
            for c in range(0, channels, LANES):
                total = load(taps_bias, c)
                for k in range(TAPS):
                    row = (top + t + k * dilation) & (_RING - 1)
                    total = multiply_add(load(ring, row * channels + c), load(taps, k * channels + c), total)
                store(hidden, t * channels + c, total)
        for t in range(size):
            for c in range(0, channels, LANES):
                at = t * channels + c
                store(hidden, at, _snake(load(hidden, at), load(second_snake, c), load(second_snake, channels + c)))

        for c in range(0, channels, LANES):
            panel = weights[c // LANES]
            for t in range(0, size, _ROWS):
                rows = _rows(t, size - 1)
                sums = _product(hidden, 0, rows, channels, panel, _load_rows(bias, c, rows, 0))
                for i in range(_ROWS):
                    at = (top + rows[i]) * channels + c
                    store(y, at, add(sums[i], load(x, at + context // 2 * channels)))


@kernel
def quantize(
    residual: np.ndarray,
    codes: np.ndarray,
    in_weights: np.ndarray,
    in_bias: np.ndarray,
    directions: np.ndarray,
    outputs: np.ndarray,
    out_weights: np.ndarray,
    out_bias: np.ndarray,
) -> None:
    """One level of residual quantisation: fill ``codes``, and subtract what they stand for from ``residual``.

    :param in_weights: ``(dim, channels)``, the projection into the codebook's space.
    :param directions: ``(dim, codebook size)``, the entries at unit length.
    :param outputs: ``(codebook size, dim)``, the entries as they are.
    :param out_weights: ``(dim, channels)``, the projection back.
    """
    channels, (dim, size) = residual.shape[1], directions.shape
    stride = len(residual) // len(codes)
    products, scores = np.empty(LANES, np.float32), np.empty(size, np.float32)
    for i in range(len(codes)):
        scores[:] = 0
        for d in range(dim):
            total = constant(0)
            for t in range(i * stride, (i + 1) * stride):
                for c in range(0, channels, LANES):
                    weights = load(in_weights, d * channels + c)
                    total = multiply_add(load(residual, t * channels + c), weights, total)
            store(products, 0, total)
            latent = products.sum() / np.float32(stride) + in_bias[d]
            for entry in range(size):
                scores[entry] += latent * directions[d, entry]
        # Between unit vectors the nearest has the largest dot product, whatever the latent's length.
        best = 0
        highest = scores[0]
        for entry in range(size):
            if scores[entry] > highest:
                best, highest = entry, scores[entry]
        codes[i] = best if np.isfinite(highest) else -1
        for c in range(0, channels, LANES):
            total = load(out_bias, c)
            for d in range(dim):
                total = multiply_add(broadcast(outputs, best * dim + d), load(out_weights, d * channels + c), total)
            for t in range(i * stride, (i + 1) * stride):
                at = t * channels + c
                store(residual, at, multiply_add(total, constant(-1), load(residual, at)))
