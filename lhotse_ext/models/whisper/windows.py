"""What both forward passes share: a window of audio, and its spectrogram.

A window's padding is constant, so the spectrogram and the convolutions run on the clip and a little of it. The
last layer computes queries only for the frames that are kept.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from whisper.audio import HOP_LENGTH, N_FFT, N_SAMPLES, N_SAMPLES_PER_TOKEN, mel_filters

#: Frames in 30 s.
FULL = N_SAMPLES // N_SAMPLES_PER_TOKEN
_SETTLE_FRAMES = 5  # Frames of padding after which the stem's output is constant, and its right edge.


class Window(NamedTuple):
    """At most 30 s of float32 audio at 16 kHz, to be encoded as if padded with zeros to ``frames``."""

    samples: np.ndarray
    frames: int

    @property
    def kept(self) -> int:
        """The frames that belong to the audio."""
        return count_frames(len(self.samples))

    @property
    def computed(self) -> int:
        """The frames that go through the stem. The last of them is the window's last; the one before fills the gap."""
        return min(self.kept + _SETTLE_FRAMES, self.frames)

    def padded(self) -> np.ndarray:
        """The samples of the :attr:`computed` frames."""
        return np.pad(self.samples, (0, self.computed * N_SAMPLES_PER_TOKEN - len(self.samples)))


def count_frames(num_samples: int) -> int:
    return -(-num_samples // N_SAMPLES_PER_TOKEN)


def log_mel(samples: torch.Tensor, bins: int) -> torch.Tensor:
    """Whisper's input for one window, ``(bins, samples // 160)``.

    It rounds exactly as openai-whisper does, unlike the faster :mod:`lhotse_ext.models.mel`. openai-whisper's own
    function copies its Hann window to the device in every call, which waits for the GPU.
    """
    spectrum = torch.stft(samples, N_FFT, HOP_LENGTH, window=_hann(samples.device), return_complex=True)
    mel = (mel_filters(samples.device, bins) @ spectrum[:, :-1].abs().square_()).clamp_(min=1e-10).log10_()
    return torch.maximum(mel, mel.max() - 8).add_(4).div_(4)


@cache
def _hann(device: torch.device) -> torch.Tensor:
    return torch.hann_window(N_FFT).to(device)
