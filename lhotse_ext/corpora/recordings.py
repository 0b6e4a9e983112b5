"""Joining Lhotse's recording and supervision manifests into cuts."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from lhotse import CutSet, MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.cut import Cut

from lhotse_ext.audio.probing import read_headers
from lhotse_ext.corpora.corpus import Corpus
from lhotse_ext.corpora.entries import fit_segment
from lhotse_ext.corpora.lines import read_lines
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.tables.jsonrows import json_values
from lhotse_ext.errors import DataError, Rejection
from lhotse_ext.store.manifests import MALFORMED, MAX_MANIFEST_LINE_BYTES

_log = logging.getLogger(__name__)
#: Lhotse may read other formats through programs of its own, so only these are checked here.
_CHECKED_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus")

#: Manifests by id, each with its file and line.
Listing = dict[str, tuple[str, Any]]


def join_manifests(recordings: Path, supervisions: Path | None, options: CorpusOptions, part: str) -> Corpus:
    """Make a cut of each supervision, with its id; without supervisions, a cut of each recording."""
    listed, rejected = _read_manifest(recordings, Recording, options.encoding)
    faults = _check_audio(listed, AudioFinder(recordings.parent, options.audio_dir))
    if supervisions:
        segments, unread = _read_manifest(supervisions, SupervisionSegment, options.encoding)
        supervised = {str(segment.recording_id) for _, segment in segments.values()}
        rejected += unread + [
            Rejection(name, f"{place}: it has no supervision. Add one to {supervisions}.")
            for name, (place, _) in listed.items()
            if name not in supervised
        ]
    else:
        _log.warning(f"{recordings} has no supervisions of the same name beside it, so the cuts get no text.")
        segments = {name: (place, _whole(recording)) for name, (place, recording) in listed.items()}

    cuts = []
    for name, (place, segment) in segments.items():
        try:
            if segment.recording_id not in listed:
                raise DataError(f"its recording {segment.recording_id!r} is not in {recordings}. Add it.")
            if fault := faults.get(segment.recording_id):
                raise DataError(fault)
            cuts.append(_cut_of(segment, listed[segment.recording_id][1]))
        except DataError as error:
            rejected.append(Rejection(name, f"{place}: {error}"))
        except MALFORMED as error:
            rejected.append(Rejection(name, f"{place}: a value has the wrong type ({error}). Correct it."))
    return Corpus({part: CutSet(cuts)} if cuts else {}, [replace(r, part=part or None) for r in rejected])


def _read_manifest(path: Path, kind: Any, encoding: str | None) -> tuple[Listing, list[Rejection]]:
    lines = list(read_lines(path, encoding, max_line=MAX_MANIFEST_LINE_BYTES))
    listing: Listing = {}
    rejected = []
    for number, value in json_values(path, lines, json.JSONDecoder()):
        place, problem = f"{path}, line {number}", None
        name = str(value["id"]) if isinstance(value, dict) and "id" in value else f"{path.name}:{number}"
        if isinstance(value, ValueError):
            problem = str(value)
        elif name in listing:
            problem = f"the id is already used at {listing[name][0]}. Remove one."
        else:
            try:
                listing[name] = place, kind.from_dict(value | {"id": name})
            except MALFORMED as error:
                problem = f"not a Lhotse {kind.__name__} ({error!r}). Correct it."
        if problem:
            rejected.append(Rejection(name, f"{place}: {problem}"))
    return listing, rejected


def _check_audio(listed: Listing, finder: AudioFinder) -> dict[str, str]:
    """Make the recordings' paths absolute, and return why the audio is unusable for each id where it is."""
    faults = {}
    files = []
    for name, (_, recording) in listed.items():
        for source in recording.sources:
            written = str(source.source)
            if source.type != "file" or ".tar/" in written:
                continue
            # Lhotse reads a relative path from the working folder, so that comes first.
            if path := finder.find_as_written(written) or finder.find(written):
                source.source = path
                files += [(name, path)] if path.lower().endswith(_CHECKED_SUFFIXES) else []
            else:
                faults[name] = finder.explain_missing(written)
    headers = read_headers(path for _, path in files)
    return faults | {name: fault for name, path in files if isinstance(fault := headers[path], str)}


def _whole(recording: Recording) -> SupervisionSegment:
    return SupervisionSegment(recording.id, recording.id, 0.0, recording.duration, recording.channel_ids)


def _cut_of(segment: SupervisionSegment, recording: Recording) -> Cut:
    channels = segment.channel if isinstance(segment.channel, list) else [segment.channel]
    if not set(channels) <= set(recording.channel_ids):
        raise DataError(f"its recording has channels {recording.channel_ids}, not {channels}. Correct them.")
    duration = fit_segment(segment.start, segment.duration, recording)
    kind, channel = (MonoCut, channels[0]) if len(channels) == 1 else (MultiCut, channels)
    # In a cut, a supervision's times count from the cut's start.
    supervision = replace(segment, start=0.0, duration=duration, channel=channel)
    return kind(segment.id, segment.start, duration, channel, supervisions=[supervision], recording=recording)
