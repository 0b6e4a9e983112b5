"""Writing and reading HDF5 files of checksummed arrays, as Lhotse's ``numpy_hdf5`` storage reads them.

After the HDF5 data comes the *chunk index*, a hash table that leads straight to each array's chunks. Opening an
HDF5 file and a dataset takes several times as long as reading a short array, and a shuffled batch has its cuts in
as many files. HDF5 ignores the table, and cuts it off when a file is opened for writing. The table is only a
shortcut. HDF5 reads any array that the table lacks, or whose bytes do not match their digest.
"""

import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from lhotse_ext.files import replacing

_CHUNK_BYTES = 1 << 20  # What one checksum covers, and so the least that reading part of an array costs.
_OPEN_FILES = 128
_FLETCHER_COLUMNS = 2048
_CACHE_BYTES = 1 << 18  # Of HDF5's structures while writing, which take twenty times as much in memory.

# A slot holds a chunk's tag, its place in the file, its rows when full and its data type. A digest of these and of
# the chunk's values follows.
_HEAD = struct.Struct("<8sQI4s")
_SLOT = _HEAD.size + 8
_REACH = 32  # A chunk lies in one of this many slots from the one that its tag names.
_FOOTER = struct.Struct("<Q8s")  # It holds the number of slots that a tag can name, and then the mark.
_MARK = b"LXTABLE1"
_TYPES = {name.encode().ljust(4, b"\0"): np.dtype(name) for name in ("<f2", "<f4", "<i2", "<i4", "<i8", "|u1")}


@contextmanager
def writing_arrays(path: Path) -> Iterator[Callable[[Mapping[str, np.ndarray]], None]]:
    """Yield a function that writes arrays under their keys. The file appears after the block, whole or not at all.

    The result is what ``create_dataset`` gives with ``fletcher32=True``. But HDF5 only finds each chunk its place. It
    would copy the values twice, and sum them slowly while it holds the interpreter's lock.
    """
    index = _ChunkIndex()
    with replacing(path) as scratch, _Disk(scratch, "w+") as disk, disk.failure_first():

        def add(arrays: Mapping[str, np.ndarray]) -> None:
            # All are placed first, as HDF5 is several times slower when the values have passed through the caches.
            layouts = [_place(file, key, array, disk.stand_in) for key, array in arrays.items()]
            for (key, array), (rows, places) in zip(arrays.items(), layouts, strict=True):
                for number, place in enumerate(places):
                    values = np.ascontiguousarray(array[number * rows :][:rows])
                    octets, size = values.reshape(-1).view(np.uint8), rows * array.nbytes // len(array)
                    index.add(_HEAD.pack(_tag(key, array.shape, number), place, rows, array.dtype.str.encode()), values)
                    disk.seek(place)
                    disk.write(octets)
                    disk.write(bytes(size - len(octets)) + _fletcher32(octets, size))
            disk.raise_failure()

        # From this version of the file format, HDF5's own structures carry checksums too.
        with h5py.File(disk, "w", libver=("v110", "v110")) as file:
            cache = file.id.get_mdc_config()
            cache.set_initial_size, cache.min_size = True, _CACHE_BYTES
            cache.initial_size = cache.max_size = _CACHE_BYTES
            file.id.set_mdc_config(cache)
            yield add
        disk.seek(0, os.SEEK_END)
        disk.write(index.to_bytes())


class _Disk(FileIO):
    """A file that keeps its failures from HDF5, which does not survive a full disk, until they are asked for."""

    _failure: OSError | None = None
    _stand_in = np.empty(0, np.uint8)

    def stand_in(self, size: int) -> np.ndarray:
        """Bytes to hand HDF5 in place of a chunk. They are not written."""
        if size > len(self._stand_in):
            self._stand_in = np.ones(size, np.uint8)  # Unlike zeros, these would fail their checksum.
        return self._stand_in[:size]

    def write(self, content: Any) -> int:
        rest = np.frombuffer(content, np.uint8)
        try:
            while len(rest) and not np.may_share_memory(rest, self._stand_in):
                rest = rest[super().write(rest.data) :]
        except OSError as error:
            self._failure = error
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        return 0 if self._failure else super().truncate(size)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    @contextmanager
    def failure_first(self) -> Iterator[None]:
        """Raise any failure after the block, also in place of HDF5's error on reading back what was never written."""
        try:
            yield
        finally:
            self.raise_failure()


