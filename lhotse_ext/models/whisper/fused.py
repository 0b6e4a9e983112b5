"""Whisper's encoder in compiled kernels on the CPU. Threads share out the blocks of frames, a layer at a time."""

import threading
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from whisper.model import AudioEncoder

from lhotse_ext.models.cpu.compiling import threaded_map
from lhotse_ext.models.cpu.integers import RUN, Scaled, scale_rows
from lhotse_ext.models.cpu.products import ROWS, aligned, aligned_zeros
from lhotse_ext.models.cpu.vectors import LANES, has_feature
from lhotse_ext.models.devices import exact_inference
from lhotse_ext.models.whisper import int16_kernels, kernels
from lhotse_ext.models.whisper.kernels import BLOCK, TILES, Affine
from lhotse_ext.models.whisper.windows import FULL, Window, log_mel


def supported() -> bool:
    """Whether this is a kind of processor on which the kernels have been measured to beat torch."""
    return has_feature("avx2") and has_feature("fma")


class _Frames:
    """A window on its way through the layers.

    :ivar log_counts: for each frame of ``x``, the binary logarithm of the number of frames that it stands for.
    :ivar key_log_counts: the same for the frames in ``keys`` and ``values``.
    """

    def __init__(self, window: Window, width: int, keys: Any, values: Any) -> None:
        self.window, self.keys, self.values = window, keys, values
        self.x = aligned_zeros(-(-window.frames // LANES), width, LANES)
        self.log_counts = self.key_log_counts = np.zeros(window.frames, np.float32)

    def tiles(self, frames: int) -> np.ndarray:
        """The tiles that hold the first ``frames``."""
        return self.x[: -(-frames // LANES)]

    def thin_out(self) -> None:
        """Keep only the middle frame of each of the window's runs."""
        runs = self.window.runs
        self.x = _to_tiles(_frame(self.x, runs.middles))
        self.log_counts = np.log2(runs.lengths).astype(np.float32)


class FusedEncoder:
    """Gives the output of ``model``'s last block, after ``model.ln_post`` if that is not None."""

    def __init__(self, model: AudioEncoder) -> None:
        self._bins, self._width = model.conv1.in_channels, model.conv1.out_channels
        self._stem = _affine(model.conv1), _affine(model.conv2)
        self._positions = _to_tiles(model.positional_embedding.numpy())
        self._layers = [self._layer(block) for block in model.blocks]
        self._norm = None if model.ln_post is None else _affine(model.ln_post)
        # Eight blocks for each thread, so that none waits long for the others at the end of a layer.
        self.batch_frames = max(8 * FULL, 8 * BLOCK * torch.get_num_threads())

    def frames_of(self, window: Window) -> int:
        """What ``window`` takes up of :attr:`batch_frames`. Its buffers are of full size, also if it is thinned."""
        return window.frames

    def encode(self, windows: Sequence[Window]) -> list[np.ndarray]:
        """Float32 ``(kept, width)`` for each window. No bit depends on the other windows."""
        with exact_inference(torch.device("cpu")):
            mels = [log_mel(torch.from_numpy(each.padded(each.computed)), self._bins).numpy() for each in windows]
        with threaded_map() as run:
            states = list(run(self._embed, windows, mels))
            for layer in self._layers:
                list(run(partial(self._keys_and_values, layer), _key_blocks(states)))
                for state in states:
                    state.key_log_counts = state.log_counts
                    if layer is self._layers[-1]:
                        state.x = state.tiles(state.window.kept)
                    elif layer is self._layers[0] and state.window.spacing > 1:
                        state.thin_out()
                list(run(partial(self._transform, layer), _query_blocks(states)))
            return list(run(self._output, states))

    def _embed(self, window: Window, mel: np.ndarray) -> _Frames:
        state = _Frames(window, self._width, *self._room_for_keys_and_values(-(-window.frames // BLOCK)))
        scratch = [aligned_zeros(TILES, 3 * size, LANES) for size in (self._bins, self._width)]
        kernels.stem(mel, state.tiles(window.computed), *self._stem, *scratch)
        tile, lane = divmod(window.computed - 1, LANES)
        constant, edge = (_frame(state.x, window.computed - back).copy() for back in (2, 1))
        state.x[tile, :, lane:] = state.x[tile + 1 :] = constant[:, None]
        _frame(state.x, window.frames - 1)[:] = edge
        state.x += self._positions[: len(state.x)]
        return state

    def _layer(self, block: Any) -> Any:
        attention, (expand, _, contract) = block.attn, block.mlp
        projections = attention.query, attention.key, attention.value, attention.out
        modules = block.attn_ln, *projections, block.mlp_ln, expand, contract
        return kernels.Layer._make([*map(_affine, modules), attention.n_head])

    def _room_for_keys_and_values(self, blocks: int) -> tuple[Any, ...]:
        return tuple(aligned_zeros(2, blocks, self._width, BLOCK))

    def _keys_and_values(self, layer: Any, block: tuple[_Frames, int, np.ndarray]) -> None:
        state, i, x = block
        scratch = aligned_zeros(1, TILES, self._width, LANES)
        kernels.keys_and_values(x, layer, state.keys[i : i + 1], state.values[i : i + 1], scratch)

    def _transform(self, layer: Any, block: tuple[_Frames, np.ndarray]) -> None:
        state, x = block
        scratch = aligned_zeros(2, TILES, self._width, LANES), aligned_zeros(BLOCK + 2 * TILES, LANES)
        kernels.transform(x, layer, state.keys, state.values, state.key_log_counts, *scratch)

    def _output(self, state: _Frames) -> np.ndarray:
        x = state.tiles(state.window.kept)
        if self._norm is not None:
            kernels.layer_norm(x, x, self._norm)
        return x.transpose(0, 2, 1).reshape(-1, self._width)[: state.window.kept]


class Int16Encoder(FusedEncoder):
    """The same, with the layers' products in 16-bit integers. It keeps nothing of ``model``'s memory alive.

    The weights of the layers' matrices may have any floating-point type.
    """

    def __init__(self, model: AudioEncoder) -> None:
        super().__init__(model)
        self._stem, self._norm = deepcopy((self._stem, self._norm))
        self._heads = model.blocks[0].attn.n_head if model.blocks else 1
        self._threads = threading.local()

    def _layer(self, block: Any) -> int16_kernels.Layer:
        attention, (expand, _, contract), width = block.attn, block.mlp, self._width
        projections = attention.query, attention.key, attention.value, attention.out
        matrices = [
            *(each.weight for each in projections),
            *expand.weight.split(width),
            *contract.weight.split(width, 1),
        ]
        groups, pairs, runs = -(-width // ROWS), width // 2, -(-width // RUN)
        weights = _scaled((12, groups, pairs, ROWS), (12, groups * ROWS, runs))
        rows = aligned_zeros(groups * ROWS, pairs, dtype=np.int32)
        for matrix, grouped, steps in zip(matrices, *weights, strict=True):
            scale_rows(matrix.float().contiguous().numpy(), width, Scaled(rows, steps))
            grouped[:] = rows.reshape(groups, ROWS, pairs).transpose(0, 2, 1)
        biases = np.concatenate([*map(_bias, (*projections, expand, contract)), np.zeros(3 * width, np.float32)])
        norms = deepcopy((_affine(block.attn_ln), _affine(block.mlp_ln)))
        return int16_kernels.Layer(*norms, weights, biases.reshape(12, width), attention.n_head)

    def _room_for_keys_and_values(self, blocks: int) -> tuple[Scaled, Scaled]:
        width, heads = self._width, self._heads
        keys = _scaled((blocks, heads, -(-width // heads // 2), BLOCK), (blocks, heads, BLOCK))
        return keys, _scaled((blocks, width, BLOCK // 2), (blocks, width, 1))

    def _keys_and_values(self, layer: int16_kernels.Layer, block: tuple[_Frames, int, np.ndarray]) -> None:
        state, i, x = block
        keys, values = (Scaled(pairs[i], steps[i]) for pairs, steps in (state.keys, state.values))
        frames = min(BLOCK, len(state.log_counts) - i * BLOCK)
        int16_kernels.keys_and_values(x, frames, layer, keys, values, self._scratch())

    def _transform(self, layer: int16_kernels.Layer, block: tuple[_Frames, np.ndarray]) -> None:
        state, x = block
        int16_kernels.transform(x, layer, state.keys, state.values, state.key_log_counts, self._scratch())

    def _scratch(self) -> int16_kernels.Scratch:
        """This thread's own, which it keeps from block to block."""
        if not hasattr(self._threads, "scratch"):
            scaled = (TILES, self._width // 2, LANES), (TILES, -(-self._width // RUN), LANES)
            self._threads.scratch = int16_kernels.Scratch(
                frames=aligned_zeros(TILES, self._width, LANES),
                inputs=_scaled(*scaled),
                hidden=_scaled(*scaled),
                scores=aligned_zeros(BLOCK + 2 * TILES, LANES),
                weights=aligned_zeros(BLOCK // 2, LANES, dtype=np.int32),
            )
        return self._threads.scratch


def _scaled(pairs: tuple[int, ...], steps: tuple[int, ...]) -> Scaled:
    return Scaled(aligned_zeros(*pairs, dtype=np.int32), aligned_zeros(*steps))


def _key_blocks(states: list[_Frames]) -> Iterator[tuple[_Frames, int, np.ndarray]]:
    """Each block's window, number and tiles. Only a window's last block can be short."""
    for state in states:
        for first in range(0, len(state.x), TILES):
            yield state, first // TILES, state.x[first : first + TILES]


def _query_blocks(states: list[_Frames]) -> Iterator[tuple[_Frames, np.ndarray]]:
    """Each block's window and tiles. The blocks are of even size, because a very short one waits for its weights."""
    for state in states:
        for tiles in np.array_split(state.x, -(-len(state.x) // TILES)):
            yield state, tiles


def _frame(x: np.ndarray, time: int | np.ndarray) -> np.ndarray:
    """A view of one frame's channels or, for an array of times, a copy of ``(times, channels)``."""
    return x[time // LANES, :, time % LANES]


def _to_tiles(frames: np.ndarray) -> np.ndarray:
    padded = np.pad(frames, ((0, -len(frames) % LANES), (0, 0)))
    return aligned(padded.reshape(-1, LANES, frames.shape[1]).transpose(0, 2, 1))


def _affine(module: Any) -> Affine:
    """The module's weights and bias, as views of torch's own memory."""
    weights = module.weight.contiguous().numpy()
    return Affine(weights.reshape(len(weights), -1), _bias(module))


def _bias(module: Any) -> np.ndarray:
    return np.zeros(len(module.weight), np.float32) if module.bias is None else module.bias.numpy()
