"""The indexes of several manifests read as one, and two of those joined by id."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from lhotse.cut import Cut

from lhotse_samplers.budget import Length
from lhotse_samplers.index import FileIndex, ListIndex

_IDS_NAMED = 5
Example = TypeVar("Example")


class CutIndex:
    """Cuts with distinct ids that can be measured without building them, and read by row.

    :param parts: manifest files and lists of cuts, one after the other.
    :param lengths: the lengths that will be asked for. A manifest that is new gives them all in one reading.
    """

    def __init__(self, parts: Sequence[Path | Sequence[Cut]], lengths: Sequence[Length]) -> None:
        self._parts = [FileIndex(part, lengths) if isinstance(part, Path) else ListIndex(part) for part in parts]
        #: Whether some cuts are the user's own objects, rather than built anew each time that they are read.
        self.holds_cuts = not all(isinstance(part, Path) for part in parts)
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
        return read_from_parts(rows, self._starts, lambda part, own_rows: self._parts[part].read(own_rows))

    def _refuse_duplicates(self) -> None:
        hashes = self.id_hashes()
        ordered = np.sort(hashes)
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        if not len(repeats):
            return
        for value in hashes[np.isin(hashes, repeats)]:
            rows = np.flatnonzero(hashes == value)[:2]
            first, second = self.read(rows)
            if first.id != second.id:  # Two ids have the same hash.
                continue
            owners = np.searchsorted(self._starts, rows, "right") - 1
            places = [
                f"cut {row - self._starts[owner] + 1} of {self._parts[owner].name}"
                for row, owner in zip(rows, owners, strict=True)
            ]
            raise ValueError(
                f"Duplicate cut id {first.id!r}: {places[0]} and {places[1]} "
                f"({len(repeats)} repeated in all). "
                "Remove the copies, or give them ids of their own with CutSet.modify_ids()."
            )


def read_from_parts(
    rows: np.ndarray, starts: np.ndarray, read: Callable[[int, np.ndarray], Iterable[Example]]
) -> list[Example]:
    """Read rows of parts that begin at ``starts``, with one call of ``read(part, its own rows)`` for each part."""
    owners = np.searchsorted(starts, rows, "right") - 1
    found = {owner: iter(read(owner, rows[owners == owner] - starts[owner])) for owner in set(owners.tolist())}
    return [next(found[owner]) for owner in owners.tolist()]


def join(source: CutIndex, target: CutIndex) -> np.ndarray | None:
    """Return the target's row for each of the source's, or None if the two are in the same order."""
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


def _unmatched(index: CutIndex, rows: np.ndarray, side: str, other_side: str, other: CutIndex) -> str:
    if not len(rows):
        return ""
    ids = ", ".join(repr(cut.id) for cut in index.read(rows[:_IDS_NAMED]))
    more = f" and {len(rows) - _IDS_NAMED} more" if len(rows) > _IDS_NAMED else ""
    return f"{len(rows)} {side} ids are missing from the {other_side} ({other.name}): {ids}{more}. "


def _chain(columns: list[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.concatenate(columns)
