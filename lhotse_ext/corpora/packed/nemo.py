"""NeMo's tarred sets: ``audio_<N>.tar``, with a manifest whose rows name a shard and a member. All is read in place."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.lines import find_encoding, read_lines
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.corpora.names import has_audio_suffix
from lhotse_ext.corpora.packed.members import open_tar
from lhotse_ext.corpora.packed.shards import Shard, broken_shard
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.corpora.tables.columns import Roles, assign_roles
from lhotse_ext.corpora.tables.jsonrows import json_values, table_of_records
from lhotse_ext.corpora.tables.reading import RowReader
from lhotse_ext.corpora.tables.rows import CorpusTable, Row
from lhotse_ext.errors import DataError, Rejection

_MANIFEST = re.compile(r"tarred_audio_manifest\.jsonl?")
_SHARDED_MANIFEST = re.compile(r"manifest_(\d+)\.jsonl?")
_TAR = re.compile(r"audio_(\d+)\.tar")
_BUCKET = re.compile(r"bucket\d+")
#: NeMo adds this to a path that it has listed before, as it does for each further segment of a recording.
_REPETITION = re.compile(r"-sub\d+(?=\.\w+$)")

_log = logging.getLogger(__name__)


class NemoTarredSet(Reader):
    """One tarred set, or a folder of its buckets."""

    layout = "NeMo's tarred sets: audio_0.tar and so on, with tarred_audio_manifest.json or sharded_manifests/"
    options = ("columns", "encoding")

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        return [cls(folder.path)] if _sets_in(folder) else []

    @classmethod
    def for_file(cls, path: Path) -> Sequence[Reader]:
        """A manifest of any name beside the tars, such as one that the user has filtered."""
        is_manifest = path.suffix in (".json", ".jsonl") and _names_shards(path)
        return [cls(path)] if is_manifest and any(map(_TAR.fullmatch, Folder(_home(path)).names())) else []

    def entries(self, context: Context) -> Iterator[Entry | Rejection]:
        sets = _sets_in(Folder(self.path)) if self.path.is_dir() else {_home(self.path): [self.path]}
        for folder, manifests in sets.items():
            tars = _Tars(folder)
            for manifest in manifests:
                yield from _entries_of(manifest, tars, context)
            yield from tars.broken.values()
            if self.path.is_dir():
                tars.warn_of_unlisted()


def find_manifests(folder: Folder) -> list[Path]:
    """The manifests of the tarred set in a folder. There are none if it holds no such set."""
    if whole := [path for path in folder.files if _MANIFEST.fullmatch(path.name)]:
        return whole[:1]
    if not (sharded := folder.path / "sharded_manifests").is_dir():
        return []
    numbers = {path: int(name[1]) for path in Folder(sharded).files if (name := _SHARDED_MANIFEST.fullmatch(path.name))}
    return sorted(numbers, key=numbers.__getitem__)


def _sets_in(folder: Folder) -> dict[Path, list[Path]]:
    folders = [folder, *(Folder(path) for path in folder.subfolders if _BUCKET.fullmatch(path.name))]
    return {each.path: manifests for each in folders if (manifests := find_manifests(each))}


def _home(manifest: Path) -> Path:
    """The folder of the tars that a manifest describes."""
    folder = manifest.absolute().parent
    return folder.parent if folder.name == "sharded_manifests" else folder


def _names_shards(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_MANIFEST.fullmatch(path.name)) or b'"shard_id"' in file.read(1 << 16)


class _Tars:
    """The tars of one set. Only a few are indexed at a time, since a manifest goes through them in order."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths = {int(name[1]): path for path in Folder(folder).files if (name := _TAR.fullmatch(path.name))}
        self._clips_of = lru_cache(32)(self._read)
        #: For each tar that was read, a byte for each audio member, which is set once a row has named it.
        self._listed: dict[int, bytearray] = {}
        self._latest = 0
        self.broken: dict[int, Rejection] = {}

    def clip(self, shard: int | None, path: str) -> Clip:
        """The member for a row's path. Old manifests give no ``shard``, and then it is searched for."""
        if shard is not None and shard not in self._paths:
            raise DataError(f"its shard audio_{shard}.tar is not in {self.folder}. Copy it there.")
        stem, suffix = posixpath.splitext(path)
        names = [path, path.replace("/", "_"), re.sub(r"[/.]", "_", stem) + suffix]
        names += [_REPETITION.sub("", name) for name in names]
        candidates = [shard] if shard is not None else sorted(self._paths, key=lambda n: (n < self._latest, n))
        for number in candidates:
            clips = self._clips_of(number)
            if name := next((name for name in names if name in clips), None):
                index, clip = clips[name]
                self._listed[number][index], self._latest = 1, number
                if isinstance(clip, DataError):
                    raise DataError(str(clip))
                return Clip(clip.path, "", header=clip.header, source_type=clip.source_type, custom=clip.custom)
        where = self.folder if shard is None else self._paths[shard]
        if shard in self.broken:
            raise DataError(f"its audio is in the part of {where} that cannot be read. Copy that file again.")
        raise DataError(f"{where} has no member {names[1]}. Correct the row, or pack the set again.")

    def warn_of_unlisted(self) -> None:
        """Count the audio that no row has named."""
        for number in self._paths.keys() - self._listed.keys():
            self._clips_of(number)
        if counts := {number: flags.count(0) for number, flags in self._listed.items() if not all(flags)}:
            total, example = sum(counts.values()), self._paths[min(counts)]
            _log.warning(
                f"{total:,} audio file(s) in {len(counts):,} tar(s), such as {example}, "
                "are passed over, because the manifest does not list them."
            )

    def _read(self, number: int) -> dict[str, tuple[int, Clip | DataError]]:
        path, clips = self._paths[number], {}
        try:
            with open_tar(path) as tar:
                audio = {member.name.removeprefix("./"): member for member in tar.members}
                clips = {name: (index, tar.clip(member)) for index, (name, member) in enumerate(audio.items())}
                damage = tar.damage
        except OSError as error:
            damage = error.strerror
        if damage and number not in self.broken:
            self.broken[number] = broken_shard(Shard(path), damage, len(clips))
        self._listed.setdefault(number, bytearray(len(clips)))
        return clips


