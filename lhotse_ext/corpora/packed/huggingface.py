"""A Hugging Face dataset: Parquet files as the hub has them, or Arrow files as ``save_to_disk`` writes them.

Lhotse cannot read audio out of such files, so it is copied into tars. A column of text may hold ready-made SNAC codes
in its place, as in VoiceAssistant-400K: ``# 1 2 3 4 5 6 7 # 8 9 ...``.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lhotse_ext.audio.spans import Span
from lhotse_ext.audio.tars import OFFSET_KEY
from lhotse_ext.corpora.compact import CompactMap
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.layouts.tables import likely_tables
from lhotse_ext.corpora.locating import as_posix
from lhotse_ext.corpora.packed.arrow_files import ArrowFile, listed_rows
from lhotse_ext.corpora.packed.samples import UNCOPIED, Samples, role_of
from lhotse_ext.corpora.packed.shards import Shard, broken_shard, files_under, is_numbered, nearest_files, select_shards
from lhotse_ext.corpora.packed.subsets import ARROW_SUFFIXES, read_card
from lhotse_ext.corpora.packed.unpacking import BrokenShardError, Copies, Tar, write_tar
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.corpora.records import Audio, Record
from lhotse_ext.corpora.tables.table import table_records
from lhotse_ext.errors import ConfigError, DataError, Rejection
from lhotse_ext.files import writing_in
from lhotse_ext.store.fields import field_entries
from lhotse_ext.store.shards import ready_made_shard, store_arrays

#: So many rows share a tar. Lhotse scans a whole tar for each read, and a killed run repeats one at most.
ROWS_PER_TAR = 1000

_MOST_FILES_TRIED = 20
_SUFFIXES = {b"RIFF": ".wav", b"fLaC": ".flac", b"OggS": ".ogg", b"FORM": ".aiff", b"ID3": ".mp3", b"\xff": ".mp3"}

_SLOTS, _CODEBOOK_SIZE, _FRAME_SECONDS = 7, 4096, 2048 / 24000
#: The corpus does not say which weights made the codes. Only the 24 kHz model has seven slots.
_PROVENANCE = {"extractor": "snac", "frame_shift": _FRAME_SECONDS, "codebook_size": _CODEBOOK_SIZE, "slots": _SLOTS}
_START_OF_CODES = re.compile(r"\s*#(\s+\d+){7}")
_NOT_A_CODE = re.compile(r"[^#0-9\s]|\d{6}")


class HuggingFaceDataset(Reader):
    """All the splits of one dataset. Its audio is in the rows, or in files that the rows name."""

    layout = "a Hugging Face dataset of Parquet or Arrow files, or metadata.parquet beside its audio"
    options = ("columns", "audio_dir", "subset", "time_unit")

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        if (folder.path / "metadata.parquet").is_file():
            return [cls(folder.path / "metadata.parquet")]
        files = _files_in(folder)
        if not files and {"state.json", "dataset_info.json"} <= set(folder.names()):
            return [cls(folder.path)]  # Its shards are missing.
        if files and likely_tables(folder):  # A lone file beside a table is more likely something made of it.
            files = list(filter(is_numbered, files))
        return [cls(folder.path)] if any(_is_corpus(path, folder) for path in files[:_MOST_FILES_TRIED]) else []

    @classmethod
    def for_file(cls, path: Path) -> Sequence[Reader]:
        return [cls(path)] if path.name.lower().endswith(ARROW_SUFFIXES) else []

    def records(self, context: Context) -> Iterator[Record | Rejection]:
        shards, missing = select_shards(self.path, _files_in, context, _first_rows, one_folder=True)
        yield from missing
        for index, shard in enumerate(shards):
            try:
                file = ArrowFile(shard.path)
                examples = list(islice(file.records(), ROWS_PER_TAR))
                if not examples or not (file.audio_columns or _code_columns(file, examples)):
                    yield from table_records(listed_rows(shard), context)
                    continue
            except BrokenShardError as error:
                yield broken_shard(shard, error)
                continue
            code_columns = _code_columns(file, examples)
            samples = Samples(self.path, context.options, code_columns)
            # Any doubt about the columns ends the run before anything is copied.
            samples.learn(shard, [_as_sample(file, 0, record, code_columns) for record in examples])
            yield from _packed_records(shards[index:], samples, code_columns, context)
            return


def _files_in(folder: Folder) -> list[Path]:
    # ``map`` leaves its results beside a saved dataset. An audio folder's splits each have a metadata.parquet.
    def shards(paths: list[Path]) -> list[Path]:
        return [path for path in paths if not path.name.startswith("cache-") and path.name != "metadata.parquet"]

    readme = folder.path / "README.md"
    if not folder.holds_audio() or (folder.path / "dataset_dict.json").is_file():
        return shards(files_under(folder, ARROW_SUFFIXES))
    everywhere = shards(files_under(folder, ARROW_SUFFIXES)) if readme.is_file() else []
    return everywhere if everywhere and read_card(readme) else shards(nearest_files(folder, ARROW_SUFFIXES))


def _is_corpus(path: Path, folder: Folder) -> bool:
    """Whether a file holds audio or codes, or else is the only table that names audio files."""
    try:
        file = ArrowFile(path)
        if file.audio_columns or _code_columns(file, list(islice(file.records(), 100))):
            return True
    except (BrokenShardError, ConfigError):  # Reading it will say so, or that pyarrow is missing.
        return is_numbered(path) or not folder.holds_audio()
    roles = {role_of(name).rpartition("_")[2] for name in file.columns}
    has_words = "text" in roles or not {"messages", "conversations", "completion"}.isdisjoint(file.columns)
    return "audio" in roles and has_words and not likely_tables(folder)


def _first_rows(path: Path) -> list[Any]:
    with suppress(BrokenShardError):  # Reading it will say so.
        file = ArrowFile(path)
        return [file.count_rows(), *(record.values for record in islice(file.records(), 10))]
    return []


def _packed_records(
    shards: list[Shard], samples: Samples, code_columns: list[str], context: Context
) -> Iterator[Record | Rejection]:
    copies, columns = Copies(context.copies_folder), samples.columns.audio if samples.columns else []
    errors = copies.copy_each([shard.path for shard in shards], lambda path: _copy_audio(path, columns, copies))
    # Each conversation about a recording brings a copy of it. If their cuts all name the first, it is extracted once.
    firsts = CompactMap() if samples.columns and samples.columns.chat else None
    for shard in shards:
        first = 0
        try:
            file = ArrowFile(shard.path)
            context.expect(file.count_rows())
            rows = file.records()
            for first in count(0, ROWS_PER_TAR):
                batch = dict(zip(map(str, range(first + 1, first + 1 + ROWS_PER_TAR)), rows, strict=False))
                if not batch:
                    break
                found = {
                    column: _stored_codes(context.copies_folder.parent, column, batch)
                    if column in code_columns
                    else _copied_audio(_tar_path(copies, file, column, first), column, copies, firsts)
                    for column in columns
                    if column in (*code_columns, *file.audio_columns)
                }
                for number, record in batch.items():
                    _as_sample(file, int(number), record, code_columns)
                    record.values |= {column: audio[number] for column, audio in found.items() if number in audio}
                yield from samples.complete(shard, batch, f"{shard.path.stem}-")
        except BrokenShardError as error:
            yield broken_shard(shard, errors.get(shard.path, error), first)


def _as_sample(file: ArrowFile, number: int, record: Record, code_columns: Sequence[str]) -> Record:
    """Name a row after its key, its audio's file or its number, and mark the columns that hold audio."""
    paths = (record.values.get(f"{column}.path") for column in file.audio_columns)
    file_name = posixpath.basename(as_posix(str(next(filter(None, paths), f"{file.path.stem}-{number}"))))
    record.name = str(record.values.pop("__key__", None) or file_name)
    record.values |= dict.fromkeys((*file.audio_columns, *code_columns), UNCOPIED)
    return record


