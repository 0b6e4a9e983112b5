"""What readers say about each row of a corpus, and the cut that it stands for."""

from dataclasses import dataclass, field
from typing import Any

from lhotse_ext.audio.files import Header
from lhotse_ext.errors import DataError

#: Seconds by which a segment may pass its file's end, because times are rounded.
END_TOLERANCE = 0.05

#: A cut as a line of a manifest holds it. Building a ``Cut`` and dumping it would take ten times as long.
CutRow = dict[str, Any]


@dataclass(slots=True)
class Clip:
    """An audio file, or a stretch of it, and what is said there."""

    #: The file's absolute path. A clip that has no audio has an empty path, and must have a duration.
    path: str
    file_id: str
    text: str | None = None
    speaker: str | None = None
    language: str | None = None
    gender: str | None = None
    start: float = 0.0
    #: In seconds; None for the rest of the file.
    duration: float | None = None
    #: What a table without start times gives as the whole file's duration.
    listed_duration: float | None = None
    #: The audio's header, if the reader knows it. Otherwise it is read from ``path``.
    header: Header | None = None
    #: How Lhotse is to open ``path``: as a ``file``, a ``url`` or a ``command``.
    source_type: str = "file"
    #: JSON values for ``cut.custom``.
    custom: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Entry:
    """One row of a corpus. Its clips are kept or rejected together."""

    id: str
    #: The file and line to name in a rejection.
    place: str
    #: The clips by side: ``source`` and ``target``, or only ``""``.
    clips: dict[str, Clip]
    split: str = ""
    #: Why the row is rejected, with the remedy. Unlike a bare rejection, it accounts for the clips' audio files.
    problem: str | None = None


@dataclass(slots=True)
class ReadyCut:
    """A row that Lhotse's own manifests describe, and that is passed on as it is."""

    row: CutRow
    #: The file and line to name in a rejection.
    place: str
    #: The audio files that must be sound.
    files: list[str]


def cut_row(cut_id: str, clip: Clip, header: Header | None) -> CutRow:
    """The cut for a clip, with one supervision. ``header`` is None if the clip has no audio.

    :raises DataError: if the clip is empty or lies outside its audio.
    """
    channels = list(range(header.num_channels)) if header else [0]
    channel, kind = (0, "MonoCut") if len(channels) == 1 else (channels, "MultiCut")
    duration = clip.duration
    if header:
        seconds = header.num_samples / header.sampling_rate
        duration = fit_segment(clip.start, clip.duration, seconds, header.sampling_rate)
    supervision = {"id": cut_id, "recording_id": clip.file_id, "start": 0.0, "duration": duration, "channel": channel}
    labels = ("text", clip.text), ("language", clip.language), ("speaker", clip.speaker), ("gender", clip.gender)
    for name, label in labels:
        if label is not None:
            supervision[name] = label
    row = {"id": cut_id, "start": clip.start, "duration": duration, "channel": channel, "supervisions": [supervision]}
    if header:
        row["recording"] = {
            "id": clip.file_id,
            "sources": [{"type": clip.source_type, "channels": channels, "source": clip.path}],
            "sampling_rate": header.sampling_rate,
            "num_samples": header.num_samples,
            "duration": seconds,
            "channel_ids": channels,
        }
    if clip.custom:
        row["custom"] = clip.custom
    row["type"] = kind
    return row


def fit_segment(start: float, duration: float | None, audio_seconds: float, sampling_rate: int) -> float:
    """The duration of a segment, without the rounding that takes it past the end of its audio.

    :raises DataError: if the segment is empty or lies outside the audio.
    """
    rest = round(audio_seconds - start, 9) if start else audio_seconds
    duration = rest if duration is None else duration
    if not (0 <= start < audio_seconds and duration <= rest + END_TOLERANCE):
        raise DataError(
            f"the segment from {start:g} to {start + max(duration, 0):g} s is not inside its "
            f"{audio_seconds:g} s of audio. Give the times in seconds."
        )
    if min(duration, rest) * sampling_rate < 1:
        raise DataError(f"the segment at {start:g} s lasts {duration:g} s. Make it end after it starts.")
    return min(duration, rest)
