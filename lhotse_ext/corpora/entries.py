"""The one way from a record of any layout to its cuts: :func:`entry_of`, and then :func:`cut_row` for each clip."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lhotse_ext.audio.files import Header
from lhotse_ext.corpora import ids
from lhotse_ext.corpora.lines import MAX_LINE_BYTES, is_undecoded, parse_seconds
from lhotse_ext.corpora.names import CHAT_ROLES, VIDEO_SUFFIXES, part_for, split_audio_suffix
from lhotse_ext.corpora.records import BY_ROLE, Audio, Columns, CutRow, Record, as_text, first_filled, is_storable
from lhotse_ext.errors import DataError
from lhotse_ext.text.conversations import several_recordings

#: Seconds by which a segment may pass its file's end, because times are rounded.
END_TOLERANCE = 0.05
#: Seconds by which a listed length may miss the file's: a rounded tenth, and the padding of an MP3 encoder.
_LENGTH_TOLERANCE = 0.15
_USUAL_RATES = (8000, 16000, 22050, 24000, 44100, 48000)

_TIMES = ("start", "end", "duration")
#: What people and programs write where they do not know who speaks.
_NOBODY = re.compile(r"(?i)[<\[(#]?(n[/.]a\.?|null|none|unk|unknown|unspecified|-+|\?+)[>\])]?|(?-i:<?NA>?|NaN|nan)")
_MARKS = {"COMMA": ",", "PERIOD": ".", "QUESTIONMARK": "?", "EXCLAMATIONPOINT": "!"}  # As GigaSpeech spells them.
_SPELLED_MARK = re.compile(rf" ?<({'|'.join(_MARKS)})>", re.IGNORECASE)


class OutsideAudioError(DataError):
    """A segment lies outside its recording."""


@dataclass(slots=True)
class Clip:
    """A recording, or a stretch of it, and what is said there."""

    audio: Audio
    text: str | None
    speaker: str | None
    language: str | None
    gender: str | None
    #: JSON values for ``cut.custom``.
    custom: dict[str, Any]
    #: In seconds. Each is None where the record leaves that edge to the recording.
    start: float | None = None
    duration: float | None = None


@dataclass(slots=True)
class Entry:
    """One row of a corpus. Its clips are kept or rejected together."""

    id: str
    #: The clips by side: ``source`` and ``target``, or only ``""``.
    clips: dict[str, Clip]
    #: What its column of splits says.
    split: str
    #: What is asked about the recording, where a corpus has a row for each instruction.
    instruction: str
    #: The whole conversation as text, if the row has one.
    conversation: str
    #: Whether the corpus gives the id. Otherwise it comes from the audio's name.
    has_own_id: bool


def entry_of(record: Record) -> Entry:
    """The entry for a record whose audio has its headers.

    :raises DataError: if the record cannot be used.
    """
    if record.problem:
        raise DataError(record.problem)
    cells, columns = _cells_by_role(record), record.columns
    kept = {}
    for column, value in record.values.items():
        if column not in columns.not_kept and is_storable(value):
            kept[column] = float(value) if isinstance(value, float) else value
        if isinstance(value, str) and len(value) > MAX_LINE_BYTES and columns is not BY_ROLE:
            raise DataError(f"{column!r} is longer than the limit of {MAX_LINE_BYTES:,} characters. Shorten it.")
    messages = columns.chat and columns.chat.read(record.values, has_transcript="text" in cells)
    if messages:
        kept["messages"] = messages
    clips = {side: _clip_of(record, cells, prefix, kept, bool(messages)) for side, prefix in columns.prefixes.items()}
    own_id = _without_suffix(cells["id"]) if "id" in cells else record.name
    cut_id = own_id or ids.PAIR.join([ids.segment_id(clip.audio.id, clip.start) for clip in clips.values()])
    if is_undecoded(cut_id):
        raise DataError("its name is not UTF-8, so a manifest cannot hold it. Rename it.")
    asked = [str(record.values.get(column)) for column in columns.roles.get("instruction", ())]
    return Entry(cut_id, clips, listed_split(record), "\n".join(asked), str(messages or ""), bool(own_id))


def name_of(record: Record) -> str:
    """What to call a record that is rejected: its id as far as that is known, or else its file and line."""
    if own_id := first_filled(record, record.columns.roles.get("id", ())):
        return _without_suffix(own_id)
    names = []
    for audio, prefix in zip(record.audio(), record.columns.prefixes.values(), strict=False):
        start = None
        with suppress(DataError):  # The rejection gives the record's first fault, which may be this one.
            start = _seconds(record.columns, _cells_by_role(record), f"{prefix}start", audio.header)
        names.append(audio.id and ids.segment_id(audio.id, start))
    if len(names) == len(record.columns.prefixes) and all(names) and not record.name:
        return ids.PAIR.join(names)
    return record.name or re.sub(r".*[/\\]|(, (?:line|row) )", lambda found: ":" if found[1] else "", record.place)


def listed_split(record: Record) -> str:
    """The split in a record's column of splits. It is empty if there is no such column."""
    if not (columns := record.columns.roles.get("split")):
        return ""
    if not re.fullmatch(r"\w[\w .-]{0,59}", name := first_filled(record, columns).lower()):
        raise DataError(
            f"the split {name!r} is not a name such as train. Correct it, or pass --column split= "
            "to keep all rows in one part."
        )
    return part_for(name)


