"""Getting checked mono audio, at the rates that models want, out of arrays and cuts."""

from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import soundfile
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from lhotse.utils import compute_num_samples

from lhotse_ext.audio.files import AudioFile, Header, UnknownFormatError, read_header
from lhotse_ext.audio.samples import mean_of_channels, resample, resample_blocks, to_mono
from lhotse_ext.errors import ConfigError, DataError

__all__ = ["MAX_DURATION", "read_cut", "resample", "to_mono"]

#: The longest cut that is read, in seconds. Four hours take 2.3 GB at Whisper's and SNAC's rates together.
MAX_DURATION = 4 * 3600

_BLOCK = 1 << 20  # Samples read at a time, so that a long file is never in memory at its own rate.
# How far a file's length may be from its manifest's, in seconds. MP3 decoders disagree about the codec's delay.
_TOLERANCE, _MP3_TOLERANCE = 0.025, 0.15
_MP3_RUN_IN = 16384  # Samples decoded and thrown away after a seek: a frame borrows bits from earlier ones.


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
    return resample_blocks(_blocks(cut), cut.num_samples, cut.sampling_rate, rates)


def _blocks(cut: Cut) -> Iterator[np.ndarray]:
    """From the file itself if one holds the cut's audio as it is, else from Lhotse."""
    sources = cut.recording.sources if isinstance(cut, DataCut) and not cut.recording.transforms else []
    if len(sources) != 1 or sources[0].type != "file":
        return _blocks_by_lhotse(cut)
    path = str(sources[0].source)
    try:
        header = _header(path, _version(path))
    except UnknownFormatError:
        if path.lower().endswith((".wav", ".flac")):
            raise
        return _blocks_by_lhotse(cut)
    if path.lower().endswith(".opus") and header.sampling_rate != cut.sampling_rate:  # Lhotse resamples these.
        return _blocks_by_lhotse(cut)
    return _blocks_of_file(path, header, cut)


@lru_cache(64)
def _header(path: str, version: object) -> Header:
    """Remembered, as checking a long MP3 file for each of its cuts would take longer than reading them."""
    return read_header(path)


def _version(path: str) -> object:
    try:
        status = Path(path).stat()
    except OSError:  # Reading the header will say so.
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _blocks_of_file(path: str, header: Header, cut: DataCut) -> Iterator[np.ndarray]:
    """Lhotse would pad or trim a file that is up to half a second off its manifest. This refuses it."""
    try:
        with AudioFile(path) as file:
            is_mp3 = file.format == "MP3"
            tolerance = (_MP3_TOLERANCE if is_mp3 else _TOLERANCE) * header.sampling_rate
            columns = _check_manifest(cut, header, tolerance)
            start = min(compute_num_samples(cut.start, header.sampling_rate), header.num_samples)
            run_in = min(start, _MP3_RUN_IN) if is_mp3 else 0
            if start > run_in:
                file.seek(start - run_in)
            file.read(run_in)
            left = cut.num_samples
            while left and len(block := file.read(min(left, _BLOCK), "float32", always_2d=True)):
                left -= len(block)
                yield to_mono(mean_of_channels(block.T[columns]))
        if left > tolerance or left == cut.num_samples:
            raise DataError(
                f"The audio ends {left / header.sampling_rate:.3f} s before the cut does. "
                "Replace the file if it is damaged, or else shorten the cut."
            )
    except DataError as error:
        raise DataError(f"{path}: {error}") from error
    except soundfile.LibsndfileError as error:
        raise DataError(f"{path}: {_gist(error)} Replace the file or remove the cut.") from error


def _check_manifest(cut: DataCut, header: Header, tolerance: float) -> list[int]:
    """The file's channels that the cut wants, if the file is what the manifest describes."""
    recording, channels = cut.recording, cut.recording.sources[0].channels
    if (
        header.sampling_rate != recording.sampling_rate
        or header.num_channels < len(channels)
        or abs(header.num_samples - recording.num_samples) > tolerance
    ):
        raise DataError(
            f"The file holds {header.num_samples} samples at {header.sampling_rate} Hz in {header.num_channels} "
            f"channel(s), but the manifest says {recording.num_samples} at {recording.sampling_rate} Hz in "
            f"{len(channels)}. If the file was replaced, run `lhotse-ext prepare` again."
        )
    wanted = cut.channel if isinstance(cut.channel, list) else [cut.channel]
    if not set(wanted) <= set(channels):
        raise DataError(f"The cut asks for channel {cut.channel}, which its recording lacks. Mend the manifest.")
    return [i for i, channel in enumerate(channels) if channel in wanted]


def _blocks_by_lhotse(cut: Cut) -> Iterator[np.ndarray]:
    try:
        samples = cut.load_audio()
    except MemoryError:
        raise
    except ImportError as error:  # Lhotse's resampling and augmentation need torchaudio or scipy.
        raise ConfigError(f"Lhotse needs another package to load cut {cut.id!r}: {_gist(error)} Install it.") from error
    except Exception as error:  # Lhotse's back ends raise anything from AssertionError to their own types.
        raise DataError(f"Lhotse cannot load the audio: {_gist(error)} Replace it or remove the cut.") from error
    yield to_mono(mean_of_channels(samples)[: cut.num_samples])


def _gist(error: Exception) -> str:
    text = getattr(error, "error_string", None) or str(error)
    return " ".join(text.partition("[extra info]")[0].split())[:400].rstrip(".") + "."
