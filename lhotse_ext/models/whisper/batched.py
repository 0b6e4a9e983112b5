"""Whisper's encoder in batched torch: for GPUs, for half precision, and where the CPU kernels do not apply."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from whisper.model import AudioEncoder

from lhotse_ext.models.devices import exact_inference, in_precision
from lhotse_ext.models.transfers import download, upload
from lhotse_ext.models.whisper.windows import FULL, Window, log_mel

_GPU_BATCH_FRAMES = 16 * FULL


class BatchedEncoder:
    """Gives the output of ``model``'s last block, after ``model.ln_post`` if that is not None."""

    def __init__(self, model: AudioEncoder, precision: str = "float32") -> None:
        self._model = model
        self._device = model.positional_embedding.device
        self._precision = precision
        # One window fills a CPU, and its result is then the same to the last bit in any company.
        self.batch_frames = 0 if self._device.type == "cpu" else _GPU_BATCH_FRAMES

    def encode(self, windows: Sequence[Window]) -> Iterator[np.ndarray]:
        """Float32 ``(kept, width)`` for each window. The device starts at once; reading the result waits for it."""
        with exact_inference(self._device):
            stems = [self._stem(window) for window in windows]
            output = download(self._transformer(stems, max(window.kept for window in windows)))
        return (output()[row, : window.kept] for row, window in enumerate(windows))

    def _stem(self, window: Window) -> torch.Tensor:
        """``(frames, width)``: the transformer's input."""
        model = self._model
        # One window a call: the spectrogram's floor follows the loudest value in the call.
        mel = log_mel(upload(window.padded(), self._device), model.conv1.in_channels)
        x = F.gelu(model.conv2(F.gelu(model.conv1(mel)))).T
        x = torch.cat([x[:-1], x[-2].expand(window.frames - window.computed, -1), x[-1:]])
        return x.add_(model.positional_embedding[: window.frames])

    def _transformer(self, stems: list[torch.Tensor], keep: int) -> torch.Tensor:
        """``(batch, keep, width)``: the first frames of the output."""
        blocks, norm = self._model.blocks, self._model.ln_post
        x = torch.nn.utils.rnn.pad_sequence(stems, batch_first=True)
        mask = None
        if any(len(stem) < x.shape[1] for stem in stems):
            ends = upload(np.array([len(stem) for stem in stems]), self._device)
            mask = torch.arange(x.shape[1], device=self._device) < ends[:, None, None, None]
        with in_precision(self._device, self._precision):
            for block in blocks:
                x = _block(block, x, mask, keep if block is blocks[-1] else x.shape[1])
        return x[:, :keep] if norm is None else norm(x[:, :keep])


def _block(block: Any, x: torch.Tensor, mask: torch.Tensor | None, keep: int) -> torch.Tensor:
    """One layer's output for the first ``keep`` frames, which attend to all the frames. Overwrites ``x``."""
    attention = block.attn
    normed = block.attn_ln(x)
    query, key, value = (
        projected.unflatten(2, (attention.n_head, -1)).transpose(1, 2)  # (batch, heads, frames, head width)
        for projected in (attention.query(normed[:, :keep]), attention.key(normed), attention.value(normed))
    )
    attended = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
    x = x[:, :keep].add_(attention.out(attended))
    return x.add_(block.mlp(block.mlp_ln(x)))
