"""Noticing audio that decodes well but reaches a model spoiled. ``extract`` and ``analyze`` share these rules."""

import math
from typing import Literal, NamedTuple

import numpy as np

from lhotse_ext.audio.samples import mean_of_channels

#: Lossy codecs and mixing overshoot 1 by a little. Integers that were saved as floats overshoot it by far more.
MAX_PEAK = 8.0
#: The mean of two unrelated channels is 3 dB quieter than they are. Only opposite polarity costs much more.
MAX_CANCELLATION_DB = 10.0

_TOTAL_CANCELLATION_DB = 120.0


class SampleFault(NamedTuple):
    """Something that is wrong with a clip's samples."""

    kind: Literal["integer_scale", "cancelling_channels"]
    #: The peak, or the decibels that mixing down loses.
    value: float
    #: The cause and the remedy.
    message: str


class FaultMeter:
    """Measures one clip, block by block."""

    def __init__(self) -> None:
        #: The largest absolute value in any channel.
        self.peak = 0.0
        self._channels = 1
        self._channel_energy = 0.0
        self._mono_energy = 0.0

    def add(self, block: np.ndarray, mono: np.ndarray | None = None) -> None:
        """Measure a block of shape ``(channels, samples)``.

        :param mono: the mean of its channels, if the caller has it already.
        """
        self.peak = max(self.peak, float(block.max(initial=0)), -float(block.min(initial=0)))
        self._channels = len(block)
        if self._channels > 1:
            mono = mean_of_channels(block) if mono is None else mono
            self._channel_energy += float(np.einsum("ij,ij->", block, block, dtype=np.float64)) / self._channels
            self._mono_energy += float(np.einsum("i,i->", mono, mono, dtype=np.float64))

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