def _copy_audio(path: Path, columns: Sequence[str], copies: Copies) -> None:
    """Copy the bytes of those of ``columns`` that hold audio, unless an earlier run has."""
    file = ArrowFile(path)
    firsts = range(0, file.count_rows(), ROWS_PER_TAR)
    for column in (column for column in columns if column in file.audio_columns):
        contents, position = enumerate(file.audio(column), start=1), 0
        for first in firsts:
            if not copies.is_intact(tar := _tar_path(copies, file, column, first)):
                rows = islice(contents, first - position, first - position + ROWS_PER_TAR)
                with copies.writing(tar) as copy:
                    write_tar(copy, ((f"{n}{_suffix_for(content)}", content) for n, content in rows if content))
                position = first + ROWS_PER_TAR


def _copied_audio(path: Path, column: str, copies: Copies, firsts: CompactMap | None) -> dict[str, Audio]:
    """The recordings in one of our tars, by the number of their row.

    :param firsts: by digest, the offset and source of each content so far. An equal one is replaced by that.
    """
    if not copies.is_intact(path):
        raise BrokenShardError("its audio could not be copied")
    audio = {}
    with Tar(path) as tar:
        for member in tar.members():
            audio[member.name.partition(".")[0]] = found = tar.audio(member, f"the audio in {column!r}")
            if firsts is not None:
                digest = xxhash.xxh3_128_hexdigest(
                    Span(found.path, tar.file, member.start, member.size).read(0, member.size)
                )
                if first := firsts.claim(digest, f"{member.offset} {found.path}"):
                    offset, _, found.path = first.partition(" ")
                    found.custom[OFFSET_KEY] = int(offset)
    if tar.damage:
        raise DataError(f"{path}, a copy of some audio, cannot be read: {tar.damage}. Delete it and run again.")
    return audio


