"""Several indexes read as one table of cuts, and two tables joined by id."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lhotse.cut import Cut

from lhotse_samplers.budget import Length
from lhotse_samplers.index import FileIndex, ListIndex

_IDS_NAMED = 5


class CutIndex:
    """Cuts with distinct ids that can be measured without building them, and read by row.

    :param parts: manifest files and lists of cuts, one after the other.
    """

    def __init__(self, parts: Sequence[Path | Sequence[Cut]]) -> None:
        self._parts = [FileIndex(part) if isinstance(part, Path) else ListIndex(part) for part in parts]
        self._starts = np.cumsum([0, *map(len, self._parts)])
        self._columns: dict[Length, np.ndarray] = {}
        self._refuse_duplicates()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_columns": {}}

    @property
    def name(self) -> str:
        return self._parts[0].name + (f" and {len(self._parts) - 1} more" if len(self._parts) > 1 else "")

    def id_hashes(self) -> np.ndarray:
        return _chain([part.id_hashes() for part in self._parts])

    def column(self, length: Length) -> np.ndarray:
        if length not in self._columns:
            self._columns[length] = _chain([part.column(length) for part in self._parts])
        return self._columns[length]

    def read(self, rows: np.ndarray) -> list[Cut]:
        if len(self._parts) == 1:
            return self._parts[0].read(rows)
        owners = self._owners(rows)
        cuts = {
            owner: iter(self._parts[owner].read(rows[owners == owner] - self._starts[owner]))
            for owner in set(owners.tolist())
        }
        return [next(cuts[owner]) for owner in owners.tolist()]

    def _owners(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, rows, "right") - 1

    def _refuse_duplicates(self) -> None:
        hashes = self.id_hashes()
        ordered = np.sort(hashes)
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        for value in hashes[np.isin(hashes, repeats)] if len(repeats) else ():
            rows = np.flatnonzero(hashes == value)[:2]
            first, second = self.read(rows)
            if first.id != second.id:  # two ids with one hash
                continue
            places = [
                f"cut {row - self._starts[owner] + 1} of {self._parts[owner].name}"
                for row, owner in zip(rows, self._owners(rows), strict=True)
            ]
            raise ValueError(
                f"Duplicate cut id {first.id!r}: {places[0]} and {places[1]} "
                f"({len(repeats)} repeated in all). "
                "Remove the copies, or give them ids of their own with CutSet.modify_ids()."
            )


def join(source: CutIndex, target: CutIndex) -> np.ndarray | None:
    """The target's row for each of the source's, or None if the two are in the same order."""
    source_ids, target_ids = source.id_hashes(), target.id_hashes()
    if np.array_equal(source_ids, target_ids):
        return None
    if not np.array_equal(np.sort(source_ids), np.sort(target_ids)):
        faults = [
            _unmatched(source, np.flatnonzero(~np.isin(source_ids, target_ids)), "source", "target", target),
            _unmatched(target, np.flatnonzero(~np.isin(target_ids, source_ids)), "target", "source", source),
        ]
        raise ValueError("".join(faults) + "Give both sides the same ids, for example with CutSet.subset().")
    rows = np.empty(len(source), dtype=np.int64)
    rows[np.argsort(source_ids, kind="stable")] = np.argsort(target_ids, kind="stable")
    return rows


def _unmatched(table: CutIndex, rows: np.ndarray, side: str, other_side: str, other: CutIndex) -> str:
    if not len(rows):
        return ""
    ids = ", ".join(repr(cut.id) for cut in table.read(rows[:_IDS_NAMED]))
    more = f" and {len(rows) - _IDS_NAMED} more" if len(rows) > _IDS_NAMED else ""
    return f"{len(rows)} {side} ids are missing from the {other_side} ({other.name}): {ids}{more}. "


def _chain(columns: list[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.concatenate(columns)
