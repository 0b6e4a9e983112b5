"""One Parquet or Arrow file, read a few rows at a time. That takes pyarrow, and neither torchcodec nor FFmpeg."""

import io
import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from lhotse_ext.corpora.names import has_audio_suffix
from lhotse_ext.corpora.packed.samples import AUDIO_ROLES, role_of
from lhotse_ext.corpora.packed.shards import Shard
from lhotse_ext.corpora.packed.subsets import partition_values
from lhotse_ext.corpora.packed.unpacking import FREE_BYTES, BrokenShardError
from lhotse_ext.corpora.records import Record, flatten
from lhotse_ext.corpora.tables.table import Table
from lhotse_ext.errors import DataError
from lhotse_ext.extras import require
from lhotse_ext.text.conversations import several_recordings

#: Parquet stores a repeated cell once, so a sound file may be far smaller than its rows.
MAX_RATIO = 2000
#: For all the text of one row.
MAX_TEXT_BYTES = 4 << 20

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 256


class ArrowFile:
    """A shard of a Hugging Face dataset. Every method raises :class:`BrokenShardError` if it is damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._arrow = require("pyarrow", "parquet", f"Reading {path.name}")
        self._parquet = require("pyarrow.parquet", "parquet", f"Reading {path.name}")
        self._is_parquet = path.suffix.lower() == ".parquet"
        with self._opened() as (_, reader):
            self._schema = reader.schema_arrow if self._is_parquet else reader.schema
            self._size = path.stat().st_size
        self._features = _features(self._schema.metadata or {})
        #: All its columns, and those that hold audio itself and not just a path.
        self.columns: list[str] = self._schema.names
        self.audio_columns = [field.name for field in self._schema if self._holds_audio(field)]
        if not self.audio_columns:
            self.audio_columns = [name for name in self.columns if self._feature(name).get("_type") == "Video"]

    def count_rows(self) -> int:
        """The number of rows."""
        with self._opened() as (file, reader):
            if self._is_parquet:
                return reader.metadata.num_rows
            return sum(batch.num_rows for batch in self._record_batches(file, reader))

    def records(self) -> Iterator[Record]:
        """Each row without its bytes. Of an audio column, only ``audio.path`` is given."""
        for number, row in enumerate(self._rows(), start=1):
            place = f"{self.path}, row {number}"
            try:
                if isinstance(row, DataError):
                    raise row
                for key in (f"{column}.path" for column in self.audio_columns):
                    if isinstance(paths := row.get(key), list):
                        if len(paths) > 1:
                            raise several_recordings(len(paths))
                        row[key] = next(iter(paths), None)
                if isinstance(row.get("json"), dict):  # The hub converts a WebDataset's KEY.json into such a column.
                    row = row.pop("json") | row
                yield Record(place, flatten(row))
            except DataError as error:
                yield Record(place, {}, problem=str(error))

    def _rows(self) -> Iterator[dict[str, Any] | DataError]:
        wanted: list[tuple[str, str | None]] = []
        for field in self._schema:
            members = self._members(field)
            holds_bytes = "bytes" in members if members else "binary" in str(field.type)
            if field.name not in self.audio_columns and not holds_bytes:
                wanted.append((field.name, None))
            elif "path" in members:
                wanted.append((field.name, "path"))
        if not wanted:
            yield from ({} for _ in range(self.count_rows()))
            return
        labels = {name: names for name, _ in wanted if (names := self._feature(name).get("names"))}
        for columns in self._batches(wanted):
            for row in _python_rows(self._arrow.table({name: self._plain(each) for name, each in columns.items()})):
                yield _with_label_names(row, labels) if isinstance(row, dict) else row

    def audio(self, column: str) -> Iterator[bytes | None]:
        """The content of each row's file. Samples that are stored as numbers become a WAV file."""
        members = self._members(self._schema.field(column))
        for columns in self._batches([(column, "bytes" if "bytes" in members else None)]):
            (values,) = columns.values()
            for value in values:
                content = value.as_py()
                if isinstance(content, list):  # A row that lists several is rejected.
                    content = content[0] if len(content) == 1 else None
                yield _as_wav(content) if isinstance(content, dict) else content

    def _batches(self, wanted: list[tuple[str, str | None]]) -> Iterator[dict[str, Any]]:
        """The ``wanted`` columns, or members of columns, of a few rows at a time."""
        paths = [f"{name}.{member}" if member else name for name, member in wanted]
        unpacked = 0
        with self._opened() as (file, reader):
            if self._is_parquet:
                lists = [name for name, _ in wanted if _is_list(self._schema.field(name).type)]
                stored = [name if name in lists else path for path, (name, _) in zip(paths, wanted, strict=True)]
                batches = reader.iter_batches(self._batch_rows(reader.metadata), columns=stored, use_threads=False)
            else:
                batches = self._record_batches(file, reader)
            for batch in batches:
                columns = {}
                for path, (name, member) in zip(paths, wanted, strict=True):
                    column = batch.column(name)
                    columns[path] = _member_of(column, member) if member else column
                    if not self._is_parquet:  # pyarrow trusts an Arrow file's offsets, and would crash on wrong ones.
                        columns[path].validate(full=True)
                # Every row of a column of categories may stand for the longest of them.
                shared = sum(each.dictionary.nbytes for each in columns.values() if hasattr(each, "dictionary"))
                step = max(1, min(_BATCH_ROWS, FREE_BYTES // max(1, shared)))
                for first in range(0, batch.num_rows, step):
                    few = {path: _decoded(column.slice(first, step)) for path, column in columns.items()}
                    unpacked += sum(column.nbytes for column in few.values())
                    self._check_size(unpacked)
                    yield few

    def _batch_rows(self, parquet: Any) -> int:
        """How many of a Parquet file's rows to read at a time. One row may hold an hour of audio."""
        groups = map(parquet.row_group, range(parquet.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        sizes = [chunk.total_uncompressed_size for chunk in chunks]
        self._check_size(sum(sizes) + 8 * sum(chunk.num_values for chunk in chunks))
        usual = _BATCH_BYTES * parquet.num_rows // max(1, sum(sizes))
        # At worst, a chunk is one large cell that every row repeats.
        safe = (FREE_BYTES + 16 * self._size) // max([1, *sizes])
        return max(1, min(_BATCH_ROWS, usual, safe))

    def _check_size(self, unpacked: int) -> None:
        if unpacked > FREE_BYTES + MAX_RATIO * self._size:
            cause = f"it unpacks to over the limit of {MAX_RATIO:,} times its size"
            raise BrokenShardError(cause, "If it is sound, write it without compression and dictionaries")

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        """The file, and pyarrow's reader for it."""
        try:
            if self._is_parquet:
                options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
                with self.path.open("rb") as file:
                    yield file, self._parquet.ParquetFile(file, **options)
            else:
                with self._arrow.memory_map(str(self.path)) as file:
                    is_stream = file.read(6) != b"ARROW1"
                    file.seek(0)
                    yield file, (self._arrow.ipc.open_stream if is_stream else self._arrow.ipc.open_file)(file)
        except MemoryError:
            raise
        except (self._arrow.ArrowException, OSError, KeyError, UnicodeError, struct.error) as error:
            raise BrokenShardError(f"it is damaged ({error})") from error

    def _record_batches(self, file: Any, reader: Any) -> Iterator[Any]:
        self._check_size(sum(map(_unpacked_size, self._messages())))  # pyarrow would unpack a batch of any size.
        if hasattr(reader, "get_batch"):
            yield from map(reader.get_batch, range(reader.num_record_batches))
            return
        end = file.tell()
        for batch in reader:
            end = file.tell()
            yield batch
        # pyarrow stops without a word where the bytes end between batches, and at a run of zeros.
        if file.tell() == end:
            raise BrokenShardError("it is damaged: it is cut short, without the mark that ends a stream")
        if file.tell() < self._size:
            raise BrokenShardError(f"it is damaged at byte {end:,}, or another stream was joined to it there")

    def _messages(self) -> Iterator[Any]:
        """An Arrow file's batches as they are stored. Any damage shows when they are read."""
        with self._arrow.memory_map(str(self.path)) as file, suppress(self._arrow.ArrowException, OSError):
            file.seek(8 if file.read(6) == b"ARROW1" else 0)
            yield from (each for each in self._arrow.ipc.MessageReader.open_stream(file) if each.type != "schema")

    def _holds_audio(self, field: Any) -> bool:
        members = self._members(field)
        if "bytes" in members:  # Images and videos are stored alike.
            return self._feature(field.name).get("_type") not in ("Image", "Video", "Pdf", "Nifti")
        if str(field.type).startswith(("binary", "large_binary")):
            return role_of(field.name) in AUDIO_ROLES or has_audio_suffix(f"a.{field.name}") or "audio" in field.name
        return {"array", "sampling_rate"} <= members

    def _feature(self, name: str) -> dict[str, Any]:
        feature = self._features.get(name)
        return feature if isinstance(feature, dict) else {}

    def _members(self, field: Any) -> set[str]:
        """Those of a struct, or of the recordings in a list such as LLaMA-Factory's ``audios``."""
        is_audios = _is_list(field.type) and role_of(field.name) == "audio"
        kind = field.type.value_type if is_audios else field.type
        return {member.name for member in kind} if self._arrow.types.is_struct(kind) else set()

    def _plain(self, column: Any) -> Any:
        """Dates and decimals as values that a manifest can hold."""
        types = self._arrow.types
        if types.is_timestamp(column.type) or types.is_date(column.type) or types.is_time(column.type):
            return column.cast(self._arrow.string())
        return column.cast(self._arrow.float64()) if types.is_decimal(column.type) else column


def listed_rows(shard: Shard) -> Table:
    """A file whose rows only name their audio, as those of any other table do."""
    partition = partition_values(shard.name)

    def rows() -> Iterator[Record]:
        for record in ArrowFile(shard.path).records():
            record.values, record.split = partition | record.values, shard.split
            yield record

    return Table(shard.path, rows)


def _unpacked_size(message: Any) -> int:
    """The bytes that a batch's compressed buffers claim to hold. Arrow's Message.fbs describes its header."""
    header, body = memoryview(message.metadata), memoryview(message.body)

    def number(form: str, place: int) -> int:
        return struct.unpack_from(form, header, place)[0]

    def child(table: int, index: int) -> int:
        """Where a table's field points to, or 0 if it is left out."""
        slots, slot = table - number("<i", table), 4 + 2 * index
        offset = number("<H", slots + slot) if slot < number("<H", slots) else 0
        return offset and table + offset + number("<I", table + offset)

    batch = child(number("<I", 0), 2)
    batch = child(batch, 1) if message.type == "dictionary" else batch
    buffers, compression = child(batch, 2), child(batch, 3)
    if not (buffers and compression):
        return 0
    spans = struct.iter_unpack("<qq", header[buffers + 4 :][: 16 * number("<I", buffers)])
    return sum(max(0, struct.unpack_from("<q", body, start)[0]) for start, length in spans if length)


def _is_list(kind: Any) -> bool:
    return str(kind).startswith(("list<", "large_list<"))


def _member_of(column: Any, member: str) -> Any:
    """One member of a column of structs, or of lists of structs."""
    if _is_list(column.type):
        return type(column).from_arrays(column.offsets, _member_of(column.values, member))
    return column.flatten()[column.type.get_field_index(member)]


def _decoded(column: Any) -> Any:
    return column.dictionary_decode() if hasattr(column, "dictionary") else column


def _features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """What ``datasets`` recorded about the columns. Files from other writers have nothing."""
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (LookupError, TypeError, ValueError):
        return {}


def _python_rows(table: Any) -> list[Any]:
    """The rows as dicts. One that Python cannot hold, as with text that is not UTF-8, becomes an error."""
    if sum(column.nbytes for column in table.columns if "string" in str(column.type)) > MAX_TEXT_BYTES:
        problem = f"its text is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Shorten it."
    else:
        try:
            return table.to_pylist()
        except (ValueError, OverflowError) as error:
            problem = f"a value is unreadable ({error}). Correct it."
    if table.num_rows == 1:
        return [DataError(problem)]
    return [row for index in range(table.num_rows) for row in _python_rows(table.slice(index, 1))]


def _with_label_names(row: dict[str, Any], labels: dict[str, list[str]]) -> dict[str, Any]:
    """A ``ClassLabel`` column holds numbers, which stand for names. A number out of range means no label."""
    for column, names in labels.items():
        if isinstance(number := row.get(column), int):
            row[column] = names[number] if 0 <= number < len(names) else None
    return row


def _as_wav(audio: dict[str, Any]) -> bytes | None:
    file = io.BytesIO()
    try:
        soundfile.write(file, np.asarray(audio["array"], np.float32).T, audio["sampling_rate"], "FLOAT", format="WAV")
    except (TypeError, ValueError, IndexError, soundfile.SoundFileError):
        return None  # The row is then rejected for having no audio.
    return file.getvalue()
