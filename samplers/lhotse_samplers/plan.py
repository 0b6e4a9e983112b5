"""Turning an epoch's items into batches.

The plan is the same on every rank and for every world size. A saved state is a cursor into it, so a
change to its output needs a new state version, with this planner kept for the old one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lhotse_samplers.batches import Batches, fill_in_order
from lhotse_samplers.budget import Costs, Measure
from lhotse_samplers.copies import batch_apart, copies_in, first_repeats
from lhotse_samplers.grouping import order_by_length
from lhotse_samplers.hashing import derive_key, even_order, permutation
from lhotse_samplers.packing import pack_rows
from lhotse_samplers.position import MAX_REGROUPINGS, Settings

#: Up to this many copies for each batch of a window count as ids that met by chance.
_FEW_COPIES_A_BATCH = 0.04


@dataclass(frozen=True)
class Planner:
    """Plans one stage of an epoch: all of it, unless limits or weights were changed on the way."""

    settings: Settings
    epoch: int
    #: The number of stages before this one.
    stage: int
    measure: Measure
    #: For a mixture, gives the hashes of items' ids.
    ids_of: Callable[[np.ndarray], np.ndarray] | None = None

    def batches(self, chunks: Iterable[np.ndarray], window_size: int) -> Iterator[Batches]:
        """Batch items a window at a time. Each window's unfinished batch joins the next window.

        :param chunks: the items, already shuffled, in arrays of any size.
        """
        key = derive_key("batches", self.settings.seed, self.epoch, self.stage)
        unfinished: Batches | None = None
        for number, window in enumerate(_windows(chunks, window_size)):
            items = window if unfinished is None else np.concatenate((unfinished.items, window))
            run = self._batch_window(items, derive_key(key, number))
            if self._groups and not self.settings.shuffle:
                yield run  # Here the same longest cuts would be passed on from window to window for ever.
            else:
                unfinished = run.between(len(run) - 1, len(run))
                yield run.between(0, len(run) - 1)
        if unfinished is not None:
            yield unfinished

    @property
    def _packs(self) -> bool:
        return self.settings.budget.pack and self.stage < MAX_REGROUPINGS

    @property
    def _groups(self) -> bool:
        budget = self.settings.budget
        return self.settings.group_by_length and budget.has_limit and not budget.pack and self.stage < MAX_REGROUPINGS

    def _batch_window(self, items: np.ndarray, key: int) -> Batches:
        """Return one window's batches, with the unfinished one last."""
        budget, count = self.settings.budget, len(items)
        costs = budget.costs(items, self.measure)
        if self._groups:
            run = self._group(items, costs, key)
        elif self._packs:
            ids = self.ids_of(items) if self.ids_of else None
            run = pack_rows(items, costs, budget, derive_key("rows", key) if self.settings.shuffle else 0, ids)
        else:
            stops = first_repeats(self.ids_of(items)) if self.ids_of else None
            return Batches.of_sizes(items, fill_in_order(count, costs, budget, until=count, stops=stops))
        if not self.settings.shuffle:
            return run
        # Corpora differ in their lengths, so a mixture is even only if short and long batches take turns.
        shuffle = even_order if self.settings.weighting else permutation
        return run.reordered(np.append(shuffle(len(run) - 1, key), len(run) - 1))

    def _group(self, items: np.ndarray, costs: Costs, key: int) -> Batches:
        """Batch items of similar length together."""
        budget, count = self.settings.budget, len(items)
        order = order_by_length(items, self.measure, budget)
        items, costs = items[order], [(cost[order], limit) for cost, limit in costs]

        # When shuffling, fill batches from both ends towards a random point. The unfinished batch, which is
        # put off or dropped, then holds cuts of any length rather than always the longest.
        sizes = fill_in_order(count, costs, budget, until=key % count if self.settings.shuffle else count)
        met = sum(sizes)
        from_the_end = [(cost[met:][::-1], limit) for cost, limit in costs]
        sizes += fill_in_order(count - met, from_the_end, budget, until=count - met)
        run = Batches.of_sizes(np.concatenate((items[:met], items[met:][::-1])), sizes)
        if self.ids_of is None or not len(copies := copies_in(run, self.ids_of(run.items))):
            return run
        if len(copies) > len(run) * _FEW_COPIES_A_BATCH:
            return batch_apart(items, self.ids_of(items), costs, budget)

        # A few ids met by chance. It is much quicker to batch those cuts again with the unfinished batch alone.
        loose = np.union1d(copies, np.arange(run.bounds[-2], count))
        items = run.items[loose]
        items = items[order_by_length(items, self.measure, budget)]
        again = batch_apart(items, self.ids_of(items), budget.costs(items, self.measure), budget)
        return Batches.join([run.without(loose), again])


def _windows(chunks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    held: np.ndarray | None = None
    for chunk in chunks:
        held = chunk if held is None or not len(held) else np.concatenate((held, chunk))
        while len(held) >= size:
            yield held[:size]
            held = held[size:]
    if held is not None and len(held):
        yield held
