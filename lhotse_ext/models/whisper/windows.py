"""What both forward passes share: a window of audio, and its spectrogram.

A window's padding is constant, so the spectrogram and the convolutions run on the clip and a little of it. The
last layer computes queries only for the frames that are kept.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from whisper.audio import HOP_LENGTH, N_FFT, N_SAMPLES, N_SAMPLES_PER_TOKEN, mel_filters

from lhotse_ext.models.whisper.thinning import Runs, divide

#: Frames in 30 s.
FULL = N_SAMPLES // N_SAMPLES_PER_TOKEN
_SETTLE_FRAMES = 5  # Frames of padding after which the stem's output is constant, and its right edge.


class Window(NamedTuple):
    """At most 30 s of float32 audio at 16 kHz, to be encoded as if padded with zeros to ``frames``.

    With a ``spacing`` above 1, only a sample of the padding goes through the layers.
    """

    samples: np.ndarray
    frames: int
    spacing: int = 1

    @property
    def kept(self) -> int:
        """The frames that belong to the audio."""
        return count_frames(len(self.samples))

    @property
    def computed(self) -> int:
        """The frames that must go through the stem.

        The last of them stands for the window's last frame, and the one before it for all the padding in between.
        """
        return min(self.kept + _SETTLE_FRAMES, self.frames)

    def padded(self, frames: int) -> np.ndarray:
        """The samples, followed by zeros up to ``frames``."""
        return np.pad(self.samples, (0, frames * N_SAMPLES_PER_TOKEN - len(self.samples)))

    def runs(self) -> Runs:
        """The frames that go on after the first layer's keys and values, and how many each stands for."""
        return divide(self.kept, self.frames, self.spacing)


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
