"""SNAC's encoder in compiled kernels on the CPU, for architectures without attention, such as the 24 kHz model.

A clip streams through all the blocks at once, so that activations stay in the cache. Each block has a small buffer,
which the block before it fills. When enough rows have arrived, the block's units update them in place, each lagging
behind the last by the rows that it looks ahead. The strided convolution then hands them on. Nothing is computed twice,
and memory does not grow with the clip: the buffers take about 4 MB. torch, by contrast, spends most of its time on
Snake, depthwise convolutions and sums, each of which is a pass over fresh memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from snac import SNAC

from lhotse_ext.models.cpu.compiling import deviation, kernel, part, probe_signal, threaded_map
from lhotse_ext.models.cpu.products import aligned, aligned_zeros
from lhotse_ext.models.cpu.vectors import LANES
from lhotse_ext.models.devices import exact_inference
from lhotse_ext.models.snac import kernels
from lhotse_ext.models.snac.downsampling import Downsampling, arrange_weights, downsample
from lhotse_ext.models.snac.kernels import RING, TAPS, TILE, Convolution, Unit, apply_snake, convolution, residual_unit
from lhotse_ext.models.snac.layout import Levels, encode_in_pieces, padded_length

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


_LONGEST_PIECE = 60  # Seconds. Ctrl-C waits for a piece.
_SHORTEST_PIECE = 2  # A shorter one would be mostly context.
_PROBE_SAMPLES = 6144


def supports(model: SNAC) -> bool:
    """Whether :class:`FusedEncoder` can run ``model``."""
    depthwise = model.encoder.block[-1].groups > 1
    strides = all(2 <= stride <= 8 for stride in model.encoder_rates)  # The stream's buffers hold no more.
    in_pairs = model.vq_strides[0] % 2 == 0  # Every block then gives an even number of rows.
    return depthwise and strides and in_pairs and model.attn_window_size is None and model.encoder_dim % LANES == 0


class FusedEncoder:
    """Encodes each clip by itself, on as many threads as torch is set to use."""

    def __init__(self, model: SNAC) -> None:
        first, *blocks, last = model.encoder.block
        self._model = model
        self._first = _convolution(first)
        self._blocks = [_block(*block.block) for block in blocks]
        self._last = _depthwise(last)
        self._levels = [(level.stride, _quantizer(level)) for level in model.quantizer.quantizers]

    def encode(self, clips: Sequence[np.ndarray]) -> list[Levels]:
        """The codes of each float32 mono clip; -1 where the activations overflowed."""
        rate = self._model.sampling_rate
        share = -(-sum(map(len, clips)) // torch.get_num_threads())  # Each thread gets its share even of one clip.
        piece = min(max(share, _SHORTEST_PIECE * rate), _LONGEST_PIECE * rate)
        return encode_in_pieces(self._model, clips, piece, self._encode_in_threads)

    def latents(self, clip: np.ndarray) -> np.ndarray:
        """The encoder's output, ``(time, channels)``."""
        length, padding = padded_length(self._model, len(clip)), self._first.padding
        audio = np.zeros((length + 2 * padding, 1), np.float32)
        audio[padding : padding + len(clip), 0] = clip
        frames, channels, padding = length // int(self._model.hop_length), len(self._last.bias), kernels.TAPS // 2
        x, y = aligned_zeros(frames + 2 * padding, channels), aligned_zeros(frames, channels)
        run_blocks(audio, x[padding:-padding], self._first, self._blocks)
        kernels.depthwise(x, y, self._last)
        return y

    def quantize(self, latents: np.ndarray) -> Levels:
        """The codes of :meth:`latents`, which are overwritten."""
        levels = [np.empty(len(latents) // stride, np.int16) for stride, _ in self._levels]
        for codes, (_, level) in zip(levels, self._levels, strict=True):
            kernels.quantize(latents, codes, level)
        return levels

    def find_fault(self) -> str | None:
        """How the kernels differ from the model's own forward pass on a short signal; None if they do not."""
        clip = probe_signal(padded_length(self._model, _PROBE_SAMPLES))
        with exact_inference(torch.device("cpu")):
            latents = self._model.encoder(torch.from_numpy(clip)[None, None])
            expected = np.concatenate([codes[0] for codes in self._model.quantizer(latents)[1]])
        # From the same latents, only a tie between two entries can change a code, and the finer ones beneath it.
        equal = np.mean(np.concatenate(self.quantize(_array(latents[0].T))) == expected)
        fault = deviation(self.latents(clip), latents[0].T.numpy())
        if fault is None and equal <= 0.8:
            return f"only {equal:.0%} of their codes are torch's on a test signal"
        return fault

    def _encode_in_threads(self, pieces: list[np.ndarray]) -> list[Levels]:
        longest_first = sorted(range(len(pieces)), key=lambda i: -len(pieces[i]))
        with threaded_map() as run:
            results = dict(run(lambda i: (i, self.quantize(self.latents(pieces[i]))), longest_first))
        return [results[i] for i in range(len(pieces))]


def _block(*layers: Any) -> Block:
    *units, snake, downsample = layers
    return Block(tuple(_unit(*unit.block) for unit in units), _snake(snake), _downsampling(downsample))


def _unit(first: Any, depthwise: Any, second: Any, pointwise: Any) -> kernels.Unit:
    return kernels.Unit(_snake(first), _depthwise(depthwise), _snake(second), _convolution(pointwise))


def _convolution(conv: Any) -> kernels.Convolution:
    panels = _array(conv.weight.unflatten(0, (-1, LANES)).permute(0, 3, 2, 1)).reshape(
        conv.out_channels // LANES, -1, LANES
    )
    return kernels.Convolution(panels, _array(conv.bias), conv.padding[0])


def _downsampling(conv: Any) -> Downsampling:
    weights = arrange_weights(conv.weight.detach().numpy())
    return Downsampling(weights, _array(conv.bias), conv.stride[0], conv.padding[0])


def _depthwise(conv: Any) -> kernels.Depthwise:
    return kernels.Depthwise(_array(conv.weight[:, 0].T), _array(conv.bias), conv.dilation[0])


def _snake(activation: Any) -> np.ndarray:
    return aligned(kernels.snake_parameters(_array(activation.alpha.flatten())))


def _quantizer(level: Any) -> kernels.Quantizer:
    return kernels.Quantizer(
        in_weights=_array(level.in_proj.weight[:, :, 0]),
        in_bias=_array(level.in_proj.bias),
        directions=_array(torch.nn.functional.normalize(level.codebook.weight).T),
        entries=_array(level.codebook.weight),
        out_weights=_array(level.out_proj.weight[:, :, 0].T),
        out_bias=_array(level.out_proj.bias),
    )


def _array(weights: torch.Tensor) -> np.ndarray:
    return aligned(weights.detach().numpy())
