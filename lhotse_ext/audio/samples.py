"""Mixing arrays of samples down to one channel, and resampling them."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import soxr

from lhotse_ext.errors import DataError

_MOST_CHANNELS = 64
_LARGEST_SAMPLE = 2.0**32  # Even 32-bit integers that were saved as floats stay below this.


def to_mono(samples: Any) -> np.ndarray:
    """Give the mean of the channels, as float32 of shape ``(samples,)``.

    :param samples: an array or tensor of floats, or of 16- or 32-bit PCM: ``(samples,)``,
        ``(channels, samples)``, or ``(samples, channels)`` with more than 64 samples.
    """
    if hasattr(samples, "detach"):
        samples = samples.detach().cpu()
        samples = samples.float() if samples.is_floating_point() else samples
    samples = np.asarray(samples)
    if samples.ndim not in (1, 2):
        raise DataError(f"Audio must have shape (samples,) or (channels, samples), not {samples.shape}.")
    if samples.size == 0:
        raise DataError("The audio is empty.")
    if samples.dtype in (np.int16, np.int32):
        samples = samples / np.float32(-np.iinfo(samples.dtype).min)
    elif samples.dtype.kind != "f":
        raise DataError(f"Audio must hold floats, int16 or int32, not {samples.dtype}.")
    if samples.ndim == 2:
        channels_last = len(samples) > max(samples.shape[1], _MOST_CHANNELS)
        samples = mean_of_channels(samples.T if channels_last else samples)
    samples = np.ascontiguousarray(samples, np.float32)
    check_range(samples)
    return samples


def check_range(samples: np.ndarray) -> None:
    """Raise DataError if any sample is NaN, infinite, or so large that features would be."""
    lowest, highest = float(samples.min(initial=0)), float(samples.max(initial=0))
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        raise DataError("The audio holds NaN or infinite samples. Convert it again from its source.")
    extreme = max(lowest, highest, key=abs)
    if abs(extreme) > _LARGEST_SAMPLE:
        raise DataError(
            f"The audio holds a sample of {extreme:.3g}, which is damage and not sound. "
            "Convert it again from its source."
        )


def resample(samples: np.ndarray, sampling_rate: int, target_rate: int) -> np.ndarray:
    """Bring mono float32 ``samples`` to ``target_rate``."""
    if not 0 < sampling_rate < math.inf:
        raise DataError(f"The sampling rate must be positive, not {sampling_rate}.")
    return resample_blocks([samples], len(samples), sampling_rate, [target_rate])[target_rate]


def mean_of_channels(channels: np.ndarray) -> np.ndarray:
    """Mix ``(channels, samples)`` down. Channels are added one by one, so that memory layout changes no bit."""
    if len(channels) == 1:
        return channels[0]
    total = channels[0].astype(np.float32)
    for channel in channels[1:]:
        total += channel
    return total / np.float32(len(channels))


def resample_blocks(
    blocks: Iterable[np.ndarray], num_samples: int, sampling_rate: int, rates: Collection[int]
) -> dict[int, np.ndarray]:
    """Join mono ``blocks``, which hold at most ``num_samples`` in all, at each of ``rates``."""
    streams = {rate: soxr.ResampleStream(sampling_rate, rate, 1) for rate in rates if rate != sampling_rate}
    # The outputs are filled in place: joining blocks at the end would double the memory of a long recording.
    outputs = {rate: np.zeros(math.ceil(num_samples * rate / sampling_rate) + 1, np.float32) for rate in rates}
    lengths = dict.fromkeys(rates, 0)

    def append(block: np.ndarray, last: bool) -> None:
        for rate, output in outputs.items():
            resampled = streams[rate].resample_chunk(block, last) if rate in streams else block
            output[lengths[rate] : lengths[rate] + len(resampled)] = resampled
            lengths[rate] += len(resampled)

    for block in blocks:
        append(block, last=False)
    append(np.empty(0, np.float32), last=True)
    return {rate: output[: max(1, lengths[rate])] for rate, output in outputs.items()}
