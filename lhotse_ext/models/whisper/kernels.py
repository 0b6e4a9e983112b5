"""Whisper's encoder layers as compiled loops over blocks of ``BLOCK`` frames.

Activations are float32 ``(tiles, channels, LANES)``: each lane is a frame. Layer norm and softmax then work lane by
lane, and torch's weights are read where they lie. The last tile's spare lanes hold finite values that no frame reads.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from lhotse_ext.models.cpu.compiling import inline, kernel, part
from lhotse_ext.models.cpu.functions import gelu, power_of_two
from lhotse_ext.models.cpu.products import ROWS, product
from lhotse_ext.models.cpu.vectors import LANES, at_least, constant, element, load, multiply_add, square_root, store

#: Frames that share one reading of the weights, and keys that share one step of the softmax.
BLOCK = 96
TILES = BLOCK // LANES
_RUN = 128  # Terms that are added up in one go. Longer sums round more than torch's.
_EPSILON = 1e-5
PACE = ROWS // TILES  # Values that a product fetches ahead for each term, so that a block's tiles fetch ROWS rows.


class Affine(NamedTuple):
    """The parameters of a layer norm, or of a linear layer as ``(outputs, inputs)``."""

    weights: np.ndarray
    bias: np.ndarray


class Layer(NamedTuple):
    attention_norm: Affine
    query: Affine
    key: Affine
    value: Affine
    out: Affine
    mlp_norm: Affine
    expand: Affine
    contract: Affine
    heads: int


@inline
def _sum(x: np.ndarray, first: int, count: int, centre: Any = None) -> Any:
    """The sum of ``count`` vectors or, given a ``centre``, of their squared distances from it.

    It adds them sixteen at a time, which rounds less than one long sum.
    """
    total = constant(0.0)
    for run in range(0, count, 16):
        subtotal = constant(0.0)
        for i in range(run, min(run + 16, count)):
            value = load(x, first + i * LANES)
            subtotal = subtotal + value if centre is None else multiply_add(value - centre, value - centre, subtotal)
        total = total + subtotal
    return total


@kernel
def layer_norm(x: np.ndarray, y: np.ndarray, norm: Affine) -> None:
    tiles, width, _ = x.shape
    for first in range(0, tiles * width * LANES, width * LANES):
        mean = _sum(x, first, width) / float(width)
        spread = square_root(_sum(x, first, width, mean) / float(width) + _EPSILON)
        scale = 1.0 / spread + 0.0 * spread  # If the variance overflows, the result must be NaN and not the bias.
        for c in range(width):
            normed = (load(x, first + c * LANES) - mean) * scale
            store(y, first + c * LANES, multiply_add(normed, element(norm.weights, c), element(norm.bias, c)))


@part
def _linear(x: np.ndarray, layer: Affine, corner: tuple[int, int], outputs: int, y: tuple, adds: bool) -> None:
    """Multiply by the part of the weights that starts at ``corner``. The bias goes with their first column.

    :param y: an array, a flat index, the step between tiles and the step between channels.
    :param adds: add to ``y`` instead of replacing it.
    """
    (tiles, depth, _), (top, left), (target, start, tile_step, channel_step) = x.shape, corner, y
    weights, step = layer.weights, layer.weights.shape[1]
    for row in range(0, outputs, ROWS):
        rows, at = min(ROWS, outputs - row), (top + row) * step + left
        for tile in range(tiles):
            for k in range(0, depth, _RUN):
                next_row, column = divmod((tile * depth + k) * PACE, depth)
                ahead = (weights, at + (ROWS + next_row) * step + column, PACE)
                sums = product(
                    (weights, at + k, step, 1), rows, (x, (tile * depth + k) * LANES), min(_RUN, depth - k), ahead
                )
                for i in range(rows):
                    place = start + tile * tile_step + (row + i) * channel_step
                    total = sums[i]
                    if left + k == 0:
                        total = total + element(layer.bias, top + row + i)
                    if adds or k > 0:
                        total = total + load(target, place)
                    store(target, place, total)


@part
def apply_gelu(x: np.ndarray) -> None:
    for at in range(0, x.size, LANES):
        store(x, at, gelu(load(x, at)))


@kernel
def stem(
    mel: np.ndarray, y: np.ndarray, first: Affine, second: Affine, patches: np.ndarray, hidden: np.ndarray
) -> None:
    """Both convolutions, each followed by GELU, as products with the patches of ``(bins, 2 * frames)``.

    The first runs once for each of the second's three taps, so that its output is already the second's patches.
    """
    bins, length = mel.shape
    width = y.shape[1]
    for block in range(0, len(y), TILES):
        tiles = min(TILES, len(y) - block)
        for tap in range(3):
            for tile in range(tiles):
                for row in range(3 * bins):
                    for lane in range(LANES):
                        time = 2 * ((block + tile) * LANES + lane) + tap + row % 3 - 2
                        patches[tile, row, lane] = mel[row // 3, time] if 0 <= time < length else 0
            _linear(patches[:tiles], first, (0, 0), width, (hidden, tap * LANES, 3 * width * LANES, 3 * LANES), False)
        apply_gelu(hidden[:tiles])
        if block == 0:
            for c in range(width):
                hidden[0, 3 * c, 0] = 0  # The second convolution's padding.
        _linear(hidden[:tiles], second, (0, 0), width, (y, block * width * LANES, width * LANES, LANES), False)
    apply_gelu(y)


@kernel
def keys_and_values(x: np.ndarray, layer: Layer, keys: np.ndarray, values: np.ndarray, scratch: np.ndarray) -> None:
    """Fill a block's ``keys`` and ``values``, each ``(1, width, BLOCK)``."""
    normed, width = scratch[0, : len(x)], x.shape[1]
    layer_norm(x, normed, layer.attention_norm)
    _linear(normed, layer.key, (0, 0), width, (keys, 0, LANES, BLOCK), False)
    _linear(normed, layer.value, (0, 0), width, (values, 0, LANES, BLOCK), False)


