"""Streaming a clip through all of SNAC's encoder blocks at once, so that activations stay in the cache.

Each block has a small buffer, which the block before it fills. When enough rows have arrived, the block's units
update them in place, each lagging behind the last by the rows that it looks ahead. The strided convolution then
hands them on. Nothing is computed twice, and memory does not grow with the clip.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lhotse_ext.models.cpu.compiling import kernel, part
from lhotse_ext.models.cpu.products import aligned_zeros
from lhotse_ext.models.snac.downsampling import Downsampling, downsample
from lhotse_ext.models.snac.kernels import RING, TAPS, TILE, Convolution, Unit, apply_snake, convolution, residual_unit

_STEP = 2 * TILE  # Rows of output that a block waits for, so that one reading of its weights serves them all.
_KEPT = 64  # Rows kept between steps: the units' lag of 39, and the 24 that a pair of outputs can read.
_PADDING = 32  # Rows of zeros after the clip's end: the furthest that a layer looks ahead is 27.


class Block(NamedTuple):
    """Three residual units, Snake, and a convolution that lowers the rate."""

    units: tuple[Unit, ...]
    snake: np.ndarray
    downsample: Downsampling


class _State(NamedTuple):
    rows: np.ndarray  # _KEPT old rows, then the new ones.
    rings: np.ndarray  # One for each unit.
    hidden: np.ndarray
    factors: np.ndarray


def run_blocks(audio: np.ndarray, y: np.ndarray, first: Convolution, blocks: Sequence[Block]) -> None:
    """Fill ``y`` with the last block's output.

    :param audio: ``(samples, 1)`` with the ``first`` convolution's padding on both sides.
    """
    states, arriving = [], _STEP * blocks[0].downsample.stride
    for block in blocks:
        channels, stride = block.snake.shape[1], block.downsample.stride
        rows = _KEPT + _STEP * stride + arriving + _PADDING
        rings = aligned_zeros(len(block.units), RING, channels)
        arriving = rows // stride
        factors = aligned_zeros(arriving // 2, block.downsample.weights.shape[3])
        states.append(_State(aligned_zeros(rows, channels), rings, aligned_zeros(TILE, channels), factors))
    _run(audio, y, first, tuple(blocks), tuple(states))


@kernel
def _run(audio: np.ndarray, y: np.ndarray, first: Convolution, blocks: tuple[Block], states: tuple[_State]) -> None:
    length, step = len(audio) - 2 * first.padding, _STEP * blocks[0].downsample.stride
    given = np.zeros(len(blocks) + 1, np.int64)  # The rows that each block has been given so far.
    taken = np.zeros(len(blocks) + 1, np.int64)  # Those of them that it has worked on.
    for start in range(0, length, step):
        given[0] = min(start + step, length)
        is_last = given[0] == length
        convolution(audio[start:], states[0].rows[_KEPT : _KEPT + given[0] - start], first)
        for i in range(len(blocks)):
            if given[i] - taken[i] < _STEP * blocks[i].downsample.stride and not is_last:
                break
            target = states[i + 1].rows[_KEPT:] if i + 1 < len(blocks) else y
            room = target[given[i + 1] - taken[i + 1] :]
            given[i + 1] = _advance(blocks[i], states[i], taken[i], given[i], is_last, given[i + 1], room)
            taken[i] = given[i]


@part
def _advance(block: Block, state: _State, old: int, new: int, is_last: bool, done: int, y: np.ndarray) -> int:
    """Take in the rows from time ``old`` to ``new``, and write the output from time ``done`` on to ``y``.

    :return: the time at which the output now ends.
    """
    x, origin, layer = state.rows, old - _KEPT, block.downsample
    channels, values = x.shape[1], x.reshape(-1)
    if is_last:
        values[(new - origin) * channels :] = 0
    first, end = old, new
    for i in range(len(block.units)):
        lag = TAPS // 2 * block.units[i].depthwise.dilation
        first = max(first - lag, 0)
        if not is_last:
            end -= lag
        residual_unit(x, origin, first, end, block.units[i], state.rings[i], state.hidden)
    apply_snake(x[first - origin : end - origin], block.snake)

    padded_end = end + layer.padding * (2 if is_last else 1)
    ready = padded_end // layer.stride - 1
    ready -= ready % 2  # Outputs are computed in pairs. A whole clip has an even number of them.
    downsample(x[done * layer.stride - layer.padding - origin :], y[: ready - done], layer, state.factors)
    kept = values[(new - old) * channels :]
    for i in range(_KEPT * channels):
        values[i] = kept[i]
    return ready
