"""Writing and reading HDF5 files of checksummed arrays, as Lhotse's ``numpy_hdf5`` storage reads them."""

import io
import math
import os
from collections.abc import Sequence
from functools import lru_cache

import h5py
import numpy as np

from lhotse_ext.store import chunk_index

_CHUNK_BYTES = 1 << 20  # What one checksum covers, and so the least that reading part of an array costs.
_OPEN_FILES = 128


class ArrayFile:
    """A new file. It is built in memory, as HDF5 does not survive a full disk."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        # From this version of the file format, HDF5's own structures carry checksums too.
        self._file = h5py.File(self._buffer, "w", libver=("v110", "v110"))
        self._index = chunk_index.ChunkIndex()

    def add(self, key: str, array: np.ndarray) -> None:
        chunks = math.ceil(array.nbytes / _CHUNK_BYTES)
        rows = math.ceil(len(array) / chunks)  # Chunks are even, as a part-filled one takes its full size on disk.
        stored = self._file.create_dataset(key, data=array, chunks=(rows, *array.shape[1:]), fletcher32=True).id
        self._index.add(
            key, array, rows, [stored.get_chunk_info(i).byte_offset for i in range(stored.get_num_chunks())]
        )

    def close(self) -> memoryview:
        """The finished file's bytes."""
        self._file.close()
        self._buffer.seek(0, os.SEEK_END)
        self._buffer.write(self._index.to_bytes())
        return self._buffer.getbuffer()


def read_array(path: str, key: str, shape: Sequence[int], rows: slice) -> np.ndarray:
    """Give what :func:`read_through_hdf5` gives, but through the file's chunk index if it has one."""
    values = chunk_index.read(path, key, shape, rows) if shape else None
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
