"""The key under which a cut's arrays are stored: a digest of everything that decides its samples."""

import hashlib
import json
import os
from typing import Any

from lhotse.cut import Cut, MixedCut, PaddingCut


def audio_key(cut: Cut) -> str:
    """Changes with the cut's span, channels, transforms or file, but not with its id, text or place in a corpus.

    A file is known by its path, size and modification time, so that finding what is left to do reads no audio.
    """
    return hashlib.sha256(json.dumps(_describe(cut), sort_keys=True, default=_plain).encode()).hexdigest()[
        :24
    ]


def _describe(cut: Cut) -> list[Any]:
    if isinstance(cut, MixedCut):
        tracks = [
            [_describe(track.cut), float(track.offset), track.snr, track.is_snr_reference, track.mute]
            for track in cut.tracks
        ]
        return [tracks, cut.transforms or []]
    if isinstance(cut, PaddingCut) or not cut.has_recording:
        return [float(cut.duration), cut.has_recording and cut.sampling_rate]
    recording = cut.recording
    return [
        [[source.channels, _source(source.type, source.source)] for source in recording.sources],
        recording.sampling_rate,
        recording.transforms or [],
        cut.channel,
        float(cut.start),
        float(cut.duration),
    ]


def _source(kind: str, source: Any) -> Any:
    if kind != "file":
        return source
    path = os.path.abspath(source)  # noqa: PTH100 (resolving links would cost a system call for each part)
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:  # Reading the audio will report it.
        return [path]
    return [path, status.st_size, status.st_mtime_ns]


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return value.tolist() if hasattr(value, "tolist") else value.to_dict()