def _tar_path(copies: Copies, file: ArrowFile, column: str, first_row: int) -> Path:
    return copies.folder_for(file.path) / f"{file.columns.index(column)}-{first_row // ROWS_PER_TAR:05d}.tar"


def _suffix_for(content: bytes) -> str:
    """The usual suffix for a file that begins like this. Other tools go by it, and ours do not."""
    return next((suffix for start, suffix in _SUFFIXES.items() if content.startswith(start)), ".audio")


def _code_columns(file: ArrowFile, records: Sequence[Record]) -> list[str]:
    """The columns of ready-made codes, going by the first rows."""
    cells = ((name, record.values.get(name)) for name in file.columns for record in records[:100])
    return list({name: None for name, cell in cells if isinstance(cell, str) and _START_OF_CODES.match(cell)})


def _stored_codes(output_dir: Path, column: str, records: Mapping[str, Record]) -> dict[str, Audio]:
    """Store some rows' codes in one file, unless an earlier run has. Give what stands for each row's audio."""
    arrays: dict[str, np.ndarray] = {}
    audio: dict[str, Audio] = {}
    digest = xxhash.xxh3_128()
    for key, record in records.items():
        try:
            arrays[key] = _parse_codes(record.values.get(column))
        except DataError as error:
            audio[key] = Audio("", problem=f"the column {column!r} is unusable: {error}")
        else:
            digest.update(f"{key} {len(arrays[key])} ".encode() + arrays[key].tobytes())
    path = ready_made_shard(output_dir, digest.hexdigest()[:24])
    if arrays and not path.is_file():
        with writing_in(path.parent):
            store_arrays(path, arrays)
    for key, codes in arrays.items():
        duration = round(len(codes) * _FRAME_SECONDS, 9)
        field = field_entries("snac", path, key, codes.shape, duration, _PROVENANCE)
        audio[key] = Audio("", duration=duration, custom=field)
    return audio


def _parse_codes(text: Any) -> np.ndarray:
    """Give a cell's codes as int16 ``(frames, 7)``.

    :raises DataError: they are not whole frames of raw codes.
    """
    if not isinstance(text, str) or not text.replace("#", "").strip():
        raise DataError("it holds no codes. Fill them in.")
    if stray := _NOT_A_CODE.search(text):
        found = text[max(0, stray.start() - 10) : stray.end() + 10]
        raise DataError(f"it holds {found!r}, but only '#' and raw codes below {_CODEBOOK_SIZE} belong there.")
    groups = [group.split() for group in text.split("#")]
    if odd := next((group for group in groups if len(group) % _SLOTS), None):
        raise DataError(f"it has {len(odd)} codes after a '#', but a frame has {_SLOTS}. Encode the audio again.")
    codes = np.array([int(code) for group in groups for code in group])
    if codes.max() >= _CODEBOOK_SIZE:
        raise DataError(f"it holds {codes.max()}, but SNAC's raw codes are below {_CODEBOOK_SIZE}. Remove any offset.")
    return codes.astype(np.int16).reshape(-1, _SLOTS)