def _without_suffix(own_id: str) -> str:
    """An id may be the name of its audio file. That of a video, which the audio came from, stays as it is."""
    return own_id if own_id.lower().endswith(VIDEO_SUFFIXES) else split_audio_suffix(own_id)[0]


def _cells_by_role(record: Record) -> dict[str, str]:
    """The tidied value of each role that the record fills, but for its audio."""
    cells = {}
    for role, columns in record.columns.roles.items():
        for column in columns:
            if (value := record.values.get(column)) is None or type(value) is Audio or role in CHAT_ROLES:
                continue
            # NaN gives an empty cell, but unlike null it does not mean that a time was left out.
            if cell := str(value) if isinstance(value, float) and role.endswith(_TIMES) else as_text(value):
                if is_undecoded(cell):
                    raise DataError(f"{column!r} holds half of a character. Retype it.")
                cells[role] = cell
                break
            if isinstance(value, list) and role.endswith("audio") and len(value) > 1:
                raise DataError(f"{column!r} holds a list, so {several_recordings(len(value))}")
            if isinstance(value, list):
                raise DataError(f"{column!r} holds a list. Give it a single value, or choose another with --column.")
    return cells


def _clip_of(record: Record, cells: dict[str, str], prefix: str, kept: dict[str, Any], is_chat: bool) -> Clip:
    roles = record.columns.roles
    audio, text = record.values.get(roles[f"{prefix}audio"][0]), cells.get(f"{prefix}text")
    if not isinstance(audio, Audio):
        raise _empty(record.columns, f"{prefix}audio")
    has_transcripts = f"{prefix}text" in roles and (record.columns is not BY_ROLE or "text" in record.values)
    if text is None and has_transcripts and not is_chat:
        raise _empty(record.columns, f"{prefix}text")
    if audio.problem:
        raise DataError(audio.problem)
    if is_undecoded(audio.path):
        raise DataError(f"the name of {audio.path} is not UTF-8, so a manifest cannot hold it. Rename it.")
    if text and "<" in text:
        text = _SPELLED_MARK.sub(lambda found: _MARKS[found[1].upper()], text)
    speaker = cells.get(f"{prefix}speaker") or cells.get("speaker")
    gender = cells.get(f"{prefix}gender") or cells.get("gender")
    clip = Clip(
        audio,
        text,
        speaker=_unless_unknown(speaker),
        language=cells.get(f"{prefix}language") or cells.get("language"),
        gender=_unless_unknown(gender),
        custom=kept | audio.custom,
    )
    if not audio.header:
        clip.duration = audio.duration
    elif f"{prefix}start" in roles or f"{prefix}end" in roles:
        _read_span(clip, record.columns, cells, prefix, audio.header)
    elif listed := parse_seconds(cells.get(f"{prefix}duration", "")):
        _read_lone_duration(clip, record.columns, listed, audio.header)
    return clip


@lru_cache(1024)
def _unless_unknown(label: str | None) -> str | None:
    return None if label and _NOBODY.fullmatch(label) else label


def _empty(columns: Columns, role: str) -> DataError:
    column = "" if columns is BY_ROLE else f" in column {columns.roles[role][0]!r}"
    return DataError(f"the {role.replace('_', ' ')}{column} is empty. Fill it in.")


