"""SNAC's layers as compiled loops.

Activations are float32 ``(time, channels)``, C-contiguous, with a multiple of ``LANES`` channels. Convolutions
are "valid": the caller supplies the padding rows.
"""

from typing import Any, NamedTuple

import numpy as np

from lhotse_ext.models.cpu.compiling import inline, kernel, part
from lhotse_ext.models.cpu.functions import snake
from lhotse_ext.models.cpu.products import ROWS, product
from lhotse_ext.models.cpu.vectors import LANES, constant, element, load, multiply_add, store

TAPS = 7
#: Rows that pass through a layer together.
TILE = 48
#: Rows of a unit's memory: a power of two that holds a tile and the context of SNAC's widest dilation, 9.
RING = 128


class Convolution(NamedTuple):
    """A dense convolution of stride 1. ``weights`` are ``(outputs / LANES, taps * inputs, LANES)``."""

    weights: np.ndarray
    bias: np.ndarray
    padding: int


class Depthwise(NamedTuple):
    """A convolution of each channel by itself, with ``(TAPS, channels)`` weights."""

    weights: np.ndarray
    bias: np.ndarray
    dilation: int


class Unit(NamedTuple):
    """Computes ``x + pointwise(Snake(depthwise(Snake(x))))``. The Snakes are :func:`snake_parameters`."""

    first_snake: np.ndarray
    depthwise: Depthwise
    second_snake: np.ndarray
    pointwise: Convolution


class Quantizer(NamedTuple):
    """One level of residual quantisation."""

    in_weights: np.ndarray  # (dim, channels), the projection into the codebook's space.
    in_bias: np.ndarray
    directions: np.ndarray  # (dim, codebook size), the entries at unit length.
    entries: np.ndarray  # (codebook size, dim)
    out_weights: np.ndarray  # (dim, channels), the projection back.
    out_bias: np.ndarray


def snake_parameters(alpha: np.ndarray) -> np.ndarray:
    """``(2, channels)``: Snake's frequency in half turns, and its gain."""
    return np.stack([alpha.astype(np.float64) / np.pi, 1 / (alpha + np.float32(1e-9))])


@kernel
def apply_snake(x: np.ndarray, parameters: np.ndarray) -> None:
    """Apply Snake in place."""
    count, channels = x.shape
    for c in range(0, channels, LANES):
        frequency, gain = load(parameters, c), load(parameters, channels + c)
        for at in range(c, count * channels, channels):
            store(x, at, snake(load(x, at), frequency, gain))


@part
def convolution(x: np.ndarray, y: np.ndarray, layer: Convolution) -> None:
    """Fill ``y`` by one matrix product. With the channels last, each output's window is a stretch of ``x``."""
    (count, channels), step, depth = y.shape, x.shape[1], layer.weights.shape[1]
    for c in range(0, channels, LANES):
        for t in range(0, count, ROWS):
            rows = min(ROWS, count - t)
            sums = product((x, t * step, step, 1), rows, (layer.weights, c * depth), depth)
            for i in range(rows):
                store(y, (t + i) * channels + c, sums[i] + load(layer.bias, c))


@kernel
def depthwise(x: np.ndarray, y: np.ndarray, layer: Depthwise) -> None:
    count, channels = y.shape
    for t in range(count):
        for c in range(0, channels, LANES):
            total = load(layer.bias, c)
            for k in range(TAPS):
                row = t + k * layer.dilation
                total = multiply_add(load(x, row * channels + c), load(layer.weights, k * channels + c), total)
            store(y, t * channels + c, total)


@inline
def _load_taps(weights: np.ndarray, c: int) -> Any:
    """The seven taps of the channels from ``c``, which then stay in registers for a whole tile."""
    step = weights.shape[1]
    first = load(weights, c), load(weights, c + step), load(weights, c + 2 * step), load(weights, c + 3 * step)
    return (*first, load(weights, c + 4 * step), load(weights, c + 5 * step), load(weights, c + 6 * step))


@part
def residual_unit(
    x: np.ndarray, origin: int, first: int, end: int, unit: Unit, ring: np.ndarray, hidden: np.ndarray
) -> None:
    """Advance a stream through ``unit`` in place, from the time ``first``, where the last call stopped, to ``end``.

    :param origin: the time of ``x``'s first row.
    :param ring: ``(RING, channels)``, zeros at first. It keeps the first Snake of time ``t`` at ``t % RING``.
    :param hidden: room for a tile.
    """
    channels, dilation = x.shape[1], unit.depthwise.dilation
    weights, reach = unit.pointwise.weights, TAPS // 2 * dilation
    for top in range(first, end, TILE):
        size = min(TILE, end - top)
        for c in range(0, channels, LANES):
            frequency, gain = load(unit.first_snake, c), load(unit.first_snake, channels + c)
            for t in range(top + reach if top else 0, top + size + reach):
                value = snake(load(x, (t - origin) * channels + c), frequency, gain)
                store(ring, c * RING + (t & (RING - 1)) * LANES, value)
            bias, taps = load(unit.depthwise.bias, c), _load_taps(unit.depthwise.weights, c)
            for t in range(size):
                total = bias
                for k in range(TAPS):
                    row = (top + t - reach + k * dilation) & (RING - 1)
                    total = multiply_add(load(ring, c * RING + row * LANES), taps[k], total)
                store(hidden, t * channels + c, total)
            frequency, gain = load(unit.second_snake, c), load(unit.second_snake, channels + c)
            for at in range(c, size * channels, channels):
                store(hidden, at, snake(load(hidden, at), frequency, gain))

        for c in range(0, channels, LANES):
            for t in range(0, size, ROWS):
                rows = min(ROWS, size - t)
                sums = product((hidden, t * channels, channels, 1), rows, (weights, c * channels), channels)
                for i in range(rows):
                    at = (top + t + i - origin) * channels + c
                    store(x, at, sums[i] + load(unit.pointwise.bias, c) + load(x, at))


@kernel
def quantize(residual: np.ndarray, codes: np.ndarray, level: Quantizer) -> None:
    """Fill ``codes``, and subtract what they stand for from ``residual``. A code is -1 if its input is not finite."""
    channels, (dim, size) = residual.shape[1], level.directions.shape
    stride, directions = len(residual) // len(codes), level.directions
    products, scores = np.empty(LANES, np.float32), np.empty(size, np.float32)
    for i in range(len(codes)):
        for entry in range(size):
            scores[entry] = 0
        for d in range(dim):
            total = constant(0.0)
            for t in range(i * stride, (i + 1) * stride):
                for c in range(0, channels, LANES):
                    weights = load(level.in_weights, d * channels + c)
                    total = multiply_add(load(residual, t * channels + c), weights, total)
            store(products, 0, total)
            latent = products.sum() / np.float32(stride) + level.in_bias[d]
            for entry in range(size):
                scores[entry] += latent * directions[d, entry]
        # Between unit vectors the nearest has the largest dot product, whatever the latent's length.
        best, highest = 0, scores[0]
        for entry in range(size):
            if scores[entry] > highest:
                best, highest = entry, scores[entry]
        codes[i] = best if np.isfinite(highest) else -1
        for c in range(0, channels, LANES):
            total = load(level.out_bias, c)
            for d in range(dim):
                weights = load(level.out_weights, d * channels + c)
                total = multiply_add(element(level.entries, best * dim + d), weights, total)
            for at in range(i * stride * channels + c, (i + 1) * stride * channels, channels):
                store(residual, at, load(residual, at) - total)
