"""Reading JSON Lines manifests of cuts much faster than by building every cut."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

from lhotse_samplers.budget import Length
from lhotse_samplers.columns import Row, read_lengths, row_type
from lhotse_samplers.hashing import hash_ids
from lhotse_samplers.lengths import length_of

_BLOCK_BYTES = 1 << 18
_COLUMNS = {"id": "<u8", "duration": "<f8", "start": "<i8", "size": "<u4", "crc": "<u4"}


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
            fields = json.loads(line)  # Python writes NaN and Infinity, which JSON does not have.
        if not isinstance(fields, dict) or "type" not in fields:
            raise ValueError("it has no 'type', so this may be a manifest of recordings or supervisions")
        return deserialize_cut(fields)
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"not a Lhotse cut ({error}). Repair or remove the line.") from error


def scan(
    path: Path, copy: BinaryIO | None, lengths: Sequence[Length]
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Return the index, and a column for each of ``lengths``.

    The index has every cut's duration, the hash of its id, and the start, size and CRC of its line.

    :param copy: receives the text of a compressed manifest, in which one cannot seek.
    """
    index = {name: bytearray() for name in _COLUMNS}
    length_columns = [bytearray() for _ in lengths]
    decoder: msgspec.json.Decoder[Row] = msgspec.json.Decoder(row_type(lengths))
    offset, line_number = 0, 1
    for lines in _line_blocks(path, copy):
        sizes = np.fromiter(map(len, lines), np.int64, len(lines))
        starts = offset + np.cumsum(sizes) - sizes
        first_line = line_number
        offset += int(sizes.sum())
        line_number += len(lines)
        try:
            rows = list(map(decoder.decode, lines))
        except (msgspec.DecodeError, UnicodeDecodeError):
            filled = [number for number, line in enumerate(lines) if line.strip()]
            rows = [_read_any_row(lines[number], decoder, f"{path}, line {first_line + number}") for number in filled]
            lines, sizes, starts = [lines[number] for number in filled], sizes[filled], starts[filled]
        ids, durations = hash_ids([row.id for row in rows]), np.array([row.duration for row in rows])
        values = (ids, durations, starts, sizes, list(map(zlib.crc32, lines)))
        for (name, dtype), value in zip(_COLUMNS.items(), values, strict=True):
            index[name] += np.asarray(value, dtype).tobytes()
        if lengths:
            for whole, column, length in zip(
                length_columns, read_lengths(rows, durations, lengths), lengths, strict=True
            ):
                whole += _completed(column, length, lines, path).astype("<f8").tobytes()
    arrays = {name: np.frombuffer(index[name], dtype) for name, dtype in _COLUMNS.items()}
    return arrays, [np.frombuffer(column, "<f8") for column in length_columns]


def _read_any_row(line: bytes, decoder: msgspec.json.Decoder, place: str) -> Row:
    try:
        return decoder.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass  # This is a mixed cut, whose duration is not written down, or a fault that Lhotse will name.
    try:
        cut = parse_cut(line)
        return decoder.type(cut.id, length_of(cut, Length()), None)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def _completed(column: np.ndarray, length: Length, lines: list[bytes], path: Path) -> np.ndarray:
    """Fill in the lengths that the lines alone did not settle, by building those cuts."""
    for row in np.flatnonzero(np.isnan(column)):
        try:
            column[row] = length_of(parse_cut(lines[row]), length)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
    return column


def _line_blocks(path: Path, copy: BinaryIO | None) -> Iterator[list[bytes]]:
    """Yield the manifest's lines, a few hundred at a time."""
    unfinished: list[bytes] = []
    with path.open("rb") as file:
        for block in _inflate(file) if is_compressed(path) else iter(lambda: file.read(_BLOCK_BYTES), b""):
            if copy and is_compressed(path):
                copy.write(block)
            lines = io.BytesIO(block).readlines()  # This is several times as fast as bytes.split.
            tail = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
            if lines:
                lines[0], unfinished = b"".join([*unfinished, lines[0]]), []
                yield lines
            unfinished.append(tail)
    if last := b"".join(unfinished):
        yield [last]


def _inflate(file: BinaryIO) -> Iterator[bytes]:
    """Yield a gzip file's text, without the gzip module's extra copies."""
    stream = None
    try:
        while data := file.read(_BLOCK_BYTES // 8):
            # A file that was appended to has several members, and zeros may follow each.
            while data:
                if stream is None:
                    data = data.lstrip(b"\0")
                    if not data:
                        break
                    stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
                yield stream.decompress(data)
                data = stream.unused_data
                if stream.eof:
                    stream = None
        if stream:
            raise zlib.error("it ends too early")
    except zlib.error as error:
        raise ValueError(f"{file.name} is not a whole gzip file ({error}). Write or copy it again.") from error