class _ManifestRows(RowReader):
    """Reads rows whose audio is in the tar that their ``shard_id`` names."""

    def __init__(self, table: CorpusTable, roles: Roles, tars: _Tars) -> None:
        super().__init__(table, roles, AudioFinder(tars.folder))
        self._tars, self._names = tars, table.names or []
        self._values: dict[str, str] = {}

    def read(self, row: Row) -> Entry:
        self._values = dict(zip(self._names, row.cells, strict=False))
        return super().read(row)

    def clip_at(self, cell: str) -> Clip:
        if self._values.get("_skipme", "") not in ("", "0", "false"):
            raise DataError("it is marked _skipme. Remove the mark to use it.")
        shard = self._values.get("shard_id", "")
        if shard and not re.fullmatch(r"[0-9]{1,9}", shard):
            raise DataError(f"its shard_id {shard!r} is not the number of a tar. Correct it.")
        clip = self._tars.clip(int(shard) if shard else None, cell)
        clip.file_id = self.file_id(cell)
        return clip


def _entries_of(manifest: Path, tars: _Tars, context: Context) -> Iterator[Entry]:
    encoding = context.options.encoding or find_encoding(manifest)
    table = table_of_records(manifest, lambda: json_values(manifest, read_lines(manifest, encoding)))
    context.expect(table.count)
    roles = assign_roles(table, context.options, has_audio_suffix) if table.sample else {}
    return map(_ManifestRows(table, roles, tars).read, table.rows())
