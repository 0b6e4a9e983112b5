"""The lengths and the cuts of one manifest file, or of one list of cuts, by row."""

from __future__ import annotations

import os
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from lhotse.cut import Cut

from lhotse_samplers import cache
from lhotse_samplers.budget import Length
from lhotse_samplers.hashing import hash_ids
from lhotse_samplers.lengths import length_of
from lhotse_samplers.manifest import is_compressed, parse_cut, scan

_STAMP_BYTES = 1 << 14


def row_blocks(count: int) -> Iterator[np.ndarray]:
    """Yield all rows, in pieces that are small enough to hold as cuts."""
    return (np.arange(start, min(start + 512, count)) for start in range(0, count, 512))


class ListIndex:
    """Cuts that are in memory already."""

    name = "the CutSet"

    def __init__(self, cuts: Sequence[Cut]) -> None:
        self._cuts = list(cuts)

    def __len__(self) -> int:
        return len(self._cuts)

    def id_hashes(self) -> np.ndarray:
        return hash_ids([cut.id for cut in self._cuts])

    def column(self, length: Length) -> np.ndarray:
        return np.array([length_of(cut, length) for cut in self._cuts], dtype=np.float64)

    def read(self, rows: np.ndarray) -> list[Cut]:
        return [self._cuts[row] for row in rows.tolist()]


class FileIndex:
    """A ``.jsonl`` or ``.jsonl.gz`` manifest, through the cache. It keeps no file open between reads."""

    def __init__(self, path: Path, lengths: Sequence[Length]) -> None:
        self.name = str(path)
        #: The lengths that are read whenever the manifest has to be scanned.
        self._lengths = sorted(length._replace(side=0) for length in lengths if length.unit != "duration")
        #: Columns that were read along with another, until they are asked for.
        self._unsaved: dict[Length, np.ndarray] = {}
        self._path = path.parent.resolve() / path.name  # A link keeps its name, which tells the format.
        self._stamp = _stamp(self._path)
        self._entry = self._fetch()
        self._contents = _contents(self._entry.arrays)

    def __len__(self) -> int:
        return len(self.id_hashes())

    def id_hashes(self) -> np.ndarray:
        return self._entry.arrays["id"]

    def column(self, length: Length) -> np.ndarray:
        """Return one length of every cut. Those other than duration are cached when first asked for."""
        if length.unit == "duration":
            return self._entry.arrays["duration"]
        length = length._replace(side=0)

        def build(_: BinaryIO) -> dict[str, np.ndarray]:
            others = [other for other in self._lengths if other != length]
            arrays, (column, *other_columns) = scan(self._path, None, [length, *others])
            if _contents(arrays) != self._contents:
                raise self._changed()
            self._unsaved = dict(zip(others, other_columns, strict=True))
            return {"length": column}

        if length in self._unsaved:
            return self._save_column(length, self._unsaved.pop(length))
        return cache.fetch(self._column_name(length), self._stamp, build).arrays["length"]

    def read(self, rows: np.ndarray) -> list[Cut]:
        cuts = []
        for row, line in zip(rows.tolist(), self._checked_lines(rows), strict=True):
            try:
                cuts.append(parse_cut(line))
            except ValueError as error:
                raise ValueError(f"{self.name}, cut {row + 1}: {error}") from error
        return cuts

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_entry"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reopen()

    def _fetch(self, damaged: str | None = None) -> cache.Entry:
        def build(copy: BinaryIO) -> dict[str, np.ndarray]:
            arrays, columns = scan(self._path, copy, self._lengths)
            if _stamp(self._path) != self._stamp:
                raise ValueError(f"{self.name} changed while it was indexed. Wait until it is fully written.")
            for length, column in zip(self._lengths, columns, strict=True):
                self._save_column(length, column)
            return arrays

        return cache.fetch(str(self._path), self._stamp, build, damaged=damaged)

    def _reopen(self, damaged: str | None = None) -> None:
        stamp, self._stamp = self._stamp, _stamp(self._path)
        entry = self._fetch(damaged)
        if _contents(entry.arrays) != self._contents:
            self._stamp = stamp
            raise self._changed()
        self._entry = entry

    def _changed(self) -> RuntimeError:
        return RuntimeError(
            f"{self.name} has changed since the sampler was made. Put the old file back, or make a new sampler."
        )

    def _column_name(self, length: Length) -> str:
        return f"{self._path}\0{length.unit}\0{length.field}"

    def _save_column(self, length: Length, column: np.ndarray) -> np.ndarray:
        return cache.fetch(self._column_name(length), self._stamp, lambda _: {"length": column}).arrays["length"]

    def _checked_lines(self, rows: np.ndarray) -> list[bytes]:
        lines = self._lines(rows)
        if lines is None:
            self._reopen(damaged=self._entry.build_id)
            warnings.warn(f"The cached copy of {self.name} was damaged or gone; it is rebuilt.", stacklevel=2)
            lines = self._lines(rows)
        if lines is None:
            raise OSError(f"{self.name} reads differently each time. Check its disk and {self._entry.path}.")
        return lines

    def _lines(self, rows: np.ndarray) -> list[bytes] | None:
        """Return the rows' text, or None if it is not what was indexed."""
        starts, sizes, crcs = (self._entry.arrays[name][rows].tolist() for name in ("start", "size", "crc"))
        lines = []
        try:
            with (self._entry.path if is_compressed(self._path) else self._path).open("rb", buffering=0) as file:
                for start, size in zip(starts, sizes, strict=True):
                    file.seek(start)
                    lines.append(file.read(size))
        except FileNotFoundError:
            return None
        return lines if list(map(zlib.crc32, lines)) == crcs else None


def _contents(arrays: dict[str, np.ndarray]) -> int:
    return zlib.crc32(arrays["crc"].data)


def _stamp(path: Path) -> str:
    """Return a text that changes whenever the file does. Timestamps can be coarse, so it covers the two ends too."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        head = file.read(_STAMP_BYTES)
        file.seek(max(status.st_size - _STAMP_BYTES, 0))
        ends = zlib.crc32(head + file.read(_STAMP_BYTES))
    return f"{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}/{ends}"
