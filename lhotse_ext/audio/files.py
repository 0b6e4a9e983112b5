"""Opening audio files, and noticing those that are empty or cut short, mostly without decoding them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import soundfile

from lhotse_ext.errors import DataError

_UNKNOWN_LENGTH = 2**62
#: Encoders that write to a pipe cannot know the size, and declare about 2 or 4 GiB.
_STREAMED_SIZE = 0x7F000000
_SHORT_CHUNK = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb](.)", re.DOTALL)  # Layer III of MPEG 2.5, 2 and 1.
_MPEG1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MP3_SLACK = 4 * 1152  # Samples. A tag at the end can pass for a few frames.


class UnknownFormatError(DataError):
    """libsndfile cannot open the file, though another decoder might."""


class Header(NamedTuple):
    """What an audio file holds."""

    sampling_rate: int
    num_samples: int
    num_channels: int


class AudioFile(soundfile.SoundFile):
    """A file to read block by block, whatever the encoding of its name."""

    def __init__(self, path: str) -> None:
        super().__init__(path if os.name == "nt" else os.fsencode(path))

    def seekable(self) -> bool:
        """soundfile would otherwise seek after every read, which garbles the next frames of an MP3 file."""
        return False


def read_header(path: str) -> Header:
    """:raises DataError: the file is missing, empty, truncated or not audio."""
    try:
        # soundfile opens one file at a time, under a lock. This read does the waiting outside it.
        with Path(path).open("rb", buffering=0) as file:
            start = file.read(64)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}. Restore the file, or its permissions.") from error
    if not start:
        raise DataError(f"{path} is empty (0 bytes). Replace the file.")
    if start.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not audio. Run 'git lfs pull'.")
    try:
        with AudioFile(path) as audio:
            if audio.frames >= _UNKNOWN_LENGTH:
                raise DataError(f"{path} does not state its length: it is truncated or was streamed. Encode it again.")
            if audio.frames == 0:
                raise DataError(f"{path} is empty (no samples). Replace the file.")
            if not (length := _true_length(audio, path)):
                raise DataError(f"{path} is truncated: it ends before its header says it does. Copy it again.")
            return Header(audio.samplerate, length, audio.channels)
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: a .raw file has no header.
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise UnknownFormatError(
            f"{path} is not readable audio ({cause}). Convert it to WAV, FLAC, MP3 or Ogg."
        ) from error


def _true_length(audio: AudioFile, path: str) -> int | None:
    """The number of samples, or None if the file's end is missing, which libsndfile says only in its log."""
    if audio.format == "OGG":
        log = audio.extra_info
        return None if "lacks an end-of-stream" in log and "Junk after the last page" in log else audio.frames
    if audio.format not in ("FLAC", "MP3"):
        sizes = _SHORT_CHUNK.search(audio.extra_info)
        return None if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED_SIZE else audio.frames
    if audio.format == "MP3" and not _states_length(path):
        return _untagged_length(audio, path)
    try:
        audio.seek(audio.frames - 1)
        return audio.frames if len(audio.read(1)) else None
    except soundfile.SoundFileError:
        return None


def _untagged_length(audio: AudioFile, path: str) -> int:
    """Without the tag, libsndfile estimates an MP3 file's length from its first frame, and never reads past that."""
    counted = _count_samples(path, audio.samplerate)
    if counted > audio.frames + _MP3_SLACK:
        raise DataError(
            f"{path} has a variable bit rate but does not state its length, so only its start would be read. "
            "Add the length with `ffmpeg -i IN.mp3 -c copy OUT.mp3`."
        )
    length = 0  # Reading stops at the last frame: the decoder fails on much junk after it.
    while length < counted and (decoded := len(audio.read(min(counted - length, 1 << 18), "int16"))):
        length += decoded
    return length


def _count_samples(mp3: str, rate: int) -> int:
    """The samples in all the frames, from their headers."""
    content, position, frames = Path(mp3).read_bytes(), _audio_start(mp3), 0
    kilobits, samples = (_MPEG1_KBITS, 1152) if rate >= 32000 else (_MPEG2_KBITS, 576)
    while header := _MP3_SYNC.search(content, position):
        index, padding = header[1][0] >> 4, header[1][0] >> 1 & 1
        size = samples * 125 * kilobits[index] // rate
        position, frames = header.start() + max(size + padding, 1), frames + bool(size)
    return frames * samples


def _states_length(mp3: str) -> bool:
    """Whether an MP3 file's first frame holds the tag that gives its length."""
    with Path(mp3).open("rb") as file:
        file.seek(_audio_start(mp3))
        return bool(re.search(b"Xing|Info", file.read(64)))


def _audio_start(mp3: str) -> int:
    """The offset after the ID3 tag, whose size is in four bytes of seven bits each."""
    with Path(mp3).open("rb") as file:
        start = file.read(10)
    return 10 + sum(byte << 7 * i for i, byte in enumerate(reversed(start[6:]))) if start[:3] == b"ID3" else 0
