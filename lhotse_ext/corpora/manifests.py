"""Lhotse's own files: cuts and Shar are passed through, recordings and supervisions are joined into cuts."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lhotse import CutSet, MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.cut import Cut

from lhotse_ext.corpora.corpus import Corpus
from lhotse_ext.corpora.entries import fit_segment
from lhotse_ext.corpora.headers import Header, read_headers
from lhotse_ext.corpora.jsonrows import json_values
from lhotse_ext.corpora.lines import read_lines
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.errors import DataError, Rejection

#: Far above a table's limit: one line may hold all the supervisions and word times of a long recording.
MAX_MANIFEST_LINE_BYTES = 64 * 1024 * 1024
SHARD = re.compile(r"([^.]+)\.\d+\.(jsonl|jsonl\.gz|tar)")

#: What Lhotse raises for an object that is not the manifest it expects.
MALFORMED = (AssertionError, AttributeError, LookupError, TypeError, ValueError)


def manifest_kind(path: Path) -> Literal["cuts", "recordings", "supervisions"] | None:
    """Which Lhotse manifest a file is, going by its first object; None if it is something else."""
    if not re.search(r"\.jsonl?(\.gz)?$", path.name, re.IGNORECASE):
        return None
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            start = file.read(65536)
            if start.lstrip().startswith(b'{"') and b"\n" not in start:
                start += file.readline(MAX_MANIFEST_LINE_BYTES)
        first = json.JSONDecoder().raw_decode(start.decode("utf-8-sig", "replace").lstrip("[ \r\n\t"))[0]
    except (OSError, EOFError, zlib.error, ValueError, RecursionError):
        return None  # The table reader will say what is wrong with it.
    if not isinstance(first, dict):
        return None
    if str(first.get("type")).endswith("Cut") and "id" in first:
        return "cuts"
    if {"sources", "sampling_rate"} <= first.keys():
        return "recordings"
    is_supervision = {"id", "recording_id", "start", "duration"} <= first.keys()
    return (
        "supervisions"
        if is_supervision and first.keys() <= SupervisionSegment.__annotations__.keys()
        else None
    )


def open_cuts(path: Path) -> CutSet:
    """Open a cut manifest, lazily if it is JSON Lines."""
    try:
        return CutSet.from_file(path.absolute())
    except (*MALFORMED, OSError, EOFError) as error:
        raise DataError(
            f"Lhotse cannot read the cuts in {path} ({error!r}). Write the manifest again."
        ) from None


def open_shar(folder: Path) -> CutSet:
    """Open a Lhotse Shar folder lazily, ignoring any file in it that is not a shard."""
    fields: dict[str, list[Path]] = {}
    for path in sorted(folder.resolve().iterdir()):
        if shard := SHARD.fullmatch(path.name):
            fields.setdefault(shard[1], []).append(path)
    for field, shards in fields.items():
        if len(shards) != len(fields["cuts"]):
            raise DataError(
                f"{folder} has {len(fields['cuts'])} shards of cuts but {len(shards)} of {field}. "
                "Restore the missing files."
            )
    return CutSet.from_shar(fields=fields)


def join_manifests(recordings: Path, supervisions: Path | None, options: CorpusOptions, part: str) -> Corpus:
    """Make a cut of each supervision, with its id; without supervisions, a cut of each recording."""
    rejected: list[Rejection] = []
    listed = list(_objects(recordings, Recording, options, rejected))
    usable = _check_audio(listed, AudioFinder(recordings.parent, options.audio_dir))
    cuts: list[Cut] = []
    supervised = set()
    for place, segment in (
        _objects(supervisions, SupervisionSegment, options, rejected) if supervisions else ()
    ):
        supervised.add(segment.recording_id)
        absent = f"its recording {segment.recording_id!r} is not in {recordings}. Add it there."
        try:
            cuts.append(_cut_of(segment, usable.get(segment.recording_id, absent)))
        except DataError as error:
            rejected.append(Rejection(segment.id, f"{place}: {error}"))
        except MALFORMED as error:
            rejected.append(
                Rejection(segment.id, f"{place}: a value has the wrong type ({error}). Correct it.")
            )
    for place, recording in listed:
        checked = usable[recording.id]
        if supervisions and recording.id not in supervised:
            rejected.append(
                Rejection(recording.id, f"{place}: it has no supervision. Add one to {supervisions}.")
            )
        elif not supervisions and isinstance(checked, str):
            rejected.append(Rejection(recording.id, f"{place}: {checked}"))
        elif not supervisions:
            cuts.append(recording.to_cut())
    return Corpus({part: CutSet(cuts)} if cuts else {}, [replace(r, part=part or None) for r in rejected])


def _objects(
    path: Path, kind: Any, options: CorpusOptions, rejected: list[Rejection]
) -> Iterator[tuple[str, Any]]:
    """The place and manifest of each sound line. The other lines are added to ``rejected``."""
    lines = read_lines(path, options.encoding, max_line=MAX_MANIFEST_LINE_BYTES)
    seen: dict[str, int] = {}
    for number, value in json_values(path, lines, json.JSONDecoder()):
        place = f"{path}, line {number}"
        name = str(value["id"]) if isinstance(value, dict) and "id" in value else f"{path.name}:{number}"
        if isinstance(value, ValueError):
            rejected.append(Rejection(name, f"{place}: {value}"))
        elif name in seen:
            rejected.append(
                Rejection(name, f"{place}: the id is already used on line {seen[name]}. Remove one.")
            )
        else:
            try:
                manifest = kind.from_dict(value)
            except MALFORMED as error:
                rejected.append(Rejection(name, f"{place}: not a {kind.__name__} ({error!r}). Correct it."))
                continue
            seen[name] = number
            yield place, manifest


def _check_audio(listed: list[tuple[str, Recording]], finder: AudioFinder) -> dict[str, Recording | str]:
    """Make the recordings' paths absolute. One whose audio is unusable becomes a sentence on why."""
    files = [(recording, s) for _, recording in listed for s in recording.sources if s.type == "file"]
    paths = {source.source: finder.find(source.source) for _, source in files}
    headers = read_headers(filter(None, paths.values()))
    checked: dict[str, Recording | str] = {recording.id: recording for _, recording in listed}
    for recording, source in files:
        path = paths[source.source]
        header: Header | str = headers[path] if path else finder.explain_missing(source.source)
        if isinstance(header, str):
            checked[recording.id] = header
        source.source = path or source.source
    return checked


def _cut_of(segment: SupervisionSegment, recording: Recording | str) -> Cut:
    if isinstance(recording, str):
        raise DataError(recording)
    channels = segment.channel if isinstance(segment.channel, list) else [segment.channel]
    if not set(channels) <= set(recording.channel_ids):
        raise DataError(f"its recording has channels {recording.channel_ids}, not {channels}. Correct them.")
    duration = fit_segment(segment.start, segment.duration, recording)
    kind, channel = (MonoCut, channels[0]) if len(channels) == 1 else (MultiCut, channels)
    # In a cut, a supervision's times count from the cut's start.
    supervision = replace(segment, start=0.0, duration=duration, channel=channel)
    return kind(segment.id, segment.start, duration, channel, supervisions=[supervision], recording=recording)
