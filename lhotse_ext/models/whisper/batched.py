"""Whisper's encoder in batched torch: for GPUs, for half precision, and where the CPU kernels do not apply."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from whisper.model import AudioEncoder

from lhotse_ext.models.devices import exact_inference, in_precision
from lhotse_ext.models.transfers import download, upload
from lhotse_ext.models.whisper.shapes import IGNORED, attend, attend_in_few_shapes, stem_frames
from lhotse_ext.models.whisper.windows import FULL, Window, log_mel

_GPU_BATCH_FRAMES = 16 * FULL

# Picks, from (batch, frames, width), the frames for which a layer computes its output.
_Select = Callable[[torch.Tensor], torch.Tensor]


class BatchedEncoder:
    """Gives the output of ``model``'s last block, after ``model.ln_post`` if that is not None.

    :ivar batch_frames: the most frames in a batch, or 0 to encode windows one by one.
    """

    def __init__(self, model: AudioEncoder, precision: str = "float32") -> None:
        self._model = model
        self._device = model.positional_embedding.device
        self._precision = precision
        self._attend = attend if precision == "float32" else attend_in_few_shapes
        # One window fills a CPU, and its result is then the same to the last bit in any company.
        self.batch_frames = 0 if self._device.type == "cpu" else _GPU_BATCH_FRAMES

    def encode(self, windows: Sequence[Window]) -> Iterator[np.ndarray]:
        """Float32 ``(kept, width)`` for each window. The device starts at once; reading the result waits for it."""
        with exact_inference(self._device):
            x = torch.nn.utils.rnn.pad_sequence([self._stem(window) for window in windows], batch_first=True)
            output = download(self._transformer(x, windows))
        return (output()[row, : window.kept] for row, window in enumerate(windows))

    def _stem(self, window: Window) -> torch.Tensor:
        """The transformer's input, ``(frames, width)``."""
        model = self._model
        computed = stem_frames(window.computed) if self.batch_frames else window.computed
        # Each window needs a call of its own, because the spectrogram's floor follows the loudest value in the call.
        mel = log_mel(upload(window.padded(computed), self._device), model.conv1.in_channels)
        x = F.gelu(model.conv2(F.gelu(model.conv1(mel)))).T
        start, constant, edge = x[: min(computed, window.frames) - 1], x[-2], x[-1:]
        x = torch.cat([start, constant.expand(window.frames - len(start) - 1, -1), edge])
        return x.add_(model.positional_embedding[: window.frames])

    def _transformer(self, x: torch.Tensor, windows: Sequence[Window]) -> torch.Tensor:
        """The output's first frames, as many as the longest clip has."""
        blocks, norm = self._model.blocks, self._model.ln_post
        keep, runs = max(window.kept for window in windows), [window.runs() for window in windows]
        bias = self._attention_bias([np.ones(window.frames) for window in windows])
        with in_precision(self._device, self._precision):
            for block in blocks:
                if block is blocks[-1]:
                    x = self._layer(block, x, bias, lambda frames: frames[:, :keep])
                elif block is blocks[0] and any(window.spacing > 1 for window in windows):
                    x = self._layer(block, x, bias, self._select([each.middles for each in runs]))
                    bias = self._attention_bias([each.lengths for each in runs])
                else:
                    x = self._layer(block, x, bias, lambda frames: frames)
        return x[:, :keep] if norm is None else norm(x[:, :keep])

    def _layer(self, block: Any, x: torch.Tensor, bias: torch.Tensor | None, select: _Select) -> torch.Tensor:
        """One layer's output for the selected frames, which attend to all the frames. It may overwrite ``x``."""
        attention = block.attn
        normed = block.attn_ln(x)
        query, key, value = (
            projected.unflatten(2, (attention.n_head, -1))
            for projected in (attention.query(select(normed)), attention.key(normed), attention.value(normed))
        )
        x = select(x).add_(attention.out(self._attend(query, key, value, bias).flatten(2)))
        return x.add_(block.mlp(block.mlp_ln(x)))

    def _select(self, positions: list[np.ndarray]) -> _Select:
        """A function that takes each window's ``positions``. Shorter rows are filled up with their first frame."""
        rows = torch.arange(len(positions), device=self._device)[:, None]
        columns = upload(_stack(positions, 0), self._device)
        return lambda frames: frames[rows, columns]

    def _attention_bias(self, counts: list[np.ndarray]) -> torch.Tensor | None:
        """What to add to the scores, so that each key counts so many times and the batch's filler not at all.

        :return: ``(batch, 1, 1, keys)``, or None if it would be all zeros, which allows faster kernels.
        """
        bias = _stack([np.log(each).astype(np.float32) for each in counts], IGNORED)
        return upload(bias, self._device)[:, None, None] if bias.any() else None


def _stack(rows: list[np.ndarray], filler: float) -> np.ndarray:
    longest = max(map(len, rows))
    return np.stack([np.pad(row, (0, longest - len(row)), constant_values=filler) for row in rows])