@kernel
def transform(
    x: np.ndarray,
    layer: Layer,
    keys: np.ndarray,
    values: np.ndarray,
    log_counts: np.ndarray,
    scratch: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Take a block through the layer in place. It attends to all the blocks' keys.

    :param log_counts: for each key, the binary logarithm of the number of frames that it stands for.
    :param scratch: ``(2, TILES, width, LANES)``.
    :param scores: ``(BLOCK + 2 * TILES, LANES)``.
    """
    a, b, width = scratch[0, : len(x)], scratch[1, : len(x)], x.shape[1]
    layer_norm(x, a, layer.attention_norm)
    _linear(a, layer.query, (0, 0), width, (b, 0, width * LANES, LANES), False)
    for head in range(layer.heads):
        _attend(b, a, keys, values, log_counts, head * (width // layer.heads), width // layer.heads, scores)
    _linear(a, layer.out, (0, 0), width, (x, 0, width * LANES, LANES), True)

    layer_norm(x, a, layer.mlp_norm)
    for first in range(0, len(layer.expand.bias), width):  # A quarter at a time, which stays in the cache.
        _linear(a, layer.expand, (first, 0), width, (b, 0, width * LANES, LANES), False)
        apply_gelu(b)
        _linear(b, layer.contract, (0, first), width, (x, 0, width * LANES, LANES), True)


@part
def _attend(
    queries: np.ndarray,
    y: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    log_counts: np.ndarray,
    first: int,
    size: int,
    scores: np.ndarray,
) -> None:
    """Compute the head whose ``size`` channels start at ``first``, a block of keys at a time.

    The sums stay scaled to the highest score so far. Each tile's highest score and sum of weights are kept in
    ``scores``, after the block's own.
    """
    (tiles, width, _), frames = queries.shape, len(log_counts)
    scale = constant(math.log2(math.e) / math.sqrt(size))
    for start in range(0, frames, BLOCK):
        count, at = min(BLOCK, frames - start), start * width + first * BLOCK
        following = at + BLOCK * width if start + BLOCK < frames else (first + size) * BLOCK  # Or the next head's.
        for tile in range(tiles):
            own, running = (tile * width + first) * LANES, (BLOCK + 2 * tile) * LANES
            highest = before = load(scores, running) if start else constant(-np.inf)
            for key in range(0, count, ROWS):
                rows = min(ROWS, count - key)
                ahead = (keys, following + (tile * BLOCK + key) * size // TILES, PACE)
                sums = product((keys, at + key, 1, BLOCK), rows, (queries, own), size, ahead)
                for i in range(rows):
                    store(scores, (key + i) * LANES, sums[i])
                    highest = at_least(sums[i], highest)

            shrink = weigh_scores(scores, running, log_counts, start, count, before, highest, scale)
            for c in range(0, size, ROWS):
                rows = min(ROWS, size - c)
                ahead = (values, following + (tile * size + c) * BLOCK // TILES, PACE)
                sums = product((values, at + c * BLOCK, BLOCK, 1), rows, (scores, 0), count, ahead)
                for i in range(rows):
                    place = own + (c + i) * LANES
                    store(y, place, multiply_add(load(y, place), shrink, sums[i]) if start else sums[i])
    divide_by_weights(y, scores, first, size)


@inline
def weigh_scores(
    scores: np.ndarray,
    running: int,
    log_counts: np.ndarray,
    start: int,
    count: int,
    before: Any,
    highest: Any,
    scale: Any,
) -> Any:
    """Turn the scores of ``count`` keys from ``start`` into weights, and return the factor for the earlier weights.

    :param running: where ``scores`` keeps the tile's highest score, which was ``before``, and then its sum of weights.
    """
    total = constant(0.0)
    for key in range(count):
        below = load(scores, key * LANES) - highest
        weight = power_of_two(multiply_add(below, scale, element(log_counts, start + key)))
        store(scores, key * LANES, weight)
        total = total + weight
    shrink = power_of_two((before - highest) * scale)
    store(scores, running, highest)
    store(scores, running + LANES, multiply_add(load(scores, running + LANES), shrink, total) if start else total)
    return shrink


@inline
def divide_by_weights(y: np.ndarray, scores: np.ndarray, first: int, size: int) -> None:
    """Finish the head whose ``size`` channels start at ``first``."""
    tiles, width, _ = y.shape
    for tile in range(tiles):
        inverse = 1.0 / load(scores, (BLOCK + 2 * tile + 1) * LANES)
        for place in range((tile * width + first) * LANES, (tile * width + first + size) * LANES, LANES):
            store(y, place, load(y, place) * inverse)