def _seconds(columns: Columns, cells: dict[str, str], role: str, header: Header | None) -> float | None:
    if role not in cells:
        return None
    if (number := parse_seconds(cells[role])) is None:
        raise DataError(f"the {role} {cells[role]!r} is not a time. Write seconds, such as 61.5, or 1:01.5.")
    unit = columns.units.get(columns.roles[role][0])
    return number / (1000 if unit == "ms" else header.sampling_rate if unit == "samples" and header else 1)


def _read_span(clip: Clip, columns: Columns, cells: dict[str, str], prefix: str, header: Header) -> None:
    """Set the clip's stretch, unless the times say where the whole clip lay in a longer recording."""
    start, end = _seconds(columns, cells, f"{prefix}start", header), _seconds(columns, cells, f"{prefix}end", header)
    duration = _seconds(columns, cells, f"{prefix}duration", header) if end is None else round(end - (start or 0), 9)
    if start is None and end is not None and f"{prefix}start" in columns.roles and columns is not BY_ROLE:
        raise _empty(columns, f"{prefix}start")
    seconds = header.num_samples / header.sampling_rate
    if duration is None:
        is_origin = clip.audio.already_cut
    else:
        end = round((start or 0) + duration, 9)
        if clip.audio.already_cut:  # Publishers pad their clips, and seldom name the unit.
            lengths = (duration / unit for unit in (1, 1000, header.sampling_rate))
            spans_clip = any(each >= seconds / 2 and abs(each - seconds) <= max(1, seconds / 10) for each in lengths)
        else:
            spans_clip = columns.times_may_be_origins and bool(start) and abs(duration - seconds) <= _LENGTH_TOLERANCE
        is_origin = spans_clip and end > seconds + END_TOLERANCE
    if is_origin:
        clip.custom |= {name: time for name, time in (("original_start", start), ("original_end", end)) if time}
    else:
        clip.start, clip.duration = start, duration


def _read_lone_duration(clip: Clip, columns: Columns, listed: float, header: Header) -> None:
    """A duration without a start describes the whole file. Only in NeMo's manifests does it select the first part."""
    seconds, is_nemo = header.num_samples / header.sampling_rate, columns.audio == ["audio_filepath"]
    rounding = _LENGTH_TOLERANCE if listed % 1 else 0.5 if is_nemo else 1
    if abs(listed - seconds) <= rounding:
        return
    if is_nemo and listed < seconds:
        clip.duration = listed
        return
    in_other_units = [listed / rate for rate in (100, 1000, header.sampling_rate, *_USUAL_RATES)]
    is_minutes = abs(60 * listed - seconds) <= 0.3 + seconds / 50
    if not is_minutes and all(abs(each - seconds) > _LENGTH_TOLERANCE for each in in_other_units):
        raise DataError(
            f"its duration is {listed:g}, but the audio lasts {seconds:g} s. Correct the row, add a column of "
            "starts, or pass --column duration= to use whole files."
        )


def cut_row(cut_id: str, side: str, clip: Clip) -> CutRow:
    """The cut for a clip, with one supervision.

    :raises DataError: if the clip is empty or lies outside its audio.
    """
    audio, header, start, duration = clip.audio, clip.audio.header, clip.start or 0.0, clip.duration
    audio_id = audio.id or (f"{cut_id}-{side}" if side else cut_id)
    channels = list(range(header.num_channels)) if header else [0]
    channel, kind = (0, "MonoCut") if len(channels) == 1 else (channels, "MultiCut")
    if header:
        seconds = header.num_samples / header.sampling_rate
        duration = fit_segment(start, duration, seconds, header.sampling_rate)
    supervision = {"id": cut_id, "recording_id": audio_id, "start": 0.0, "duration": duration, "channel": channel}
    labels = ("text", clip.text), ("language", clip.language), ("speaker", clip.speaker), ("gender", clip.gender)
    for name, label in labels:
        if label is not None:
            supervision[name] = label
    row = {"id": cut_id, "start": start, "duration": duration, "channel": channel, "supervisions": [supervision]}
    if header:
        source_type, source = ("file", audio.copy) if audio.copy else (audio.source_type, audio.path)
        row["recording"] = {
            "id": audio_id,
            "sources": [{"type": source_type, "channels": channels, "source": source}],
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
        raise OutsideAudioError(
            f"the segment from {start:g} to {start + max(duration, 0):g} s is not inside its "
            f"{audio_seconds:g} s of audio. Give the times in seconds."
        )
    if min(duration, rest) * sampling_rate < 1:
        raise DataError(f"the segment at {start:g} s lasts {duration:g} s. Make it end after it starts.")
    return min(duration, rest)
