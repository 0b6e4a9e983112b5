"""Arrays of samples: mixing them down, resampling them, and noticing those that would reach a model spoiled."""

import math
from collections import deque
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import soxr

from lhotse_ext.errors import DataError

#: Lossy codecs and mixing overshoot 1 by a little. Integers that were saved as floats overshoot it by far more.
MAX_PEAK = 8.0
#: The mean of two unrelated channels is 3 dB quieter than they are. Only opposite polarity costs much more.
MAX_CANCELLATION_DB = 10.0

_TOTAL_CANCELLATION_DB = 120.0
_MOST_CHANNELS = 64
_NO_SAMPLES = np.empty(0, np.float32)
_LARGEST_SAMPLE = 2.0**32  # Even 32-bit integers that were saved as floats stay below this.


def to_mono(samples: Any) -> np.ndarray:
    """Give the mean of the channels, as float32 of shape ``(samples,)``.

    :param samples: an array or tensor of floats, or of 16- or 32-bit PCM: ``(samples,)``,
        ``(channels, samples)``, or ``(samples, channels)`` with more than 64 samples.
    :raises DataError: the samples are damaged, their channels cancel, or they are far outside -1 to 1.
    """
    if hasattr(samples, "detach"):
        samples = samples.detach().cpu()
        samples = samples.float() if samples.is_floating_point() else samples
    samples = np.asarray(samples)
    if samples.ndim not in (1, 2):
        raise DataError(f"Audio must have shape (samples,) or (channels, samples), not {samples.shape}.")
    if samples.size == 0:
        raise DataError("The audio is empty.")
    if samples.ndim == 1 and samples.dtype == np.float32 and -MAX_PEAK <= samples.min() <= samples.max() <= MAX_PEAK:
        return np.ascontiguousarray(samples)  # So it is with every clip of an extraction.
    if samples.dtype in (np.int16, np.int32):
        samples = samples / np.float32(-np.iinfo(samples.dtype).min)
    elif samples.dtype.kind != "f":
        raise DataError(f"Audio must hold floats, int16 or int32, not {samples.dtype}.")
    channels = np.atleast_2d(samples)
    if len(channels) > max(channels.shape[1], _MOST_CHANNELS):
        channels = channels.T
    check_range(channels)
    meter = FaultMeter()
    mono = meter.mix_down(channels)
    meter.check()
    return mono


def check_range(samples: np.ndarray, name: str = "The audio") -> None:
    """Raise DataError if any sample is NaN, infinite, or so large that features would be."""
    lowest, highest = float(samples.min(initial=0)), float(samples.max(initial=0))
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        raise DataError(f"{name} holds NaN or infinite samples. Convert it again from its source.")
    extreme = max(lowest, highest, key=abs)
    if abs(extreme) > _LARGEST_SAMPLE:
        raise DataError(
            f"{name} holds a sample of {extreme:.3g}, which is damage and not sound. Convert it again from its source."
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
    blocks = iter(blocks)
    first = next(blocks, _NO_SAMPLES)
    if len(first) == num_samples > 0:  # Most clips come in one block, which then needs no copy.
        deque(blocks, maxlen=0)  # A reader may find fault with the file at its end.
        whole = {rate: streams[rate].resample_chunk(first, last=True) if rate in streams else first for rate in rates}
        return {rate: samples if len(samples) else np.zeros(1, np.float32) for rate, samples in whole.items()}
    # The outputs are filled in place: joining blocks at the end would double the memory of a long recording.
    outputs = {rate: np.zeros(math.ceil(num_samples * rate / sampling_rate) + 1, np.float32) for rate in rates}
    lengths = dict.fromkeys(rates, 0)

    def append(block: np.ndarray, last: bool) -> None:
        for rate, output in outputs.items():
            resampled = streams[rate].resample_chunk(block, last) if rate in streams else block
            output[lengths[rate] : lengths[rate] + len(resampled)] = resampled
            lengths[rate] += len(resampled)

    for block in chain([first], blocks):
        append(block, last=False)
    append(_NO_SAMPLES, last=True)
    return {rate: output[: max(1, lengths[rate])] for rate, output in outputs.items()}


class SampleFault(NamedTuple):
    """Something that is wrong with a clip's samples."""

    kind: Literal["integer_scale", "cancelling_channels"]
    #: The peak, or the decibels that mixing down loses.
    value: float
    #: The cause and the remedy.
    message: str


class FaultMeter:
    """Measures one clip, block by block. ``extract``, the datasets and ``analyze`` all judge samples by it."""

    def __init__(self) -> None:
        #: The largest absolute value in any channel.
        self.peak = 0.0
        self._channels = 1
        self._channel_energy = 0.0
        self._mono_energy = 0.0

    def mix_down(self, block: np.ndarray) -> np.ndarray:
        """Measure a block of shape ``(channels, samples)``, and give the mean of its channels as float32."""
        mono = np.ascontiguousarray(mean_of_channels(block), np.float32)
        self.peak = max(self.peak, float(block.max(initial=0)), -float(block.min(initial=0)))
        self._channels = len(block)
        if self._channels > 1:
            self._channel_energy += float(np.einsum("ij,ij->", block, block, dtype=np.float64)) / self._channels
            self._mono_energy += float(np.einsum("i,i->", mono, mono, dtype=np.float64))
        return mono

    @property
    def cancellation_db(self) -> float:
        """How much quieter the mean of the channels is than the channels are. It is 0 for mono and for silence."""
        if not self._channel_energy:
            return 0.0
        if not self._mono_energy:
            return _TOTAL_CANCELLATION_DB
        return min(10 * math.log10(self._channel_energy / self._mono_energy), _TOTAL_CANCELLATION_DB)

    def faults(self, max_peak: float = MAX_PEAK, max_cancellation_db: float = MAX_CANCELLATION_DB) -> list[SampleFault]:
        """What is wrong with the blocks so far.

        :param max_cancellation_db: the limit for stereo. It rises by 3 dB each time that the channels double, as
            the loss of unrelated channels does.
        """
        faults = []
        if self.peak > max_peak:
            message = (
                f"The samples reach {self.peak:.6g}, but models expect -1 to 1. "
                "If 16-bit integers were saved as floats, divide them by 32768."
            )
            faults.append(SampleFault("integer_scale", self.peak, message))
        loss = self.cancellation_db
        if self._channels > 1 and loss > max_cancellation_db + 10 * math.log10(self._channels / 2):
            message = (
                f"The channels cancel: their mean, which the models hear, is {loss:.0f} dB quieter than they are. "
                "Keep one channel, or invert the other."
            )
            faults.append(SampleFault("cancelling_channels", loss, message))
        return faults

    def check(self) -> None:
        """Raise DataError if the blocks so far have a fault."""
        if faults := self.faults():
            raise DataError(" ".join(fault.message for fault in faults))
