"""Getting checked mono audio, at the rates that models want, out of arrays and cuts."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from lhotse.utils import compute_num_samples

from lhotse_ext.errors import DataError

#: The longest cut that is read, in seconds. Four hours take 2.3 GB at Whisper's and SNAC's rates together.
MAX_DURATION = 4 * 3600

_BLOCK = 1 << 20  # Samples read at a time, so that a long file is never in memory at its own rate.
_MOST_CHANNELS = 64
# How far a file's length may be from its manifest's, in seconds. MP3 decoders disagree about the codec's delay.
_LENGTH_TOLERANCE = {"MP3": 0.15, "other": 0.025}
_UNKNOWN_SIZE = 0x7FFF0000  # Programs that write WAV to a pipe put a size above this in the header.


def to_mono(samples: Any) -> np.ndarray:
    """Float32 ``(samples,)``, the mean of the channels.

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
        samples = _mean_of(samples.T if channels_last else samples)
    samples = np.ascontiguousarray(samples, np.float32)
    if not np.isfinite(samples).all():
        raise DataError("The audio holds NaN or infinite samples. Convert it again from its source.")
    return samples


def resample(samples: np.ndarray, sampling_rate: int, target_rate: int) -> np.ndarray:
    """Mono float32 ``samples`` at ``target_rate``."""
    if not 0 < sampling_rate < math.inf:
        raise DataError(f"The sampling rate must be positive, not {sampling_rate}.")
    return _resample_blocks([samples], len(samples), sampling_rate, [target_rate])[target_rate]


def read_cut(cut: Cut, rates: Collection[int]) -> dict[int, np.ndarray]:
    """Decode ``cut`` once and give it as mono float32 at each of ``rates``.

    :raises DataError: the audio is missing, damaged, or not what the manifest describes.
    """
    if not cut.has_recording:
        raise DataError("The cut has no recording. Extraction needs audio.")
    if not 0 < cut.duration <= MAX_DURATION:
        raise DataError(
            f"The cut lasts {cut.duration:g} s, and must be above 0 and at most {MAX_DURATION} s. "
            "Split long recordings with cuts.cut_into_windows()."
        )
    path = _plain_file(cut)
    try:
        blocks = _blocks_by_lhotse(cut) if path is None else _blocks_of_file(path, cut)
        return _resample_blocks(blocks, cut.num_samples, cut.sampling_rate, rates)
    except (DataError, soundfile.LibsndfileError, OSError) as error:
        cause = (
            error if isinstance(error, DataError) else f"{_gist(error)} Replace the file or remove the cut."
        )
        raise DataError(f"{path}: {cause}" if path else str(cause)) from error


def _mean_of(channels: np.ndarray) -> np.ndarray:
    """Summed channel by channel, so that the result is the same in any memory layout."""
    if len(channels) == 1:
        return channels[0]
    total = channels[0].astype(np.float32)
    for channel in channels[1:]:
        total += channel
    return total / np.float32(len(channels))


def _resample_blocks(
    blocks: Iterable[np.ndarray], num_samples: int, sampling_rate: int, rates: Collection[int]
) -> dict[int, np.ndarray]:
    streams = {rate: soxr.ResampleStream(sampling_rate, rate, 1) for rate in rates if rate != sampling_rate}
    # Filled in place: joining blocks at the end would double the memory of a long recording.
    outputs = {
        rate: np.zeros(math.ceil(num_samples * rate / sampling_rate) + 1, np.float32) for rate in rates
    }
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


def _plain_file(cut: Cut) -> Path | None:
    """The one file that holds the cut's audio as it is, if there is such a file."""
    if not isinstance(cut, DataCut) or cut.recording.transforms or len(cut.recording.sources) != 1:
        return None
    source = cut.recording.sources[0]
    return Path(source.source) if source.type == "file" else None


def _blocks_of_file(path: Path, cut: DataCut) -> Iterator[np.ndarray]:
    """Lhotse would pad or trim a file that is up to half a second off its manifest. This refuses it."""
    path.stat()  # For a missing file, a clearer error than the decoder's.
    try:
        file = soundfile.SoundFile(path)
    except soundfile.LibsndfileError:
        if path.suffix.lower() in (".wav", ".flac"):
            raise
        yield from _blocks_by_lhotse(cut)
        return
    with file:
        if file.subtype == "OPUS" and file.samplerate != cut.sampling_rate:  # Lhotse resamples these.
            yield from _blocks_by_lhotse(cut)
            return
        tolerance = _LENGTH_TOLERANCE.get(file.format, _LENGTH_TOLERANCE["other"]) * file.samplerate
        _check_header(file, cut, tolerance)
        wanted = cut.channel if isinstance(cut.channel, list) else [cut.channel]
        columns = [i for i, channel in enumerate(cut.recording.sources[0].channels) if channel in wanted]
        if len(columns) != len(wanted):
            raise DataError(
                f"The cut asks for channel {cut.channel}, which its recording lacks. Mend the manifest."
            )
        if start := compute_num_samples(cut.start, file.samplerate):
            file.seek(min(start, file.frames))
        left = cut.num_samples
        while left and len(block := file.read(min(left, _BLOCK), "float32", always_2d=True)):
            left -= len(block)
            yield to_mono(_mean_of(block.T[columns]))
        if left > tolerance or left == cut.num_samples:
            raise DataError(
                f"The audio ends {left / file.samplerate:.3f} s before the cut does. "
                "Replace the file if it is truncated, or else shorten the cut."
            )


def _check_header(file: soundfile.SoundFile, cut: DataCut, tolerance: float) -> None:
    # libsndfile reads a truncated WAV or Ogg file without complaint, and says so only in its log.
    sizes = re.search(r"data\s*: (\d+) \(should be (\d+)\)", file.extra_info)
    if (
        sizes and int(sizes[2]) + 8 < int(sizes[1]) < _UNKNOWN_SIZE
    ) or "lacks an end-of-stream" in file.extra_info:
        raise DataError("The file is truncated: it ends before its header says. Copy or convert it again.")
    recording = cut.recording
    channels = len(recording.sources[0].channels)
    if (
        file.samplerate != recording.sampling_rate
        or file.channels < channels
        or abs(file.frames - recording.num_samples) > tolerance
    ):
        raise DataError(
            f"The file holds {file.frames} samples at {file.samplerate} Hz in {file.channels} channel(s), but the "
            f"manifest says {recording.num_samples} at {recording.sampling_rate} Hz in {channels}. "
            "If the file was replaced, run `lhotse-ext prepare` again."
        )


def _blocks_by_lhotse(cut: Cut) -> Iterator[np.ndarray]:
    try:
        samples = cut.load_audio()
    except MemoryError:
        raise
    except Exception as error:  # Lhotse's back ends raise anything from AssertionError to their own types.
        raise DataError(
            f"Lhotse cannot load the audio: {_gist(error)} Replace it or remove the cut."
        ) from error
    yield to_mono(_mean_of(samples)[: cut.num_samples])


def _gist(error: Exception) -> str:
    text = getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
    return " ".join(text.partition("[extra info]")[0].split())[:400].rstrip(".") + "."
