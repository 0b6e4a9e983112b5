"""A source whose lengths are all known: it plans the whole epoch, and reads only the cuts asked for."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from lhotse.cut import Cut

from lhotse_samplers.batches import Batches
from lhotse_samplers.budget import Budget, Length
from lhotse_samplers.cut_index import CutIndex, join
from lhotse_samplers.grouping import window_size
from lhotse_samplers.hashing import derive_key, permutation
from lhotse_samplers.index import row_blocks
from lhotse_samplers.plan import Settings, plan_epoch
from lhotse_samplers.state import Fingerprint, Position, other_data
from lhotse_samplers.steps import Step, deal_to_the_end, even_out


class IndexedInput:
    """One table, or two joined by id. An item is a row number of the first."""

    def __init__(self, tables: list[CutIndex]) -> None:
        self._indexes = tables
        self._target_rows = join(*tables) if len(tables) == 2 else None
        self._kept: np.ndarray | None = None
        self._memo: dict[str, tuple[Any, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_memo": {}}

    @property
    def num_cuts(self) -> int:
        return len(self._indexes[0]) - self.rejected

    @property
    def rejected(self) -> int:
        return 0 if self._kept is None else len(self._kept) - int(np.count_nonzero(self._kept))

    def filter(self, predicate: Callable[[Cut], bool]) -> None:
        """Ask ``predicate`` about every cut that is still in, once and for all epochs."""
        kept = np.ones(len(self._indexes[0]), dtype=bool) if self._kept is None else self._kept.copy()
        for block in row_blocks(len(kept)):
            rows = block[kept[block]]
            kept[rows] = [all(map(predicate, example)) for example in zip(*self.read(rows), strict=True)]
        self._kept, self._memo = kept, {}

    def measure(self, items: np.ndarray, length: Length) -> np.ndarray:
        return self._indexes[length.side].column(length)[self._rows(items, length.side)]

    def read(self, items: np.ndarray) -> list[list[Cut]]:
        """The cuts of each side."""
        return [table.read(self._rows(items, side)) for side, table in enumerate(self._indexes)]

    def checksum(self, items: np.ndarray) -> int:
        return 0  # the fingerprint covers every cut

    def fingerprint(self, budgets: Iterable[Budget]) -> Fingerprint:
        """Identify all that a plan under these budgets depends on. Paths and formats play no part."""
        durations = {Length(side) for side in range(len(self._indexes))}
        lengths = sorted(durations.union(length for budget in budgets for length, _ in budget.limits))

        def compute() -> Fingerprint:
            count = len(self._indexes[0])
            columns = (self.measure(np.arange(count), length).astype("<f8", copy=False) for length in lengths)
            return {
                "input": "indexed",
                "number of cuts": count,
                "ids or their order": _digest([self._indexes[0].id_hashes()]),
                "durations or other lengths": _digest(columns),
                "cuts that pass filter()": f"{self.num_cuts}/{_digest([self._kept])}"
                if self._kept is not None and self.rejected
                else "all",
            }

        return self._remember("fingerprint", lengths, compute)

    def steps(self, settings: Settings, position: Position, world_size: int) -> Iterator[Step]:
        """The steps after ``position``."""
        return deal_to_the_end(self._rest(settings, position), self.measure, settings, world_size)

    def remaining_steps(self, settings: Settings, position: Position, world_size: int) -> int:
        kept, _ = even_out(self._rest(settings, position), self.measure, settings, world_size)
        return -(-len(kept) // world_size)

    def remaining_duration(self, settings: Settings, position: Position) -> float:
        """In seconds, of the first side."""

        def compute() -> np.ndarray:
            durations = self.measure(self.plan(settings, position).items, Length())
            return np.append(durations[::-1].cumsum()[::-1], 0.0)

        key = (settings, position.epoch, position.earlier)
        return float(self._remember("durations", key, compute)[position.cuts])

    def plan(self, settings: Settings, position: Position) -> Batches:
        """All batches of the position's epoch, since the limits last changed."""

        def compute() -> Batches:
            count = len(self._indexes[0])
            key = derive_key("cuts", settings.seed, position.epoch)
            items = permutation(count, key) if settings.shuffle else np.arange(count)
            if self._kept is not None:
                items = items[self._kept[items]]
            if not len(items):
                return Batches.join([])

            def window_for(budget: Budget) -> int:
                if settings.buffer_size is not None:
                    return settings.buffer_size
                return window_size(items, self.measure, budget) if settings.shuffle else len(items)

            runs = plan_epoch([items], self.measure, settings, position.epoch, position.earlier, window_for)
            return Batches.join(list(runs))

        return self._remember("plan", (settings, position.epoch, position.earlier), compute)

    def _rows(self, items: np.ndarray, side: int) -> np.ndarray:
        return items if side == 0 or self._target_rows is None else self._target_rows[items]

    def _rest(self, settings: Settings, position: Position) -> Batches:
        if position.cuts_in_epoch > self.num_cuts:
            raise other_data(f"it is {position.cuts_in_epoch} cuts into an epoch of {self.num_cuts}")
        return self.plan(settings, position).after(position.cuts)

    def _remember(self, name: str, key: Any, compute: Callable[[], Any]) -> Any:
        """Keep the latest result of each kind."""
        if name not in self._memo or self._memo[name][0] != key:
            self._memo.pop(name, None)  # free the old one first
            self._memo[name] = (key, compute())
        return self._memo[name][1]


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()[:16]
