"""The key under which a cut's arrays are stored: a digest of everything that decides its samples."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from lhotse.cut import Cut, MixedCut, MonoCut, PaddingCut


def audio_key(cut: Cut, folder: Path) -> str:
    """Changes with the cut's span, channels, transforms or file, but not with its id, text or place in a corpus.

    A file is known by its path, size and modification time, so that finding what is left to do reads no audio.

    :param folder: the output folder. Audio inside it keeps its key when the folder moves.
    """
    if _is_rendered(cut, folder):
        return Path(cut.recording.sources[0].source).stem
    described = json.dumps(_describe(cut, f"{folder}{os.sep}"), sort_keys=True, default=_plain)
    return hashlib.sha256(described.encode()).hexdigest()[:24]


def rendered_path(folder: Path, key: str) -> Path:
    """Where the audio of a mixed or padded cut is written."""
    return folder / "mixes" / key[:2] / f"{key}.wav"


def _is_rendered(cut: Cut, folder: Path) -> bool:
    """Whether ``cut`` is what an earlier run made of a mixed or padded cut."""
    if not isinstance(cut, MonoCut) or not cut.has_recording or cut.recording.transforms:
        return False
    source = cut.recording.sources[0]
    if source.type != "file" or (cut.start, cut.duration) != (0, cut.recording.duration):
        return False
    return "mixes" in str(source.source) and Path(source.source) == rendered_path(folder, Path(source.source).stem)


def _describe(cut: Cut, prefix: str) -> list[Any]:
    if isinstance(cut, MixedCut):
        tracks = [
            [_describe(track.cut, prefix), float(track.offset), track.snr, track.is_snr_reference, track.mute]
            for track in cut.tracks
        ]
        return [tracks, cut.transforms or []]
    if isinstance(cut, PaddingCut) or not cut.has_recording:
        return [float(cut.duration), cut.has_recording and cut.sampling_rate]
    recording = cut.recording
    return [
        [[source.channels, _source(source.type, source.source, prefix)] for source in recording.sources],
        recording.sampling_rate,
        recording.transforms or [],
        cut.channel,
        float(cut.start),
        float(cut.duration),
    ]


def _source(kind: str, source: Any, prefix: str) -> Any:
    if kind == "command":  # A Kaldi-style pipe, which depends on the files that it names.
        words = [word.strip("'\"") for word in source.split()[1:]]
        return [source, *(_source("file", word, prefix) for word in words if os.path.isfile(word))]  # noqa: PTH113
    if kind != "file":
        return source
    path = os.path.abspath(source)  # noqa: PTH100 (resolving links would cost a system call for each part)
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:  # Reading the audio will report it.
        return [path]
    return [path.removeprefix(prefix), status.st_size, status.st_mtime_ns]


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return value.tolist() if hasattr(value, "tolist") else value.to_dict()
