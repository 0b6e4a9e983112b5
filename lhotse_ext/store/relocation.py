"""Mending the manifests in a folder that was moved or copied. Lhotse needs absolute paths."""

import logging
import os
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path, PurePath

from lhotse_ext.errors import DataError
from lhotse_ext.files import compressing, copy_file, plain_json_line, replacing, same_content, user_path, writing_in
from lhotse_ext.store.folder import all_manifests, copied_audio_folder, cut_manifests, job_path, unedited_path
from lhotse_ext.store.job import Job, read_fields
from lhotse_ext.store.manifests import manifest_kind
from lhotse_ext.store.paths import files_in, manifest_rows
from lhotse_ext.store.rows import Row, stored_fields

_log = logging.getLogger(__name__)


def relocate(folder: str | os.PathLike[str]) -> list[Path]:
    """Point the cut manifests in ``folder``, and in the folders within it, at the files that moved with them.

    :param folder: the new place of what ``prepare``, ``extract`` or a recipe wrote, or one manifest in it.
    :return: the manifests. Either all of them are rewritten, or none.
    :raises DataError: there is no manifest, or a shard is missing.
    """
    given = user_path(folder).resolve()
    if given.is_file():
        root, manifests = given.parent, [given] if manifest_kind(given) == "cuts" and ".jsonl" in given.name else []
    else:
        root, manifests = given, all_manifests(given)
    if not manifests:
        raise DataError(
            f"{given} has no job.json and no cut manifest. Give a folder that `prepare`, `extract` or a recipe wrote."
            if not job_path(given).exists()
            else f"The extraction in {given} has no manifest yet. Run it again with this folder as its output."
        )
    moves = _Moves(root)
    # The manifests of extractions come first, because their shards show where the folders used to be.
    manifests.sort(key=lambda manifest: not job_path(manifest.parent).exists())
    unedited = _unedited_copies(manifests)
    with writing_in(root), ExitStack() as rewritten:
        for manifest in manifests:
            scratch = rewritten.enter_context(replacing(manifest))
            with scratch.open("wb") as file, compressing(file) if manifest.suffix == ".gz" else file as stream:
                stream.writelines(plain_json_line(moves.mend(row)) for row in manifest_rows(manifest))
    for manifest, copy in unedited.items():
        copy_file(manifest, copy)
    if moves.guess:
        _log.warning("Some files were matched by their names alone, such as %s, taken to be %s now.", *moves.guess)
    return manifests


def _unedited_copies(manifests: list[Path]) -> dict[Path, Path]:
    """The copies that tell that a manifest has no edits. They must go on telling that afterwards."""
    folders = {manifest.parent for manifest in manifests if job_path(manifest.parent).exists()}
    copies = {path: unedited_path(each, part) for each in folders for part, path in cut_manifests(each).items()}
    return {path: copy for path, copy in copies.items() if path in manifests and same_content(path, copy)}


class _Moves:
    """Works out where the files that manifests name are now, given the folder ``root`` that has arrived."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._datasets: dict[tuple[str, ...], list[Path]] = {}  # By the last three parts of each shard's path.
        self._shard_folders: dict[str, Path] = {}  # The folders that the extractions here must have, by name.
        for parent, children, _ in os.walk(root):
            folder = Path(parent)
            children[:] = sorted(set(children) - {"shards", "mixes"})
            # Copies of packed audio lie under a digest of their content, so their names are as sure as a shard's.
            copies = copied_audio_folder(folder).glob("[0-9a-f]" * 24 + "/*.tar")
            for shard in [*folder.glob("shards/*/*.h5"), *copies]:
                self._datasets.setdefault(shard.parts[-3:], []).append(folder)
            if job_path(folder).is_file():
                job = Job(folder, read_fields(job_path(folder)))
                self._shard_folders |= {job.shard_folder(name).name: job.shard_folder(name) for name in job.fields}
        self._moves: dict[PurePath, Path] = {}  # The old and the new place of each folder that is known to have moved.
        #: The old and new path of the first file that was recognised by the end of its path alone.
        self.guess: tuple[str, Path] | None = None
        self._shard = lru_cache(1 << 16)(self._find_shard)
        self._file = lru_cache(1 << 12)(self._find_file)

    def mend(self, row: Row) -> Row:
        fields = stored_fields(row)
        for array in fields.values():
            array["storage_path"] = self._shard(array["storage_path"])
        for holder, key, path in files_in(row):
            holder[key] = self._file(path, len(self._moves)) + holder[key].removeprefix(path)
        for name, array in fields.items():
            if missing := self._missing(array["storage_path"]):
                raise DataError(
                    f"{missing}, which holds {name!r} of cut {row.get('id')!r}, is missing. Finish copying the "
                    "folder, or run the extraction again."
                )
        return row

    def _find_shard(self, path: str) -> str:
        """A shard's name is unique, so its new place is certain, and tells where its dataset was."""
        tail = PurePath(path).parts[-3:]
        if not (folders := self._datasets.get(tail)):
            return path
        old = PurePath(path).parents[2]
        # Of several copies of one dataset, the one that kept its name is meant.
        new = max(folders, key=lambda folder: (folder == old, folder.name == old.name))
        if new != old:
            self._moves[old] = new
        return str(new.joinpath(*tail))

    def _find_file(self, path: str, moves_known: int) -> str:
        old_path = Path(path)
        if not old_path.is_absolute() or (old_path.is_relative_to(self._root) and old_path.exists()):
            return path
        if old_path.parts[-3:] in self._datasets:
            return self._shard(path)
        for old, new in self._moves.items():
            moved = Path(os.path.normpath(new / os.path.relpath(old_path, old)))
            # What lay beside the folder has moved with it only if it is no longer there.
            if moved.exists() and (moved.is_relative_to(self._root) or not old_path.exists()):
                return str(moved)
        if not old_path.exists():  # With no shard to go by, the longest end of the path that exists here decides.
            for start in range(1, len(old_path.parts)):
                if (moved := self._root.joinpath(*old_path.parts[start:])).exists():
                    self.guess = self.guess or (path, moved)
                    return str(moved)
        return path

    def _missing(self, path: str) -> Path | None:
        """Where a shard should be, if it is not there."""
        shard = Path(path)
        if shard.parts[-3:] in self._datasets:
            return None
        own_folder = self._shard_folders.get(shard.parent.name)
        if own_folder and shard.parents[2] in self._moves:
            return own_folder / shard.name
        if shard.exists() or not shard.is_absolute():
            return None
        return own_folder / shard.name if own_folder else shard
