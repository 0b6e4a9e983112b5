"""Runs of batches, and how a sequence of items is divided into one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lhotse_samplers.budget import Budget, Costs


@dataclass(frozen=True, eq=False)
class Batches:
    """Consecutive batches: batch ``i`` is ``items[bounds[i]:bounds[i + 1]]``.

    An item stands for one cut or pair. Only the input that made it knows what it is.
    """

    items: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of_sizes(cls, items: np.ndarray, sizes: Sequence[int] | np.ndarray) -> Batches:
        return cls(items, np.concatenate(([0], np.cumsum(sizes, dtype=np.int64))))

    @classmethod
    def join(cls, runs: Sequence[Batches]) -> Batches:
        if not runs:
            return cls.of_sizes(np.empty(0, dtype=np.int64), [])
        items = np.concatenate([run.items for run in runs])
        return cls.of_sizes(items, np.concatenate([run.sizes for run in runs]))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.batch, range(len(self)))

    def batch(self, index: int) -> np.ndarray:
        return self.items[self.bounds[index] : self.bounds[index + 1]]

    def between(self, start: int, stop: int) -> Batches:
        """Return the batches from ``start`` up to ``stop``, or up to the last one."""
        bounds = self.bounds[start : stop + 1]
        return Batches(self.items[bounds[0] : bounds[-1]], bounds - bounds[0])

    def after(self, count: int) -> Batches:
        """Return what is left without the first ``count`` items, which may end inside a batch."""
        return Batches(self.items[count:], np.concatenate(([0], self.bounds[self.bounds > count] - count)))

    def without(self, places: np.ndarray) -> Batches:
        """Return the batches without the items at these sorted places. A batch that loses all of its items goes."""
        return Batches(np.delete(self.items, places), np.unique(self.bounds - places.searchsorted(self.bounds)))

    def reordered(self, order: np.ndarray) -> Batches:
        """Return the same batches, with batch ``order[i]`` in place ``i``."""
        sizes = self.sizes[order]
        moves = self.bounds[order] - (np.cumsum(sizes) - sizes)
        return Batches.of_sizes(self.items[np.arange(len(self.items)) + np.repeat(moves, sizes)], sizes)


def fill_in_order(count: int, costs: Costs, budget: Budget, until: int, stops: np.ndarray | None = None) -> list[int]:
    """Fill batches greedily from ``count`` items, in order, and return their sizes.

    An item that breaks a limit by itself gets a batch of its own.

    :param until: no batch starts at or after this item.
    :param stops: for a batch that starts at each item, the item at which it has to end.
    """
    if budget.strict and stops is None and until > 1 and len(costs) == 1:
        changes = np.diff(costs[0][0])
        if (changes >= 0).all() or (changes <= 0).all():
            return _fill_sorted(*costs[0], min(budget.max_cuts or count, count), until)
    ordinals = np.arange(1.0, count + 1)
    sizes: list[int] = []
    start, span = 0, 64
    while start < until:
        stop = count if stops is None else int(stops[start])
        room = min(stop - start, budget.max_cuts or count)
        size = span = min(span, room)
        for cost, limit in costs:
            ahead = cost[start : start + span]
            loads = np.maximum.accumulate(ahead) * ordinals[:span] if budget.strict else ahead.cumsum()
            size = min(size, int(loads.searchsorted(limit, "right")))
        if size < span or span == room:  # Otherwise everything in sight fits, so look further ahead.
            sizes.append(max(size, 1))
            start += sizes[-1]
        span = 2 * size + 16
    return sizes


def _fill_sorted(cost: np.ndarray, limit: float, most_cuts: int, until: int) -> list[int]:
    """Do the same several times as fast for sorted costs, where a batch's longest item is its first or its last."""
    with np.errstate(divide="ignore", over="ignore"):
        room = np.minimum(np.floor(limit / cost), most_cuts)
    # The quotient can round the other way from the product, which decides.
    room[(room < most_cuts) & ((room + 1) * cost <= limit)] += 1
    room[room * cost > limit] -= 1
    # For each item, this is the size of a batch in which it is the longest.
    capacity = np.maximum(room, 1).astype(np.int64)
    is_descending = cost[0] > cost[-1]
    earliest_start = np.arange(1, len(cost) + 1) - capacity
    sizes: list[int] = []
    start = 0
    while start < until:
        stop = min(start + capacity[start], len(cost)) if is_descending else earliest_start.searchsorted(start, "right")
        sizes.append(int(stop) - start)
        start += sizes[-1]
    return sizes
