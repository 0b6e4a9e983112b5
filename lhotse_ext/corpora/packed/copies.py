"""Copying audio out of shards that cannot be read in place, into tars that can.

A shard's copies lie in a folder that is named by a digest of the shard's content. So a moved shard is not copied
again, a changed one is, and nothing inside a shard has a say in where a file goes.
"""

import io
import os
import tarfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock, Timeout
from tqdm import tqdm

from lhotse_ext.files import replacing, writing_in
from lhotse_ext.store.folder import copied_audio_folder

_NOTES = ".shards"
_NAME_LENGTH = 24


class BrokenShardError(Exception):
    """A shard cannot be read. Unlike a failure to write its copy, that does not end the run."""


class Copies:
    """The copies that belong to one output folder.

    :param output_dir: None stands for a folder in the user's cache.
    """

    def __init__(self, output_dir: Path | None) -> None:
        self.output_dir = (output_dir or platformdirs.user_cache_path("lhotse-ext") / "corpora").resolve()
        self._folder = copied_audio_folder(self.output_dir)

    def folder_for(self, shard: Path) -> Path:
        """Where a shard's copies belong. The shard is read for its digest only if it is new or was touched.

        :raises BrokenShardError: the shard cannot be read.
        """
        try:
            status = shard.stat()
            note = self._note(shard, f"{status.st_size} {status.st_mtime_ns}")
            name = note.read_text() if note.is_file() else ""
            if len(name) == _NAME_LENGTH:
                return self._folder / name
            digest = xxhash.xxh3_128()
            with shard.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        except OSError as error:
            raise BrokenShardError(error.strerror) from error
        name = digest.hexdigest()[:_NAME_LENGTH]
        with writing_in(note.parent), replacing(note) as scratch:
            scratch.write_text(name)
        return self._folder / name

    def copy_each(self, shards: Sequence[Path], copy: Callable[[Path], None]) -> dict[Path, BrokenShardError]:
        """Call ``copy`` for each shard under a lock, so that ranks share the work. Give the errors of broken shards."""
        errors = {}
        waiting = list(shards)
        with (
            writing_in(self._folder / _NOTES),
            tqdm(total=len(shards), desc="Copying audio out of shards", unit="shard", delay=2, disable=None) as bar,
        ):
            for timeout in (0, -1):  # First take what no other process has, and then wait for the rest.
                shards, waiting = waiting, []
                for shard in shards:
                    try:
                        with FileLock(self._note(shard, "lock"), timeout):
                            copy(shard)
                    except Timeout:
                        waiting.append(shard)
                        continue
                    except BrokenShardError as error:
                        errors[shard] = error
                    bar.update()
        return errors

    def _note(self, shard: Path, topic: str) -> Path:
        return self._folder / _NOTES / xxhash.xxh3_128_hexdigest(os.fsencode(f"{shard.absolute()} {topic}"))


def holds_copies(folder: Path) -> bool:
    """Whether ``folder`` is one that :class:`Copies` fills."""
    return (folder / _NOTES).is_dir()


def is_whole_tar(path: Path) -> bool:
    """Whether a copy exists and still has its end. It is written whole, but may since have been moved in part."""
    if not path.is_file() or (size := path.stat().st_size) % tarfile.RECORDSIZE or not size:
        return False
    with path.open("rb") as file:
        file.seek(-2 * tarfile.BLOCKSIZE, os.SEEK_END)
        return not any(file.read())


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    """Write a tar, whole or not at all. Equal members give an equal file."""
    with (
        writing_in(path.parent),
        replacing(path) as scratch,
        tarfile.open(scratch, "w", format=tarfile.GNU_FORMAT, copybufsize=1 << 20) as archive,  # type: ignore[call-overload]
    ):
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
