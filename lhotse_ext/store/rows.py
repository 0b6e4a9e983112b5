"""Cuts as JSON rows. Building a ``Cut`` and dumping it again costs ten times as much as handling its row."""

import gzip
import io
import json
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any, BinaryIO, Literal

import msgspec
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from lhotse.cut.set import deserialize_cut

from lhotse_ext.audio.tars import split_member
from lhotse_ext.files import json_line

Row = dict[str, Any]


class _AudioSource(msgspec.Struct, gc=False):
    type: Literal["file", "url", "command"]
    channels: list[int]
    source: str


class _Recording(msgspec.Struct, gc=False):
    sources: list[_AudioSource]
    sampling_rate: int
    duration: float
    transforms: None = None


class _PlainCut(msgspec.Struct, gc=False):
    """A row that means what it says. Lhotse has to interpret any other, such as a mix or one with transforms."""

    type: Literal["MonoCut", "MultiCut"]
    id: str
    start: float
    duration: float
    channel: int | list[int]
    recording: _Recording | None = None
    custom: dict[str, Any] | None = None


class Outline(msgspec.Struct, gc=False):
    """The little that is needed of every cut of a corpus. The parser skips the rest of a line."""

    id: str
    duration: float
    type: Literal["MonoCut", "MultiCut", "PaddingCut"]


_decode_outline = msgspec.json.Decoder(Outline).decode


def lines_of(file: BinaryIO, compressed: bool) -> Iterator[bytes]:
    """The lines of an open manifest from its start, without the blank ones."""
    file.seek(0)
    stream = io.BufferedReader(gzip.GzipFile(fileobj=file, mode="rb"), 1 << 18) if compressed else file
    return filterfalse(bytes.isspace, stream)


def decode_row(line: bytes) -> Row:
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return json.loads(line)  # Python also writes NaN and file names that are not Unicode.


def outline(entry: bytes | Cut) -> Outline | Cut:
    """An object with the ``id`` and ``duration`` of a manifest's line, or of a cut."""
    if not isinstance(entry, bytes):
        return entry
    try:
        return _decode_outline(entry)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return as_cut(entry)


def as_cut(entry: bytes | Cut) -> Cut:
    return deserialize_cut(decode_row(entry)) if isinstance(entry, bytes) else entry


def row_or_cut(entry: bytes | Cut) -> Row | Cut:
    """A manifest's line as a row if it is a plain cut, and otherwise as a ``Cut``."""
    if not isinstance(entry, bytes):
        return entry
    row = decode_row(entry)
    try:
        msgspec.convert(row, _PlainCut)
    except (msgspec.ValidationError, UnicodeEncodeError):
        return deserialize_cut(row)
    return row


def row_of(cut: Cut) -> Row:
    """The row that a manifest would hold for ``cut``."""
    return decode_row(json_line(cut.to_dict()))


def id_of(cut: Row | Cut) -> str:
    return cut["id"] if isinstance(cut, dict) else cut.id


def sources_of(cut: Row | Cut) -> list[Row]:
    """The audio sources of a cut's recording. A mixed cut has none of its own."""
    if isinstance(cut, dict):
        return cut["recording"]["sources"] if cut.get("recording") else []
    has_recording = isinstance(cut, DataCut) and cut.has_recording
    return [vars(source) for source in cut.recording.sources] if has_recording else []


def stored_fields(row: Row) -> dict[str, Row]:
    """The fields that ``row`` carries. Each is given as the entry with its ``storage_path`` and ``storage_key``."""
    custom = row.get("custom") or {}
    names = [name for name in custom if f"{name}_info" in custom and isinstance(custom[name], dict)]
    arrays = {name: custom[name].get("array", custom[name]) for name in names}
    return {name: array for name, array in arrays.items() if isinstance(array, dict) and "storage_key" in array}


def local_file(kind: Any, source: Any) -> str | None:
    """The file that holds an audio source of type ``kind``: itself, or the tar that it is a member of."""
    if kind == "file":
        return str(source)
    if kind == "url" and (member := split_member(source)):
        return str(member[0])
    return None
