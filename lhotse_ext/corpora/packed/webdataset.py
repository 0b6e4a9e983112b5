"""WebDataset tars, such as Emilia's. Their audio is read where it lies."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from lhotse_ext.audio.tars import Member
from lhotse_ext.corpora.entries import Entry
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.layouts.tables import likely_tables
from lhotse_ext.corpora.names import has_audio_suffix
from lhotse_ext.corpora.packed.copies import BrokenShardError, Copies
from lhotse_ext.corpora.packed.members import open_tar
from lhotse_ext.corpora.packed.nemo import find_manifests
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
from lhotse_ext.corpora.packed.tar_samples import group_members, read_samples
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.errors import Rejection
from lhotse_ext.files import replacing, writing_in

_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_BATCH_SIZE = 1000
_FIRST_MEMBERS = 50
_MOST_FILES_TRIED = 5


class WebDataset(Reader):
    """All the tars of one corpus. A compressed one cannot be read by offset, so it is decompressed, once."""

    layout = "WebDataset tars of KEY.mp3 with KEY.json or KEY.txt, as in Emilia"
    options = ("columns", "encoding", "subset")

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        files = _files_in(folder)
        has_rival = bool(files) and (folder.holds_audio() or bool(likely_tables(folder)))
        return [cls(folder.path)] if any(_is_corpus(path, has_rival) for path in files[:_MOST_FILES_TRIED]) else []

    @classmethod
    def for_file(cls, path: Path) -> Sequence[Reader]:
        return [cls(path)] if path.name.lower().endswith(_SUFFIXES) else []

    def entries(self, context: Context) -> Iterator[Entry | Rejection]:
        shards = select_shards(self.path, _files_in, context.options.subset, folders_overlap=False)
        if self.path.is_dir():
            yield from missing_shards(shards)
        copies, reader = Copies(context.output_dir), SampleReader(self.path, context.options)
        compressed = [shard.path for shard in shards if _is_compressed(shard.path)]
        errors = copies.copy_each(compressed, lambda path: _decompress(path, copies)) if compressed else {}
        for shard in shards:
            if shard.path in errors:
                yield broken_shard(shard, errors[shard.path])
            else:
                path = _decompressed(shard.path, copies) if _is_compressed(shard.path) else shard.path
                yield from _entries_of(shard, path, reader, context)


def _entries_of(shard: Shard, path: Path, reader: SampleReader, context: Context) -> Iterator[Entry | Rejection]:
    count, damage = 0, None
    try:
        with open_tar(path) as tar:
            damage = tar.damage
            samples = read_samples(tar, shard.path, context.options.encoding)
            while batch := list(islice(samples, _BATCH_SIZE)):
                yield from reader.entries(batch, shard.split)
                count += len(batch)
    except OSError as error:
        damage = error.strerror
    if damage:
        yield broken_shard(shard, damage, count)


def _files_in(folder: Folder) -> list[Path]:
    if folder.holds_audio():  # A lone archive beside audio is what that audio was unpacked from.
        return list(filter(is_numbered, nearest_shard_files(folder, _SUFFIXES)))
    files = shard_files(folder, _SUFFIXES)
    tarred_sets = {parent for parent in {path.parent for path in files} if find_manifests(Folder(parent))}
    return [path for path in files if path.parent not in tarred_sets]


def _is_corpus(path: Path, has_rival: bool) -> bool:
    """Whether a tar begins with audio that has its text. Unless it is one of a series, an archive may be anything."""
    try:
        with tarfile.open(path) as archive:
            names = [entry.name for entry in islice(archive, _FIRST_MEMBERS) if entry.isfile()]
    except (tarfile.TarError, OSError, EOFError, zlib.error):
        return is_numbered(path) and not has_rival
    groups = group_members(Member(name, 0, 0, 0) for name in names).values()
    with_audio = [group for group in groups if any(has_audio_suffix(member.name) for _, _, member in group)]
    if any(len(group) > 1 for group in with_audio):
        return True
    return bool(with_audio) and not has_rival and not _is_compressed(path)


def _is_compressed(path: Path) -> bool:
    return path.name.lower().endswith("gz")


def _decompressed(path: Path, copies: Copies) -> Path:
    return copies.folder_for(path) / "shard.tar"


def _decompress(path: Path, copies: Copies) -> None:
    target = _decompressed(path, copies)
    if not target.is_file():
        with writing_in(target.parent), replacing(target) as scratch, scratch.open("wb") as copy:
            copy.writelines(_blocks_of(path))


def _blocks_of(path: Path) -> Iterator[bytes]:
    try:
        with gzip.open(path) as file:
            while block := file.read(1 << 20):
                yield block
    except (OSError, EOFError, zlib.error) as error:
        raise BrokenShardError(str(error)) from error