def _place(file: h5py.File, key: str, array: np.ndarray, stand_in: Callable[[int], Any]) -> tuple[int, list[int]]:
    """Create an array's dataset. Give the rows of its chunks, and the byte at which each starts."""
    chunks = math.ceil(array.nbytes / _CHUNK_BYTES)
    rows = math.ceil(len(array) / chunks)  # Chunks are even, as a part-filled one takes its full size on disk.
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((rows, *array.shape[1:]))
    settings.set_fletcher32()
    settings.set_obj_track_times(False)
    kind, space = h5py.h5t.py_create(array.dtype, logical=True), h5py.h5s.create_simple(array.shape)
    stored, firsts = h5py.h5d.create(file.id, key.encode(), kind, space, settings), range(0, len(array), rows)
    for first in firsts:
        stored.write_direct_chunk((first, *[0] * (array.ndim - 1)), stand_in(rows * array.nbytes // len(array) + 4))
    return rows, [stored.get_chunk_info(number).byte_offset for number in range(len(firsts))]


def _fletcher32(octets: np.ndarray, size: int) -> bytes:
    """HDF5's checksum of ``size`` bytes, which are ``octets`` and then zeros.

    It is two sums modulo 65,535: of the 16-bit words, and of each word times its distance from the end. The second
    follows from the sums of the rows and columns of a table of the words. Their byte order changes only the result's.
    """
    words = (np.append(octets, np.uint8(0)) if len(octets) % 2 else octets).view("<u2")
    rest = words[: len(words) % _FLETCHER_COLUMNS]
    total, weighted = int(rest.sum()), int(rest @ np.arange(len(words), len(words) - len(rest), -1))
    if len(table := words[len(rest) :].reshape(-1, _FLETCHER_COLUMNS)):
        rows, columns = table.sum(1, np.uint32), table.sum(0, np.uint32 if len(table) <= 1 << 16 else np.int64)
        total += int(rows.sum())
        weighted += _FLETCHER_COLUMNS * int(rows @ np.arange(len(rows) - 1, -1, -1))
        weighted += int(columns @ np.arange(_FLETCHER_COLUMNS, 0, -1))
    weighted += total * (math.ceil(size / 2) - len(words))
    return struct.pack(">HH", *(each and (each - 1) % 0xFFFF + 1 for each in (total, weighted)))


def read_array(path: str, key: str, shape: Sequence[int], rows: slice) -> np.ndarray:
    """Give what :func:`read_through_hdf5` gives, but through the file's chunk index if it has one."""
    values = read_through_index(path, key, shape, rows) if shape else None
    return read_through_hdf5(path, key, shape, rows) if values is None else values


def read_through_hdf5(path: str, key: str, shape: Sequence[int], rows: slice) -> np.ndarray:
    """Read consecutive ``rows`` of an array that is expected to have ``shape``.

    Damage raises what h5py raises: an ``OSError`` without an ``errno``, a ``KeyError`` or a ``RuntimeError``.
    """
    stored = _open(path, os.getpid())[key]
    if stored.shape != tuple(shape):
        raise OSError(f"its shape is {stored.shape}, but the manifest says {tuple(shape)}")
    return stored[rows if shape else ...]


def close_files() -> None:
    """Close the files that :func:`read_through_hdf5` keeps open, so that it sees them as they now are."""
    _open.cache_clear()


@lru_cache(_OPEN_FILES)
def _open(path: str, process: int) -> h5py.File:
    """Open a file once for each process, because a handle must not cross a fork.

    A file that drops out of the cache closes when its last reader ends.
    """
    return h5py.File(path, "r", rdcc_nbytes=0)


class _ChunkIndex:
    """Collects the chunks of a file that is being written."""

    def __init__(self) -> None:
        self._entries: list[bytes] = []

    def add(self, head: bytes, values: np.ndarray) -> None:
        self._entries.append(head + _digest(head, values))

    def to_bytes(self) -> bytes:
        size = 2 * len(self._entries) + 1
        slots = [b""] * (size + _REACH)
        for entry in self._entries:
            first = _home(entry, size)
            if b"" in slots[first : first + _REACH]:
                slots[slots.index(b"", first)] = entry
        return b"".join(slot or bytes(_SLOT) for slot in slots) + _FOOTER.pack(size, _MARK)


def read_through_index(path: str, key: str, shape: Sequence[int], rows: slice) -> np.ndarray | None:
    """Read consecutive ``rows`` of the array ``key``, if the file's table vouches for them under that ``shape``."""
    with FileIO(path) as file:
        end = os.fstat(file.fileno()).st_size - _FOOTER.size
        if end < 0:
            return None
        file.seek(end)
        size, mark = _FOOTER.unpack(file.read(_FOOTER.size))
        table = end - (size + _REACH) * _SLOT
        if mark != _MARK or table < 0 or size == 0:
            return None
        if not (entry := _find(file, table, size, _tag(key, shape, 0))):
            return None
        _, _, step, dtype = _HEAD.unpack_from(entry)
        start, stop, _ = rows.indices(shape[0])
        if not step or start >= stop or dtype not in _TYPES:
            return None
        first = start // step * step
        last = min(math.ceil(stop / step) * step, shape[0])  # Only whole chunks can be checked.
        values = np.empty((last - first, *shape[1:]), _TYPES[dtype])
        for at in range(first, stop, step):
            chunk = _find(file, table, size, _tag(key, shape, at // step)) if at else entry
            if not chunk or _HEAD.unpack_from(chunk)[2:] != (step, dtype):
                return None
            if not _fill(values[at - first :][:step], file, chunk, table):
                return None
    return values if len(values) == stop - start else values[start - first : stop - first].copy()


def _find(file: FileIO, table: int, size: int, tag: bytes) -> bytes:
    """The slot that has ``tag``, or nothing."""
    file.seek(table + _home(tag, size) * _SLOT)
    slots = file.read(_REACH * _SLOT)
    at = slots.find(tag)
    return slots[at : at + _SLOT] if at >= 0 and at % _SLOT == 0 else b""


def _fill(values: np.ndarray, file: FileIO, entry: bytes, limit: int) -> bool:
    """Read a chunk into ``values``, and tell whether it is whole and matches its digest."""
    file.seek(min(_HEAD.unpack_from(entry)[1], limit))
    return file.readinto(values.data) == values.nbytes and entry[_HEAD.size :] == _digest(entry[: _HEAD.size], values)


def _tag(key: str, shape: Sequence[int], chunk: int) -> bytes:
    return xxh3_64_digest(" ".join([key, *map(str, shape), str(chunk)]).encode())


def _home(tag: bytes, size: int) -> int:
    return int.from_bytes(tag[:8], "little") % size


def _digest(head: bytes, values: np.ndarray) -> bytes:
    return xxh3_64_digest(values.data, xxh3_64_intdigest(head))
