"""Reading JSON Lines manifests of cuts much faster than by building every cut."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import msgspec
import numpy as np
from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

from lhotse_samplers.budget import Length
from lhotse_samplers.hashing import hash_ids
from lhotse_samplers.lengths import length_of

_BLOCK_BYTES = 1 << 18
_COLUMNS = {"id": "<u8", "duration": "<f8", "start": "<i8", "size": "<u4", "crc": "<u4"}


class _Row(msgspec.Struct, gc=False):
    """All that the index needs of a line. The parser skips the rest without building it."""

    id: str
    duration: Annotated[float, msgspec.Meta(ge=0)]
    type: Literal["MonoCut", "MultiCut", "PaddingCut"] | None


_decode_row = msgspec.json.Decoder(_Row).decode


def is_compressed(path: Path) -> bool:
    return path.suffix == ".gz"


def parse_cut(line: bytes) -> Cut:
    """Build the cut on one line, as Lhotse would.

    :raises ValueError: with the cause, if the line is not a cut.
    """
    try:
        try:
            fields = msgspec.json.decode(line)
        except msgspec.DecodeError:
            fields = json.loads(line)  # Python writes NaN and Infinity, which JSON does not have
        if not isinstance(fields, dict) or "type" not in fields:
            raise ValueError("it has no 'type', so this may be a manifest of recordings or supervisions")
        return deserialize_cut(fields)
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"not a Lhotse cut ({error}). Repair or remove the line.") from error


def scan(path: Path, copy: BinaryIO) -> dict[str, np.ndarray]:
    """For every cut: its id's hash, its duration, and the start, size and CRC of its line.

    :param copy: receives the text of a compressed manifest, in which one cannot seek.
    """
    columns = {name: bytearray() for name in _COLUMNS}
    offset, line_number = 0, 1
    for lines in _line_blocks(path, copy):
        sizes = np.fromiter(map(len, lines), np.int64, len(lines))
        starts = offset + np.cumsum(sizes) - sizes
        offset, first_line, line_number = offset + int(sizes.sum()), line_number, line_number + len(lines)
        try:
            rows = list(map(_decode_row, lines))
        except (msgspec.DecodeError, UnicodeDecodeError):
            filled = [index for index, line in enumerate(lines) if line.strip()]
            rows = [_read_any_row(lines[index], path, first_line + index) for index in filled]
            lines, sizes, starts = [lines[index] for index in filled], sizes[filled], starts[filled]
        ids, durations = hash_ids([row.id for row in rows]), [row.duration for row in rows]
        values = (ids, durations, starts, sizes, list(map(zlib.crc32, lines)))
        for (name, dtype), value in zip(_COLUMNS.items(), values, strict=True):
            columns[name] += np.asarray(value, dtype).tobytes()
    return {name: np.frombuffer(columns[name], dtype) for name, dtype in _COLUMNS.items()}


def _read_any_row(line: bytes, path: Path, line_number: int) -> _Row:
    try:
        return _decode_row(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass  # a mixed cut, whose duration is not written down, or a fault that Lhotse will name
    try:
        cut = parse_cut(line)
        return _Row(cut.id, length_of(cut, Length()), None)
    except ValueError as error:
        raise ValueError(f"{path}, line {line_number}: {error}") from error


def _line_blocks(path: Path, copy: BinaryIO) -> Iterator[list[bytes]]:
    """The manifest's lines, a few hundred at a time."""
    unfinished: list[bytes] = []
    with path.open("rb") as file:
        for block in _inflate(file) if is_compressed(path) else iter(lambda: file.read(_BLOCK_BYTES), b""):
            if is_compressed(path):
                copy.write(block)
            lines = io.BytesIO(block).readlines()  # several times as fast as bytes.split
            tail = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
            if lines:
                lines[0], unfinished = b"".join([*unfinished, lines[0]]), []
                yield lines
            unfinished.append(tail)
    if last := b"".join(unfinished):
        yield [last]


def _inflate(file: BinaryIO) -> Iterator[bytes]:
    """A gzip file's text, without the gzip module's extra copies."""
    stream = None
    try:
        while data := file.read(_BLOCK_BYTES // 8):
            # A file that was appended to has several members, and zeros may follow each.
            while data := data if stream else data.lstrip(b"\0"):
                stream = stream or zlib.decompressobj(16 + zlib.MAX_WBITS)
                yield stream.decompress(data)
                data, stream = stream.unused_data, None if stream.eof else stream
        if stream:
            raise zlib.error("it ends too early")
    except zlib.error as error:
        raise ValueError(f"{file.name} is not a whole gzip file ({error}). Write or copy it again.") from error
