"""A Hugging Face dataset: Parquet files as the hub has them, or Arrow files as ``save_to_disk`` writes them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lhotse_ext.corpora.entries import Entry
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.layouts.tables import likely_tables
from lhotse_ext.corpora.packed.arrow_files import ArrowFile
from lhotse_ext.corpora.packed.arrow_rows import copy_audio, find_code_columns, first_samples, read_samples
from lhotse_ext.corpora.packed.cards import read_card
from lhotse_ext.corpora.packed.copies import BrokenShardError, Copies
from lhotse_ext.corpora.packed.roles import role_of
from lhotse_ext.corpora.packed.samples import SampleReader
from lhotse_ext.corpora.packed.shards import (
    Shard,
    broken_shard,
    is_numbered,
    missing_shards,
    nearest_shard_files,
    select_shards,
    shard_files,
)
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.corpora.tables.jsonrows import table_of_records
from lhotse_ext.corpora.tables.reading import table_entries
from lhotse_ext.errors import ConfigError, Rejection

_SUFFIXES = (".parquet", ".arrow")
_MOST_FILES_TRIED = 20


class HuggingFaceDataset(Reader):
    """All the splits of one dataset. Its audio is in the rows, or in files that the rows name."""

    layout = "a Hugging Face dataset of Parquet or Arrow files, or metadata.parquet beside its audio"
    options = ("columns", "audio_dir", "subset")

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        if (folder.path / "metadata.parquet").is_file():
            return [cls(folder.path / "metadata.parquet")]
        files = _files_in(folder)
        if files and likely_tables(folder):  # A lone file beside a table is more likely something made of it.
            files = list(filter(is_numbered, files))
        return [cls(folder.path)] if any(_is_corpus(path, folder) for path in files[:_MOST_FILES_TRIED]) else []

    @classmethod
    def for_file(cls, path: Path) -> Sequence[Reader]:
        return [cls(path)] if path.name.lower().endswith(_SUFFIXES) else []

    def entries(self, context: Context) -> Iterator[Entry | Rejection]:
        shards = select_shards(self.path, _files_in, context.options.subset, folders_overlap=True)
        if self.path.is_dir():
            yield from missing_shards(shards)
        for index, shard in enumerate(shards):
            try:
                file = ArrowFile(shard.path)
                code_columns = find_code_columns(file)
                examples = first_samples(file, code_columns)
            except BrokenShardError as error:
                yield broken_shard(shard, error)
                continue
            if examples and (file.audio_columns or code_columns):
                reader = SampleReader(self.path, context.options, code_columns)
                reader.learn(examples)  # Any doubt about the columns ends the run before anything is copied.
                yield from _packed_entries(shards[index:], reader, code_columns, context)
                return
            yield from _listed_entries(shard, file, context)


def _files_in(folder: Folder) -> list[Path]:
    is_dataset = (folder.path / "dataset_dict.json").is_file() or read_card(folder.path / "README.md")
    if is_dataset or not folder.holds_audio():
        files = shard_files(folder, _SUFFIXES)
    else:
        files = nearest_shard_files(folder, _SUFFIXES)
    # ``map`` leaves its results beside a saved dataset. An audio folder's splits each have a metadata.parquet.
    return [path for path in files if not path.name.startswith("cache-") and path.name != "metadata.parquet"]


def _is_corpus(path: Path, folder: Folder) -> bool:
    """Whether a file holds audio or codes, or else is the only table that names audio files."""
    try:
        file = ArrowFile(path)
        if file.audio_columns or find_code_columns(file):
            return True
    except (BrokenShardError, ConfigError):  # Reading it will say so, or that pyarrow is missing.
        return is_numbered(path) or not folder.holds_audio()
    roles = {role_of(name).rpartition("_")[2] for name in file.columns}
    return {"audio", "text"} <= roles and not likely_tables(folder)


def _listed_entries(shard: Shard, file: ArrowFile, context: Context) -> Iterator[Entry | Rejection]:
    """The entries of a file that only names its audio, as any other table does."""
    try:
        table = table_of_records(shard.path, lambda: enumerate(file.rows(), start=1), exact_keys=True)
    except BrokenShardError as error:
        yield broken_shard(shard, error)
        return
    yield from table_entries(table, context, shard.split)


def _packed_entries(
    shards: list[Shard], reader: SampleReader, code_columns: list[str], context: Context
) -> Iterator[Entry | Rejection]:
    copies, columns = Copies(context.output_dir), reader.used_columns

    def copy(path: Path) -> None:
        file = ArrowFile(path)
        context.expect(file.count_rows())
        copy_audio(file, columns, copies)

    errors = copies.copy_each([shard.path for shard in shards], copy)
    for shard in shards:
        rows_read = 0
        try:
            for samples in read_samples(ArrowFile(shard.path), columns, code_columns, copies):
                yield from reader.entries(samples, shard.split)
                rows_read += len(samples)
        except BrokenShardError as error:
            yield broken_shard(shard, errors.get(shard.path, error), rows_read)
