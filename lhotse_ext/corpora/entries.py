"""From what a table or a folder says about each clip to cuts, checked against the audio files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from lhotse import AudioSource, CutSet, MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.cut import Cut

from lhotse_ext.audio.probing import Header, read_headers
from lhotse_ext.corpora.corpus import Corpus
from lhotse_ext.errors import DataError, Rejection
from lhotse_ext.store.parts import part_name

#: Seconds by which a segment may pass its file's end, because times are rounded.
END_TOLERANCE = 0.05

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Clip:
    """An audio file, or a stretch of it, and what is said there."""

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


@dataclass(slots=True)
class Entry:
    """One row of a corpus. Its clips are kept or rejected together."""

    id: str
    #: The file and line to name in a rejection.
    place: str
    #: By side: ``source`` and ``target``, or only ``""``.
    clips: dict[str, Clip]
    split: str = ""


def build_corpus(entries: Sequence[Entry | Rejection]) -> Corpus:
    """Read the audio headers and make the cuts, keeping the order of the entries."""
    sound = [entry for entry in entries if isinstance(entry, Entry)]
    headers = read_headers(clip.path for entry in sound for clip in entry.clips.values())
    parts: dict[str, list[Cut]] = {}
    places: dict[tuple[str, str], str] = {}
    rejected = []
    for entry in entries:
        if isinstance(entry, Rejection):
            rejected.append(entry)
            continue
        try:
            if earlier := places.get((entry.split, entry.id)):
                raise DataError(f"the id is already used at {earlier}. Remove one, or give each its own id.")
            cuts = {side: _make_cut(entry.id, clip, headers[clip.path]) for side, clip in entry.clips.items()}
        except DataError as error:
            rejected.append(Rejection(entry.id, f"{entry.place}: {error}", entry.split or None))
            continue
        places[entry.split, entry.id] = entry.place
        for side, cut in cuts.items():
            parts.setdefault(part_name(entry.split, side), []).append(cut)
    _warn_of_durations(sound, headers)
    return Corpus({name: CutSet(cuts) for name, cuts in parts.items()}, rejected)


def fit_segment(start: float, duration: float | None, recording: Recording) -> float:
    """The duration of a segment, without the rounding that takes it past the recording's end.

    :raises DataError: if the segment is empty or lies outside the recording.
    """
    rest = round(recording.duration - start, 9) if start else recording.duration
    duration = rest if duration is None else duration
    if not (0 <= start < recording.duration and duration <= rest + END_TOLERANCE):
        raise DataError(
            f"the segment from {start:g} to {start + max(duration, 0):g} s is not inside its "
            f"{recording.duration:g} s of audio. Give the times in seconds."
        )
    if min(duration, rest) * recording.sampling_rate < 1:
        raise DataError(f"the segment at {start:g} s lasts {duration:g} s. Make it end after it starts.")
    return min(duration, rest)


def _warn_of_durations(entries: list[Entry], headers: dict[str, Header | str]) -> None:
    """Point out the first clip that is far from its listed duration: the row may mean only a part of it."""
    for entry in entries:
        for clip in entry.clips.values():
            header = headers[clip.path]
            if clip.listed_duration is not None and isinstance(header, Header):
                actual = header.num_samples / header.sampling_rate
                if abs(actual - clip.listed_duration) > 0.5:
                    _log.warning(
                        f"{entry.place}: the duration is {clip.listed_duration:g}, but the file lasts "
                        f"{actual:g} s. Whole files are used; to use parts, add an offset column."
                    )
                    return


def _make_cut(cut_id: str, clip: Clip, header: Header | str) -> Cut:
    if isinstance(header, str):
        raise DataError(header)
    channels = list(range(header.num_channels))
    recording = Recording(
        id=clip.file_id,
        sources=[AudioSource(type="file", channels=channels, source=clip.path)],
        sampling_rate=header.sampling_rate,
        num_samples=header.num_samples,
        duration=header.num_samples / header.sampling_rate,
    )
    duration = fit_segment(clip.start, clip.duration, recording)
    kind, channel = (MonoCut, 0) if len(channels) == 1 else (MultiCut, channels)
    supervision = SupervisionSegment(
        id=cut_id,
        recording_id=recording.id,
        start=0.0,
        duration=duration,
        channel=channel,
        text=clip.text,
        speaker=clip.speaker,
        language=clip.language,
        gender=clip.gender,
    )
    return kind(cut_id, clip.start, duration, channel, supervisions=[supervision], recording=recording)
