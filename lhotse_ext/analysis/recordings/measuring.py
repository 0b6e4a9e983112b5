"""Reading one clip's recording, and measuring it."""

import math
from dataclasses import dataclass, field

import numpy as np
from lhotse.cut import Cut

from lhotse_ext.analysis.catalogue import Check
from lhotse_ext.analysis.clips import Clip
from lhotse_ext.analysis.measurements import Measurements
from lhotse_ext.analysis.recordings import kernels
from lhotse_ext.analysis.recordings.contours import ContourMeter, Contours
from lhotse_ext.analysis.recordings.fingerprints import Fingerprint, fingerprint
from lhotse_ext.analysis.thresholds import Thresholds
from lhotse_ext.audio.faults import FaultMeter, SampleFault
from lhotse_ext.audio.reading import read_blocks
from lhotse_ext.audio.samples import mean_of_channels
from lhotse_ext.errors import DataError
from lhotse_ext.store.freshness import audio_changed

_NOTHING = 1e-12  # The power of digital silence counts as this, which is -120 dB.
_SMOOTHING = np.full(3, 1 / 3)
_SNR_RANGE = (-20.0, 100.0)

# Sound is what lies this many times above the noise, and no more than 35 dB under the loud frames.
_ABOVE_NOISE, _UNDER_LOUD = 2.5, 10**-3.5
_MARGIN_FRAMES = 30
_SUSTAINED_FRAMES = 6  # A shorter sound is a click, and does not end a silence.

_ENOUGH_SOUND = 1.2  # Seconds. A single word may well keep to one spectrum.
_LAG_FRAMES = 4  # The nearest frame whose window does not overlap, so that noise is unrelated to it.
_HELD = 0.995  # A voice hardly ever holds a spectrum as exactly as a tone does.


@dataclass
class Examination:
    """What reading a recording showed.

    :param changed_fields: the fields that were extracted from other audio.
    :param error: why it cannot be read. Nothing else is set then.
    """

    measured: Measurements = field(default_factory=Measurements)
    faults: list[SampleFault] = field(default_factory=list)
    fingerprint: Fingerprint | None = None
    changed_fields: list[str] = field(default_factory=list)
    error: str = ""


def examine(clip: Clip, thresholds: Thresholds) -> Examination | None:
    """Read a clip's recording once. The result is None if it has none. It may be called from several threads."""
    if clip.cut is None or clip.duration is None or not clip.cut.has_recording:
        return None
    try:
        meter, contours, clipped = _read(clip.cut)
    except DataError as error:
        return Examination(error=str(error))
    measured = Measurements(peak=meter.peak, cancellation_db=meter.cancellation_db, clipped_percent=100 * clipped)
    _measure_sound(contours, measured)
    return Examination(
        measured,
        meter.faults(thresholds[Check.INTEGER_SCALE], thresholds[Check.CANCELLING_CHANNELS]),
        fingerprint(contours),
        [name for name, each in clip.declared.items() if each.extractor and audio_changed(clip.cut, name)],
    )


def _read(cut: Cut) -> tuple[FaultMeter, Contours, float]:
    """The last of the results is the share of samples that are clipped, in the worst channel of each block."""
    meter, contours = FaultMeter(), None
    clipped, length = 0.0, 0
    for block in read_blocks(cut):
        block = np.require(block, np.float32, "W")
        mono = mean_of_channels(block)
        meter.add(block, mono)
        contours = contours or ContourMeter(cut.sampling_rate)  # Only now is the rate known to be the audio's.
        contours.add(mono)
        clipped += block.shape[1] * max(kernels.clipped_share(np.ascontiguousarray(channel)) for channel in block)
        length += block.shape[1]
    if contours is None:
        raise DataError("The audio is empty.")
    return meter, contours.finish(), clipped / length


def _measure_sound(contours: Contours, measured: Measurements) -> None:
    """Measure the level, the noise, the silence at both ends and the likeness to speech."""
    power = np.convolve(contours.power, _SMOOTHING, "valid")
    ranked = np.sort(power)
    # Digital silence was added later, so it says nothing about the noise.
    ranked = ranked[np.searchsorted(ranked, _NOTHING) :]
    if not len(ranked):
        measured.level_db = _decibels(_NOTHING)
        return
    noise, loud = float(ranked[len(ranked) // 50]), float(ranked[-1 - len(ranked) // 100])
    measured.level_db = _decibels(_mean(ranked[np.searchsorted(ranked, loud * _UNDER_LOUD) :]))

    is_sound = power > max(noise * _ABOVE_NOISE, loud * _UNDER_LOUD)
    first, last = kernels.sustained_span(is_sound, _SUSTAINED_FRAMES)
    has_sound = first < last
    # The ratio is taken around the speech, so that a long silence does not lower it.
    around = power[max(first - _MARGIN_FRAMES, 0) : last + _MARGIN_FRAMES] if has_sound else power
    signal = _mean(around[around >= _NOTHING]) - noise
    measured.snr_db = min(max(_decibels(signal / noise), _SNR_RANGE[0]), _SNR_RANGE[1])
    if not has_sound:
        measured.speech_likeness = 0.0
        return
    measured.leading_silence = first * contours.shift
    measured.trailing_silence = (len(power) - last) * contours.shift
    if np.count_nonzero(is_sound) * contours.shift >= _ENOUGH_SOUND:
        measured.speech_likeness = kernels.speech_likeness(contours.spectra, _LAG_FRAMES, _HELD)


def _mean(values: np.ndarray) -> float:
    return float(values.sum()) / len(values)


def _decibels(power: float) -> float:
    return 10 * math.log10(max(power, _NOTHING))
