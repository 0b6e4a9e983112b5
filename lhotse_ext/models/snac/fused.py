"""SNAC's encoder on the CPU, for architectures without attention, such as the 24 kHz model.

A clip streams through all the layers a chunk at a time, between two small buffers that stay in the cache. Each
layer remembers the few input rows that its next output needs, so nothing is computed twice, memory does not grow
with the clip, and the codes do not depend on the size of the chunks.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from snac import SNAC

from lhotse_ext.models.snac import kernels
from lhotse_ext.models.snac.layout import padded_length
from lhotse_ext.models.snac.pieces import Levels, encode_in_pieces
from lhotse_ext.models.snac.simd import LANES

_CHUNK = 32768  # Samples. The last convolution's 19 MB of weights are read once a chunk.
_MARGIN = 128  # Spare rows around a chunk, for remembered rows in front and padding behind.


@dataclass(frozen=True)
class _Layer:
    """A kernel, its weights, and the shape of the window that gives one output row."""

    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    channels: int
    span: int = 1
    stride: int = 1
    padding: int = 0


def supports(model: SNAC) -> bool:
    """Whether :class:`FusedEncoder` can run ``model``."""
    depthwise = model.encoder.block[-1].groups > 1
    return depthwise and model.attn_window_size is None and model.encoder_dim % LANES == 0


class FusedEncoder:
    """Encodes each clip by itself, on as many threads as torch is set to use."""

    def __init__(self, model: SNAC) -> None:
        self._model = model
        self._layers = list(_layers(model))
        self._levels = [(level.stride, _quantizer(level)) for level in model.quantizer.quantizers]
        self._per_thread = threading.local()

    def encode(self, clips: Sequence[np.ndarray]) -> list[Levels]:
        """The codes of each float32 mono clip; -1 where the activations overflowed."""
        if torch.get_num_threads() == 1:
            return [self._encode(clip) for clip in clips]
        # Each thread gets its share even of one long clip. Pieces under 2 s would be mostly context.
        rate = self._model.sampling_rate
        share = -(-sum(map(len, clips)) // torch.get_num_threads())
        return encode_in_pieces(self._model, clips, min(max(share, 2 * rate), 30 * rate), self._encode_in_threads)

    def _encode_in_threads(self, pieces: list[np.ndarray]) -> list[Levels]:
        pool = ThreadPoolExecutor(torch.get_num_threads())
        try:
            longest_first = sorted(range(len(pieces)), key=lambda i: -len(pieces[i]))
            results = {i: pool.submit(self._encode, pieces[i]) for i in longest_first}
            return [results[i].result() for i in range(len(pieces))]
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the rest.

    def _encode(self, clip: np.ndarray) -> Levels:
        frame = self._levels[0][0]
        levels: list[list[np.ndarray]] = [[] for _ in self._levels]
        waiting = np.empty((0, self._layers[-1].channels), np.float32)
        for latents in self.latents(clip):
            waiting = np.concatenate([waiting, latents])
            residual, waiting = np.split(waiting, [len(waiting) // frame * frame])
            for codes, (stride, weights) in zip(levels, self._levels, strict=True):
                codes.append(np.empty(len(residual) // stride, np.int16))
                if len(residual):
                    kernels.quantize(residual, codes[-1], *weights)
        return [np.concatenate(codes) for codes in levels]

    def latents(self, clip: np.ndarray, chunk: int = _CHUNK) -> Iterator[np.ndarray]:
        """The encoder's output in ``(time, channels)`` chunks, each valid until the next is asked for."""
        source, target = self._buffers(chunk)
        front = _MARGIN * self._layers[-1].channels  # Where a chunk starts in either buffer.
        inputs = [1] + [layer.channels for layer in self._layers[:-1]]
        remembered = [
            np.zeros((layer.padding, channels), np.float32)
            for layer, channels in zip(self._layers, inputs, strict=True)
        ]
        length = padded_length(self._model, len(clip))
        for start in range(0, length, chunk):
            rows = min(chunk, length - start)
            samples = clip[start : start + rows]
            source[front : front + len(samples)] = samples
            source[front + len(samples) : front + rows] = 0
            for i, (layer, channels) in enumerate(zip(self._layers, inputs, strict=True)):
                end = front + rows * channels
                after = layer.padding * channels if start + chunk >= length else 0
                source[end : end + after] = 0
                x = source[front - remembered[i].size : end + after].reshape(-1, channels)
                x[: len(remembered[i])] = remembered[i]
                rows = max(0, (len(x) - layer.span) // layer.stride + 1)
                y = target[front : front + rows * layer.channels].reshape(rows, layer.channels)
                layer.kernel(x, y, *layer.arguments)
                remembered[i] = x[rows * layer.stride :].copy()
                source, target = target, source
            yield y

    def _buffers(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """This thread's two buffers. Fresh memory would cost a page fault every 4 kB."""
        largest, rows = 0, chunk
        for layer in self._layers:
            rows = -(-rows // layer.stride)
            largest = max(largest, (rows + _MARGIN) * layer.channels)
        size = largest + 2 * _MARGIN * self._layers[-1].channels
        if getattr(self._per_thread, "size", 0) < size:
            self._per_thread.size = size
            self._per_thread.buffers = kernels.aligned_empty(size), kernels.aligned_empty(size)
        return self._per_thread.buffers


def _layers(model: SNAC) -> Iterator[_Layer]:
    first, *blocks, last = model.encoder.block
    yield _convolution(first)
    for block in blocks:
        *units, activation, downsample = block.block
        for unit in units:
            yield _residual_unit(*unit.block)
        yield _Layer(kernels.snake, (_snake(activation),), downsample.in_channels)
        yield _convolution(downsample)
    yield _Layer(kernels.depthwise, _taps(last), last.out_channels, kernels.TAPS, padding=last.padding[0])


def _convolution(conv: Any) -> _Layer:
    arguments = (*_dense(conv), conv.stride[0])
    window = conv.kernel_size[0], conv.stride[0], conv.padding[0]
    return _Layer(kernels.convolution, arguments, conv.out_channels, *window)


def _residual_unit(first: Any, depthwise: Any, second: Any, pointwise: Any) -> _Layer:
    arguments = (_snake(first), *_taps(depthwise), _snake(second), *_dense(pointwise), depthwise.dilation[0])
    padding = depthwise.padding[0]
    return _Layer(kernels.residual_unit, arguments, pointwise.out_channels, 2 * padding + 1, padding=padding)


def _quantizer(level: Any) -> tuple[np.ndarray, ...]:
    entries = level.codebook.weight
    weights = (
        level.in_proj.weight[:, :, 0],
        level.in_proj.bias,
        torch.nn.functional.normalize(entries).T,
        entries,
        level.out_proj.weight[:, :, 0].T,
        level.out_proj.bias,
    )
    return tuple(map(_array, weights))


def _dense(conv: Any) -> tuple[np.ndarray, np.ndarray]:
    return kernels.panels(_array(conv.weight.permute(2, 1, 0).flatten(0, 1))), _array(conv.bias)


def _taps(conv: Any) -> tuple[np.ndarray, np.ndarray]:
    return _array(conv.weight[:, 0].T), _array(conv.bias)


def _snake(activation: Any) -> np.ndarray:
    return kernels.snake_parameters(_array(activation.alpha.flatten()))


def _array(weights: torch.Tensor) -> np.ndarray:
    return kernels.aligned(weights.detach().cpu().numpy())
