"""The layers of :mod:`lhotse_ext.models.whisper.kernels`, with every product in scaled 16-bit integers.

Norms, softmax, GELU and the sums from layer to layer stay in float32. A step belongs to one frame, or to the values
of a block that is counted from the window's start, so no result depends on how the work is divided.
"""

import math
from typing import NamedTuple

import numpy as np

from lhotse_ext.models.cpu.compiling import kernel, part
from lhotse_ext.models.cpu.integers import RUN, Scaled, scale_lanes, scale_rows
from lhotse_ext.models.cpu.products import ROWS, product
from lhotse_ext.models.cpu.vectors import LANES, at_least, constant, element, from_int32, load, multiply_add, store
from lhotse_ext.models.whisper.kernels import (
    BLOCK,
    PACE,
    TILES,
    Affine,
    apply_gelu,
    divide_by_weights,
    layer_norm,
    weigh_scores,
)

# The places of a layer's matrices. The MLP's are in four square parts each.
_QUERY, _KEY, _VALUE, _OUT, _EXPAND, _CONTRACT = 0, 1, 2, 3, 4, 8


class Layer(NamedTuple):
    """Twelve square matrices and two norms.

    :ivar weights: pairs ``(12, groups, pairs, ROWS)``, in the order in which they are read, and steps
        ``(12, groups * ROWS, runs)``.
    :ivar biases: ``(12, width)``.
    """

    attention_norm: Affine
    mlp_norm: Affine
    weights: Scaled
    biases: np.ndarray
    heads: int


class Scratch(NamedTuple):
    """Room for the work on one block.

    :ivar frames: ``(TILES, width, LANES)``.
    :ivar inputs: a product's input, as pairs ``(TILES, width // 2, LANES)`` and steps ``(TILES, runs, LANES)``.
    :ivar hidden: the same, for the second product of the MLP.
    :ivar scores: ``(BLOCK + 2 * TILES, LANES)``.
    :ivar weights: the pairs of the attention's weights, ``(BLOCK // 2, LANES)``.
    """

    frames: np.ndarray
    inputs: Scaled
    hidden: Scaled
    scores: np.ndarray
    weights: np.ndarray


