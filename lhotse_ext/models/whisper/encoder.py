"""Whisper's encoder, giving the reference's values for a clip's own frames with less work on the padding.

The padding of a 30 s window is constant, so the spectrogram and the convolutions run on the clip and a little of
it. The last layer computes queries only for the frames that are kept.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from whisper.audio import N_SAMPLES, N_SAMPLES_PER_TOKEN, SAMPLE_RATE, log_mel_spectrogram

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.models.devices import exact_inference, in_batches
from lhotse_ext.models.sources import weights_hash
from lhotse_ext.models.whisper.checkpoint import load_encoder

_WINDOW_FRAMES = N_SAMPLES // N_SAMPLES_PER_TOKEN
_FIT_MARGIN_FRAMES = 100  # 2 s. Whisper keeps summaries in silent frames, and drifts without any.
_SETTLE_FRAMES = 5  # Frames of padding after which the stem's output is constant, and its right edge.
_GPU_BATCH_FRAMES = 16 * _WINDOW_FRAMES


class WhisperEncoder:
    """The encoder on one device.

    :param name: a hub name, a transformers folder or an openai ``.pt`` file.
    :param layer: an index into transformers' ``hidden_states``.
    :param fit: encode each clip and a margin, instead of a whole 30 s window.
    """

    sampling_rate = SAMPLE_RATE
    frame_length = N_SAMPLES_PER_TOKEN

    def __init__(self, name: str, device: torch.device, layer: int = -1, fit: bool = False) -> None:
        model = load_encoder(name)
        depth = len(model.blocks)
        if not -depth - 1 <= layer <= depth:
            raise ConfigError(f"{name!r} has layers 0 to {depth} (-1 is the last); layer {layer} is not one.")
        if len(model.positional_embedding) != _WINDOW_FRAMES or model.conv1.in_channels not in (80, 128):
            raise ConfigError(f"{name!r} is not a standard Whisper, with 30 s windows of 80 or 128 mel bins.")
        self.weights = weights_hash(model)
        self.width: int = model.conv1.out_channels
        self.layer = layer % (depth + 1)
        self._is_last = self.layer == depth
        model.blocks = model.blocks[: self.layer]
        self._model = model.to(device)
        self._device = device
        self._margin = _FIT_MARGIN_FRAMES if fit else _WINDOW_FRAMES
        # One window fills a CPU, and its result is then the same to the last bit in any company.
        self.batch_frames = 0 if device.type == "cpu" else _GPU_BATCH_FRAMES

    def encode(self, clips: Sequence[np.ndarray], dtype: str = "float32") -> list[np.ndarray]:
        """``(ceil(samples / 320), width)`` for each float32 mono clip at 16 kHz.

        A clip over 30 s is encoded in consecutive windows, each as the reference would encode it alone.
        """
        results = [np.empty((_frames(len(clip)), self.width), dtype) for clip in clips]
        windows = [
            (clip[start : start + N_SAMPLES], result[_frames(start) : _frames(start + N_SAMPLES)])
            for clip, result in zip(clips, results, strict=True)
            for start in range(0, len(clip), N_SAMPLES)
        ]
        lengths = [min(len(target) + self._margin, _WINDOW_FRAMES) for _, target in windows]

        def fill(batch: list[int]) -> list[int]:
            stems = [self._stem(windows[i][0], lengths[i]) for i in batch]
            targets = [windows[i][1] for i in batch]
            outputs = self._transformer(stems, max(map(len, targets))).cpu().numpy()
            for target, output in zip(targets, outputs, strict=True):
                _check_range(output[: len(target)], dtype)
                target[:] = output[: len(target)]
            return batch

        with exact_inference(self._device):
            in_batches(lengths, self.batch_frames, fill)
        return results

    def _stem(self, samples: np.ndarray, frames: int) -> torch.Tensor:
        """``(frames, width)``: the transformer's input for ``samples`` padded with zeros to ``frames``."""
        model = self._model
        computed = min(_frames(len(samples)) + _SETTLE_FRAMES, frames)
        padding = computed * N_SAMPLES_PER_TOKEN - len(samples)
        # One window a call: the spectrogram's floor follows the loudest value in the call.
        mel = log_mel_spectrogram(torch.tensor(samples), model.conv1.in_channels, padding, self._device)
        x = F.gelu(model.conv2(F.gelu(model.conv1(mel)))).T
        x = torch.cat([x[:-1], x[-2].expand(frames - computed, -1), x[-1:]])
        return x.add_(model.positional_embedding[:frames])

    def _transformer(self, stems: list[torch.Tensor], keep: int) -> torch.Tensor:
        """``(batch, keep, width)``: the first frames of the chosen layer's output."""
        x = torch.nn.utils.rnn.pad_sequence(stems, batch_first=True)
        mask = None
        if any(len(stem) < x.shape[1] for stem in stems):
            ends = torch.tensor([len(stem) for stem in stems], device=x.device)
            mask = torch.arange(x.shape[1], device=x.device) < ends[:, None, None, None]
        for number, block in enumerate(self._model.blocks, start=1):
            x = _block(block, x, mask, keep if number == self.layer else x.shape[1])
        return self._model.ln_post(x[:, :keep]) if self._is_last else x[:, :keep]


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


def _check_range(values: np.ndarray, dtype: str) -> None:
    largest = np.abs(values).max()
    if not np.isfinite(largest):
        raise DataError("Whisper's output is not finite. Check the audio's scale and the weights.")
    if largest > np.finfo(dtype).max:
        raise DataError(f"Whisper's output reaches {largest:.3g}, beyond {dtype}. Set dtype to float32.")


def _frames(num_samples: int) -> int:
    return -(-num_samples // N_SAMPLES_PER_TOKEN)
