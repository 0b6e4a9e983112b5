"""Chatterbox's voice encoder: an LSTM over 1.6 s windows, whose outputs are averaged into one unit vector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import user_path
from lhotse_ext.models.devices import exact_inference
from lhotse_ext.models.mel import HOP, SAMPLING_RATE, mel_power
from lhotse_ext.models.sources import ModelSource, read_tensors, weights_hash

_WIDTH = 256

_BINS = 40
_WINDOW_FRAMES = 160
_STEP_FRAMES = 77
_LEAST_COVERAGE = 0.8  # The share of a last window that must hold audio.
_MOST_WINDOWS = 256  # The most in one call of the network, which bounds the memory for a long recording.
_TRIM_HOP = 512
_TRIM_POWER = 0.01  # 20 dB below the loudest stretch.
_REMEDY = "Pass ResembleAI/chatterbox, a folder with ve.safetensors, that file, or Resemblyzer's pretrained.pt."


class VoiceNetwork(torch.nn.Module):
    """The layers, under the names that ``ve.safetensors`` gives them."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(_BINS, _WIDTH, num_layers=3, batch_first=True)
        self.proj = torch.nn.Linear(_WIDTH, _WIDTH)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """``(windows, frames, 40)`` to unit vectors ``(windows, 256)``."""
        return F.normalize(self.proj(self.lstm(windows)[0][:, -1]).relu())


class SpeakerEncoder:
    """The voice encoder on one device.

    :param name: a hub name, a folder with ``ve.safetensors``, or a file of weights.
    """

    sampling_rate = SAMPLING_RATE
    frame_length = HOP
    width = _WIDTH

    def __init__(self, name: str, device: torch.device) -> None:
        tensors = _read_weights(name)
        self.untrained = "untrained" in tensors
        with torch.random.fork_rng(devices=[]):
            network = VoiceNetwork()
        try:
            network.load_state_dict({key: tensors[key] for key in network.state_dict()})
        except (KeyError, RuntimeError) as error:
            raise ConfigError(f"{name!r} is not a voice encoder ({error!r:.200}). {_REMEDY}") from error
        self.weights = weights_hash(network)
        self._network, self._device = network.eval().to(device), device

    def encode(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A float32 unit vector ``(256,)`` for each float32 mono clip at 16 kHz."""
        with exact_inference(self._device):
            return [self._embed(clip) for clip in clips]

    def _embed(self, samples: np.ndarray) -> np.ndarray:
        if not samples.any():
            raise DataError("The clip is digital silence, so it has no speaker. Remove it.")
        windows = _windows(mel_power(_trim(samples), _BINS).T)
        total = torch.cat([self._network(some.to(self._device)) for some in windows.split(_MOST_WINDOWS)]).sum(0)
        embedding = (total / total.norm()).cpu().numpy()
        if not np.isfinite(embedding).all():
            raise DataError("The speaker embedding is not finite. Check the audio's scale and the weights.")
        return embedding


def _trim(samples: np.ndarray) -> np.ndarray:
    """Cut off the quiet ends. Power is measured as librosa does it: over 2048 samples, centred on every 512th."""
    padded = np.pad(samples, (2 * _TRIM_HOP, 2 * _TRIM_HOP - len(samples) % _TRIM_HOP))
    blocks = np.square(padded).reshape(-1, _TRIM_HOP).mean(axis=1)
    power = np.convolve(blocks, np.full(4, 0.25), "valid").clip(min=1e-10)
    loud = np.flatnonzero(power > _TRIM_POWER * power.max())
    return samples[loud[0] * _TRIM_HOP : (loud[-1] + 1) * _TRIM_HOP]


def _windows(mel: torch.Tensor) -> torch.Tensor:
    """Cut ``(frames, bins)`` into overlapping ``(windows, 160, bins)``. The last is filled up with zeros."""
    last_start = max(0, len(mel) - round(_LEAST_COVERAGE * _WINDOW_FRAMES))
    padded = F.pad(mel, (0, 0, 0, last_start + _WINDOW_FRAMES - len(mel)))
    return padded.unfold(0, _WINDOW_FRAMES, _STEP_FRAMES).transpose(1, 2)


def _read_weights(name: str) -> dict[str, torch.Tensor]:
    path = user_path(name)
    if not path.is_file():
        return ModelSource(name, _REMEDY).tensors(["ve.safetensors"], lambda key: True)
    tensors: Any = read_tensors(path, lambda key: True)
    # Resemblyzer keeps the same network in a training checkpoint, with another name for the last layer.
    return {key.replace("linear.", "proj."): value for key, value in tensors.get("model_state", tensors).items()}