@part
def _scale(x: np.ndarray, y: Scaled) -> None:
    (tiles, width, _), pairs, runs = x.shape, y.pairs.shape[1], y.steps.shape[1]
    for tile in range(tiles):
        for run in range(runs):
            target = (y.pairs, (tile * pairs + run * RUN // 2) * LANES, LANES)
            step = scale_lanes(x, (tile * width + run * RUN) * LANES, min(RUN, width - run * RUN), target)
            store(y.steps, (tile * runs + run) * LANES, step)


@part
def _linear(x: Scaled, tiles: int, layer: Layer, matrix: int, y: tuple, adds: bool) -> None:
    """Multiply by one of the layer's matrices, and add its bias.

    :param y: an array, a flat index, the distance between tiles and the distance between channels.
    :param adds: add to ``y`` instead of replacing it.
    """
    (weights, steps), biases, (target, start, tile_distance, channel_distance) = layer.weights, layer.biases, y
    (_, groups, pairs, _), runs, width = weights.shape, steps.shape[2], biases.shape[1]
    for group in range(groups):
        at, row = (matrix * groups + group) * pairs * ROWS, group * ROWS
        for tile in range(tiles):
            for run in range(runs):
                k = run * RUN // 2
                ahead = (weights, at + pairs * ROWS + (tile * pairs + k) * PACE, PACE)
                panel = (x.pairs, (tile * pairs + k) * LANES)
                sums = product((weights, at + k * ROWS, 1, ROWS), ROWS, panel, min(RUN // 2, pairs - k), ahead)
                step = load(x.steps, (tile * runs + run) * LANES)
                for i in range(ROWS):  # A fixed count is unrolled, so that the sums need no jump table.
                    if row + i == width:
                        break
                    place = start + tile * tile_distance + (row + i) * channel_distance
                    total = load(target, place) if adds or run > 0 else constant(0.0)
                    if run == 0:
                        total = total + element(biases, matrix * width + row + i)
                    own_step = element(steps, (matrix * groups * ROWS + row + i) * runs + run)
                    store(target, place, multiply_add(from_int32(sums[i]) * own_step, step, total))


@kernel
def keys_and_values(x: np.ndarray, frames: int, layer: Layer, keys: Scaled, values: Scaled, scratch: Scratch) -> None:
    """Fill the ``keys`` and ``values`` of a block that holds so many ``frames``.

    :param keys: pairs ``(heads, pairs, BLOCK)`` and steps ``(heads, BLOCK)``.
    :param values: pairs ``(width, BLOCK // 2)`` and steps ``(width, 1)``.
    """
    (tiles, width, _), (heads, pairs, _) = x.shape, keys.pairs.shape
    a, inputs, size = scratch.frames[:tiles], scratch.inputs, width // heads
    layer_norm(x, a, layer.attention_norm)
    _scale(a, inputs)
    _linear(inputs, tiles, layer, _KEY, (a, 0, width * LANES, LANES), False)
    for tile in range(tiles):
        for head in range(heads):
            target = (keys.pairs, head * pairs * BLOCK + tile * LANES, BLOCK)
            step = scale_lanes(a, (tile * width + head * size) * LANES, size, target)
            store(keys.steps, head * BLOCK + tile * LANES, step)
    _linear(inputs, tiles, layer, _VALUE, (scratch.frames, 0, LANES, BLOCK), False)
    scale_rows(scratch.frames.reshape(width, BLOCK), frames, values)


@kernel
def transform(
    x: np.ndarray, layer: Layer, keys: Scaled, values: Scaled, log_counts: np.ndarray, scratch: Scratch
) -> None:
    """Take a block through the layer in place. It attends to all the blocks' keys."""
    tiles, width, _ = x.shape
    a, inputs, hidden = scratch.frames[:tiles], scratch.inputs, scratch.hidden
    into_a, into_x = (a, 0, width * LANES, LANES), (x, 0, width * LANES, LANES)
    layer_norm(x, a, layer.attention_norm)
    _scale(a, inputs)
    _linear(inputs, tiles, layer, _QUERY, into_a, False)
    for head in range(layer.heads):
        _attend(a, keys, values, log_counts, head, scratch)
    _scale(a, inputs)
    _linear(inputs, tiles, layer, _OUT, into_x, True)

    layer_norm(x, a, layer.mlp_norm)
    _scale(a, inputs)
    for quarter in range(4):
        _linear(inputs, tiles, layer, _EXPAND + quarter, into_a, False)
        apply_gelu(a)
        _scale(a, hidden)
        _linear(hidden, tiles, layer, _CONTRACT + quarter, into_x, True)


@part
def _attend(y: np.ndarray, keys: Scaled, values: Scaled, log_counts: np.ndarray, head: int, scratch: Scratch) -> None:
    """Replace a head's queries in ``y`` with its result, a block of keys at a time."""
    (tiles, width, _), (_, heads, pairs, _), frames = y.shape, keys.pairs.shape, len(log_counts)
    size, queries, scores, weights = width // heads, scratch.inputs, scratch.scores, scratch.weights
    for tile in range(tiles):
        step = scale_lanes(y, (tile * width + head * size) * LANES, size, (queries.pairs, tile * pairs * LANES, LANES))
        store(queries.steps, tile * LANES, step * (math.log2(math.e) / math.sqrt(size)))

    for start in range(0, frames, BLOCK):
        count, own = min(BLOCK, frames - start), start // BLOCK * heads + head
        following = own + heads if start + BLOCK < frames else head + 1  # The next block's, or the next head's.
        for tile in range(tiles):
            running = (BLOCK + 2 * tile) * LANES
            highest = before = load(scores, running) if start else constant(-np.inf)
            for key in range(0, count, ROWS):
                ahead = (keys.pairs, (following * BLOCK + (tile * BLOCK + key) // TILES) * pairs, PACE)
                matrix = (keys.pairs, own * pairs * BLOCK + key, 1, BLOCK)
                sums = product(matrix, ROWS, (queries.pairs, tile * pairs * LANES), pairs, ahead)
                for i in range(ROWS):
                    if key + i == count:
                        break
                    score = from_int32(sums[i]) * element(keys.steps, own * BLOCK + key + i)
                    store(scores, (key + i) * LANES, score)
                    highest = at_least(score, highest)

            scale = load(queries.steps, tile * LANES)
            shrink = weigh_scores(scores, running, log_counts, start, count, before, highest, scale)
            step = scale_lanes(scores, 0, count, (weights, 0, LANES))
            for c in range(0, size, ROWS):
                rows = min(ROWS, size - c)
                ahead = (values.pairs, (following * size + (tile * size + c) // TILES) * BLOCK // 2, PACE)
                matrix = (values.pairs, (own * size + c) * BLOCK // 2, BLOCK // 2, 1)
                sums = product(matrix, rows, (weights, 0), (count + 1) // 2, ahead)
                for i in range(ROWS):
                    if i == rows:
                        break
                    place = (tile * width + head * size + c + i) * LANES
                    total = from_int32(sums[i]) * element(values.steps, own * size + c + i) * step
                    store(y, place, multiply_add(load(y, place), shrink, total) if start else total)
    divide_by_weights(y, scores, head * size, size)
