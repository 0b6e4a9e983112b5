"""The mel spectrogram that Whisper and Chatterbox's voice encoder start from: 16 kHz, 25 ms every 10 ms."""

from functools import cache

import numpy as np
import torch

SAMPLING_RATE = 16000
WINDOW = 400
HOP = 160
_BLOCK_FRAMES = 512  # Computed at a time, so that they stay in the cache.
_BAND_BINS = 16

WHISPER_SAMPLES = 30 * SAMPLING_RATE
WHISPER_FRAMES = WHISPER_SAMPLES // HOP
_SILENCE = -10  # The logarithm of the least power that Whisper tells apart.
_RANGE = 8  # Decades of power that Whisper keeps below a clip's peak.


def mel_power(samples: np.ndarray, bins: int) -> torch.Tensor:
    """Float32 ``(bins, 1 + samples // 160)``, as librosa computes it with reflected edges."""
    frames = torch.from_numpy(np.pad(samples, WINDOW // 2, "reflect")).unfold(0, WINDOW, HOP)
    window, mel = torch.hann_window(WINDOW), torch.empty(bins, len(frames))
    for block, target in zip(frames.split(_BLOCK_FRAMES), mel.split(_BLOCK_FRAMES, dim=1), strict=True):
        spectrum = torch.fft.rfft(block * window)
        squares = torch.view_as_real(spectrum).square_().numpy().reshape(-1)  # abs() would take a slow root.
        power = torch.from_numpy(squares[0::2] + squares[1::2]).view(spectrum.shape)
        for rows, (filters, band) in zip(target.split(_BAND_BINS), _bands(bins), strict=True):
            torch.mm(filters, power[:, band].T, out=rows)
    return mel


def write_whisper_input(samples: np.ndarray, target: torch.Tensor) -> None:
    """Fill ``target``, ``(bins, 3000)``, with Whisper's input for at most 30 s of audio.

    The zeros that pad a clip to 30 s all give one value, so only the frames that touch the clip are computed.
    """
    padded = np.pad(samples, (0, min(WINDOW, WHISPER_SAMPLES - len(samples))))
    mel = mel_power(padded, len(target))[:, :-1].clamp_(min=10.0**_SILENCE).log10_()
    floor = (mel.max() - _RANGE).clamp(min=_SILENCE)
    torch.div(mel.clamp_(min=floor).add_(4), 4, out=target[:, : mel.shape[1]])
    target[:, mel.shape[1] :] = (floor + 4) / 4


@cache
def _bands(bins: int) -> list[tuple[torch.Tensor, slice]]:
    """The filters in groups, each cut down to the band of frequencies outside which it is all zeros."""
    bands = []
    for filters in _filters(bins).split(_BAND_BINS):
        used = np.flatnonzero(filters.any(dim=0).numpy())
        band = slice(used[0], used[-1] + 1)
        bands.append((filters[:, band].contiguous(), band))
    return bands


def _filters(bins: int) -> torch.Tensor:
    """``(bins, 201)``: triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or mel 15."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLING_RATE / 2 / 1000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / SAMPLING_RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    triangles = [np.interp(hertz, three, [0, 2 / (three[2] - three[0]), 0]) for three in corners]
    return torch.tensor(np.array(triangles), dtype=torch.float32)
