"""A folder of files that can always be built again, shared by any number of processes.

An entry is one file: a body, then arrays, then a JSON footer and the footer's length. It appears by
an atomic rename, so a reader sees all of it or none. Locks only save work.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import secrets
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np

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
    with _locked(path.with_suffix(".lock")):
        return usable(path) or _write(path, stamp, build)


def _preferred_folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "lhotse-samplers"


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    except OSError as error:
        remedy = f"Set {FOLDER_VARIABLE} to a writable folder."
        spare = Path(tempfile.gettempdir()) / f"lhotse-samplers-{os.getuid()}"
        spare.mkdir(mode=0o700, exist_ok=True)
        if spare.lstat().st_uid != os.getuid():
            raise PermissionError(f"Cannot write the index cache to {folder} or {spare}. {remedy}") from error
        warnings.warn(
            f"Cannot write the index cache to {folder} ({error.strerror}); using {spare}. {remedy}", stacklevel=2
        )
        return spare


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a file system without locks: each process builds its own
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield


def _write(path: Path, stamp: str, build: Builder) -> Entry:
    for leftover in path.parent.glob(f"{path.stem}.*.partial"):
        with contextlib.suppress(FileNotFoundError):  # another process was quicker
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                leftover.unlink()
    build_id = secrets.token_hex(8)
    partial = path.with_suffix(f".{build_id}.partial")
    try:
        with partial.open("wb") as file:
            _append_arrays(file, build(file), stamp, build_id)
        entry = _read(partial, stamp)
        if entry is None:
            raise OSError(f"{partial} does not hold what was just written to it")
        partial.replace(path)
    except OSError as error:
        raise OSError(
            f"Cannot build the index cache in {path.parent}: {error}. If that folder is at fault, "
            f"set {FOLDER_VARIABLE} to one with room for the uncompressed manifest."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
    return entry._replace(path=path)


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
    """The entry, or None if it has to be built."""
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
