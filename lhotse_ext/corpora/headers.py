"""Reading audio files' headers, and noticing files that are empty or cut short without decoding them."""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import soundfile
from tqdm import tqdm

_THREADS = 8  # They wait for the disk or the network, so more than the cores is right.
_FILES_PER_TASK = 128
_UNKNOWN_LENGTH = 2**62
#: Encoders that write to a pipe cannot know the size, and declare about 2 or 4 GiB.
_STREAMED_SIZE = 0x7F000000
_SHORT_CHUNK = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")


class Header(NamedTuple):
    """What an audio file holds."""

    sampling_rate: int
    num_samples: int
    num_channels: int


def read_headers(paths: Iterable[str]) -> dict[str, Header | str]:
    """Each file's header, or else a sentence on why it is unusable."""
    unique = list(dict.fromkeys(paths))
    tasks = [unique[i : i + _FILES_PER_TASK] for i in range(0, len(unique), _FILES_PER_TASK)]
    headers: dict[str, Header | str] = {}
    progress = tqdm(total=len(unique), desc="Reading audio headers", unit="file", delay=2, disable=None)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for found in pool.map(lambda task: {path: _read_header(path) for path in task}, tasks):
            headers |= found
            progress.update(len(found))
    finally:
        pool.shutdown(cancel_futures=True)
        progress.close()
    return headers


def _read_header(path: str) -> Header | str:
    try:
        # soundfile opens one file at a time, under a lock. This read does the waiting outside it.
        with Path(path).open("rb", buffering=0) as file:
            start = file.read(64)
    except OSError as error:
        return f"cannot read {path}: {error.strerror}. Restore the file, or its permissions."
    if not start:
        return f"{path} is empty (0 bytes). Replace the file."
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not audio. Run 'git lfs pull'."
    try:
        with soundfile.SoundFile(path if os.name == "nt" else os.fsencode(path)) as audio:
            if audio.frames >= _UNKNOWN_LENGTH:
                return f"{path} does not state its length: it is truncated or was streamed. Encode it again."
            if audio.frames == 0:
                return f"{path} is empty (no samples). Replace the file."
            length = _true_length(audio, path)
            if not length:
                return f"{path} is truncated: it ends before its header says it does. Copy it again."
            return Header(audio.samplerate, length, audio.channels)
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: a .raw file has no header.
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        return f"{path} is not readable audio ({cause}). Convert it to WAV, FLAC, MP3 or Ogg."


def _true_length(audio: soundfile.SoundFile, path: str) -> int | None:
    """The number of samples, or None if the file's end is missing."""
    if audio.format == "OGG":
        log = audio.extra_info
        return None if "lacks an end-of-stream" in log and "Junk after the last page" in log else audio.frames
    if audio.format not in ("FLAC", "MP3"):
        sizes = _SHORT_CHUNK.search(audio.extra_info)
        return None if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED_SIZE else audio.frames
    try:
        audio.seek(audio.frames - 1)
        if len(audio.read(1)):
            return audio.frames
    except soundfile.SoundFileError:
        if audio.format == "FLAC":
            return None
    if audio.format == "FLAC" or _states_length(path):
        return None
    return len(soundfile.read(path, dtype="int16")[0])  # The length was an estimate from the file's size.


def _states_length(mp3: str) -> bool:
    """Whether an MP3 file's first frame holds the tag that gives its length."""
    with Path(mp3).open("rb") as file:
        start = file.read(10)
        if start.startswith(b"ID3"):  # Its size is in four bytes of seven bits each.
            file.seek(10 + sum(byte << 7 * i for i, byte in enumerate(reversed(start[6:]))))
        return bool(re.search(b"Xing|Info", file.read(64)))
