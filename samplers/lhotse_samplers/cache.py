"""A folder of files that can always be built again, shared by any number of processes.

An entry is one file: a body, then arrays, then a JSON footer and the footer's length. It appears by
an atomic rename, so a reader sees all of it or none. Locks only save work.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from filelock import FileLock
from platformdirs import user_cache_dir

FOLDER_VARIABLE = "LHOTSE_SAMPLERS_CACHE"
_LAYOUT = "v1"
# A mapping keeps a file descriptor, and a corpus may have thousands of small manifests.
_MAP_FROM_BYTES = 1 << 20
_ABANDONED_AFTER_SECONDS = 3600

#: Writes an entry's body to the file and returns its arrays.
Builder = Callable[[BinaryIO], dict[str, np.ndarray]]


class Entry(NamedTuple):
    path: Path
    arrays: dict[str, np.ndarray]
    #: Differs each time that the entry is built.
    build_id: str


class _Footer(msgspec.Struct):
    stamp: str
    build_id: str
    start: int
    size: int
    crc: int
    #: Name, dtype and size in bytes of each array, in the file's order.
    arrays: list[tuple[str, str, int]]


def fetch(name: str, stamp: str, build: Builder, *, damaged: str | None = None) -> Entry:
    """Open the entry ``name``, building it if it is missing, damaged or has another ``stamp``.

    :param damaged: the id of a build whose body turned out to be damaged.
    """
    file_name = f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.{_LAYOUT}"

    def usable(path: Path) -> Entry | None:
        entry = _read(path, stamp)
        return entry if entry and entry.build_id != damaged else None

    folder = _preferred_folder()
    if entry := usable(folder / file_name):
        return entry
    path = _writable(folder) / file_name
    lock = FileLock(path.with_suffix(".lock"))
    with contextlib.suppress(OSError, NotImplementedError):  # Without locks, each process builds its own.
        lock.acquire()
    try:
        _remove_leftovers(path, locked=lock.is_locked)
        # Where locks hold on one machine only, another may take our file for a leftover. It does so once.
        for _ in range(2):
            if entry := usable(path) or _write(path, stamp, build):
                return entry
    finally:
        lock.release()
    raise _cannot_build(path, f"{path.name} does not hold what was just written to it")


def _preferred_folder() -> Path:
    chosen = os.environ.get(FOLDER_VARIABLE) or user_cache_dir("lhotse-samplers", appauthor=False)
    return Path(chosen).expanduser().absolute()


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    except OSError as error:
        remedy = f"Set {FOLDER_VARIABLE} to a writable folder."
        with tempfile.TemporaryFile() as own_file:  # Windows has no os.getuid().
            user = os.fstat(own_file.fileno()).st_uid
        spare = Path(tempfile.gettempdir()) / f"lhotse-samplers-{user}"
        spare.mkdir(mode=0o700, exist_ok=True)
        if spare.lstat().st_uid != user:
            raise PermissionError(f"Cannot write the index cache to {folder} or {spare}. {remedy}") from error
        warnings.warn(
            f"Cannot write the index cache to {folder} ({error.strerror}); using {spare}. {remedy}", stacklevel=2
        )
        return spare


def _remove_leftovers(path: Path, *, locked: bool) -> None:
    """Remove what killed builds left: this entry's files if we hold its lock, and any that have lain for long."""
    for leftover in path.parent.glob("*.partial"):
        with contextlib.suppress(OSError):  # Another process was quicker, or the file is another user's.
            is_old = time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_SECONDS
            if is_old or (locked and leftover.name.startswith(path.stem)):
                leftover.unlink()


def _write(path: Path, stamp: str, build: Builder) -> Entry | None:
    """Build the entry. The result is None if another process removed or replaced the file meanwhile."""
    build_id = secrets.token_hex(8)
    partial = path.with_suffix(f".{build_id}.partial")
    try:
        with partial.open("wb") as file:
            _append_arrays(file, build(file), stamp, build_id)
        with contextlib.suppress(FileNotFoundError):
            partial.replace(path)
    except OSError as error:
        raise _cannot_build(path, str(error)) from error
    finally:
        partial.unlink(missing_ok=True)
    return _read(path, stamp)


def _cannot_build(path: Path, cause: str) -> OSError:
    return OSError(
        f"Cannot build the index cache in {path.parent}: {cause}. If that folder is at fault, "
        f"set {FOLDER_VARIABLE} to one with room for the uncompressed manifest."
    )


def _append_arrays(file: BinaryIO, arrays: dict[str, np.ndarray], stamp: str, build_id: str) -> None:
    file.write(bytes(-file.tell() % 8))
    start, crc = file.tell(), 0
    widest_first = sorted(arrays.items(), key=lambda named: -named[1].itemsize)  # keeps each one aligned
    for _, array in widest_first:
        file.write(array.data)
        crc = zlib.crc32(array.data, crc)
    layout = [(name, array.dtype.str, array.nbytes) for name, array in widest_first]
    footer = msgspec.json.encode(_Footer(stamp, build_id, start, file.tell() - start, crc, layout))
    file.write(footer + zlib.crc32(footer).to_bytes(4, "little") + len(footer).to_bytes(4, "little"))


def _read(path: Path, stamp: str) -> Entry | None:
    """Return the entry at ``path``, or None if it is missing, damaged or out of date."""
    try:
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            footer_crc, footer_size = np.frombuffer(file.read(8), "<u4").tolist()
            file.seek(-8 - footer_size, os.SEEK_END)
            text = file.read(footer_size)
            footer = msgspec.json.decode(text, type=_Footer)
            if zlib.crc32(text) != footer_crc or footer.stamp != stamp:
                return None
            if footer.size >= _MAP_FROM_BYTES:
                data = np.asarray(np.memmap(file, np.uint8, "r", footer.start, footer.size))
            else:
                file.seek(footer.start)
                data = np.frombuffer(file.read(footer.size), np.uint8)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    if zlib.crc32(data.data) != footer.crc:
        return None
    arrays = {}
    for name, dtype, size in footer.arrays:
        arrays[name], data = data[:size].view(dtype), data[size:]
    return Entry(path, arrays, footer.build_id)
