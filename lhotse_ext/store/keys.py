"""The key under which a cut's arrays are stored: a digest of everything that decides its samples.

A file is known by its path, size and modification time, so that finding what is left to do reads no audio. When
those change, :mod:`lhotse_ext.store.digests` tells whether the samples have changed too.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from lhotse.cut import Cut, MixedCut, PaddingCut
from lhotse.cut.data import DataCut

from lhotse_ext.store.rows import Row, local_file

#: A key's 24 hexadecimal digits as bytes, for arrays that hold the keys of a whole corpus.
KEY = np.dtype("S12")
_CHANGE_OF_FOLDER = re.compile(r"cd (?:'(?P<quoted>[^']+)'|(?P<bare>\S+)) && ")


def audio_key(cut: Cut | Row, folder: Path) -> str:
    """A key that changes with the cut's span, channels, transforms or file, but not with its id or text.

    :param cut: a cut, or the row of a plain one. Both give the same key.
    :param folder: the output folder. Audio inside it keeps its key when the folder moves.
    """
    audio = cut if isinstance(cut, dict) else _audio_of(cut)
    return _rendered_key(audio, folder) or _digest(_describe(audio, f"{folder}{os.sep}"))


def key_before_move(row: Row, folder: Path, new_path: str) -> str:
    """The key that a plain cut of one file had before that file was renamed to ``new_path``."""
    prefix = f"{folder}{os.sep}"
    described = _describe(row, prefix)
    ((_, file),) = described[0]
    file[:] = [file[0].removeprefix(prefix), *_describe_file(new_path, prefix)[1:]]
    return _digest(described)


def pack_keys(keys: Iterable[str]) -> np.ndarray:
    """Keys as an array of :data:`KEY`."""
    return np.frombuffer(bytearray.fromhex("".join(keys)), KEY)


def unpack_key(key: bytes) -> str:
    """The text of one element of such an array, from which NumPy has stripped any final zeros."""
    return key.ljust(KEY.itemsize, b"\0").hex()


def find_keys(keys: np.ndarray, sorted_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of ``keys`` are among ``sorted_keys``: their indices in the first array, and in the second."""
    places = np.searchsorted(sorted_keys, keys)
    inside = np.flatnonzero(places < len(sorted_keys))
    found = inside[sorted_keys[places[inside]] == keys[inside]]
    return found, places[found]


def needs_rendering(cut: Cut | Row) -> bool:
    """Lhotse cannot attach an array to the whole of a mixed or padded cut, so its audio is written as a file."""
    return not isinstance(cut, dict | DataCut)


def rendered_path(folder: Path, key: str) -> Path:
    """Where the audio of a mixed or padded cut is written."""
    return folder / "mixes" / key[:2] / f"{key}.wav"


def _audio_of(cut: Cut) -> Row:
    """The entries of a cut's row that describe its audio. ``to_dict`` would also copy all the others."""
    if isinstance(cut, MixedCut):
        return {"type": "MixedCut", "tracks": cut.tracks, "transforms": cut.transforms}
    if isinstance(cut, PaddingCut) or not cut.has_recording:
        return {"type": "PaddingCut", "duration": cut.duration, "rate": cut.has_recording and cut.sampling_rate}
    recording = {**vars(cut.recording), "sources": [vars(source) for source in cut.recording.sources]}
    span = {"start": cut.start, "duration": cut.duration, "channel": cut.channel}
    return {"type": type(cut).__name__, "recording": recording, **span}


def _rendered_key(audio: Row, folder: Path) -> str | None:
    """If the cut is what an earlier run made of a mixed or padded cut, the key of that one."""
    recording = audio.get("recording")
    if not recording or not recording["sources"] or recording.get("transforms"):
        return None
    source = recording["sources"][0]
    if source["type"] != "file" or "mixes" not in str(source["source"]):
        return None
    path = Path(source["source"])
    is_whole = (audio["start"], audio["duration"]) == (0, recording["duration"])
    return path.stem if is_whole and path == rendered_path(folder, path.stem) else None


def _describe(audio: Row, prefix: str) -> list[Any]:
    if audio["type"] == "MixedCut":
        tracks = [
            [_describe(_audio_of(each.cut), prefix), float(each.offset), each.snr, each.is_snr_reference, each.mute]
            for each in audio["tracks"]
        ]
        return [tracks, audio["transforms"] or []]
    if not (recording := audio.get("recording")):
        return [float(audio["duration"]), audio.get("rate", False)]
    return [
        [[each["channels"], _describe_source(each["type"], each["source"], prefix)] for each in recording["sources"]],
        recording["sampling_rate"],
        recording.get("transforms") or [],
        audio["channel"],
        float(audio["start"]),
        float(audio["duration"]),
    ]


def _describe_source(kind: str, source: Any, prefix: str) -> Any:
    if kind == "file":
        return _describe_file(source, prefix)
    if kind == "command":  # A Kaldi-style pipe depends on the files that it names.
        return [source, *(_describe_file(path, prefix) for path in _files_named_by(source))]
    if tar := local_file(kind, source):
        return [*_describe_file(tar, prefix), source.removeprefix(tar)]
    return source


def _files_named_by(command: str) -> list[str]:
    """The words of a shell command that are files. After ``cd FOLDER &&``, relative paths start from there."""
    words = [word.strip("'\"") for word in command.split()[1:]]
    if start := _CHANGE_OF_FOLDER.match(command):
        words = [os.path.join(start["quoted"] or start["bare"], word) for word in words]  # noqa: PTH118
    return list(filter(os.path.isfile, words))


def _describe_file(path: str, prefix: str) -> list[Any]:
    name = os.path.abspath(path)  # noqa: PTH100 (resolving links would cost a system call for each part)
    try:
        # The path as it was given: in ``link/../a.wav``, the name above may be that of another file.
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):  # Reading the audio will report it.
        return [name]
    return [name.removeprefix(prefix), status.st_size, status.st_mtime_ns]


def _digest(described: list[Any]) -> str:
    return hashlib.sha256(_ENCODER.encode(described).encode()).hexdigest()[:24]


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return value.tolist() if hasattr(value, "tolist") else value.to_dict()


_ENCODER = json.JSONEncoder(sort_keys=True, default=_plain)
