"""Lengths, budget, seed and epoch in; the epoch's batches out.

The plan is the same on every rank and for every world size. A saved state is a cursor into it, so a
change to its output needs a new state version, with this planner kept for the old one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lhotse_samplers.batches import Batches, pack
from lhotse_samplers.budget import Budget, Measure
from lhotse_samplers.grouping import order_by_length
from lhotse_samplers.hashing import derive_key, permutation

#: Regrouping an epoch under new limits leaves the old ones in the state. To keep that small, the
#: remaining cuts are only repacked, in the order they have, from this many changes in one epoch on.
MAX_REGROUPINGS = 6


@dataclass(frozen=True)
class Settings:
    """Everything but the data and the epoch that decides which batches there are."""

    budget: Budget
    shuffle: bool
    group_by_length: bool
    buffer_size: int | None
    drop_last: bool
    seed: int


class Stage(NamedTuple):
    """A part of the epoch that ran under other limits, and how many items it handed out."""

    budget: Budget
    cuts: int


def plan_epoch(
    chunks: Iterable[np.ndarray],
    measure: Measure,
    settings: Settings,
    epoch: int,
    earlier: tuple[Stage, ...],
    window_for: Callable[[Budget], int],
    on_skip: Callable[[np.ndarray], None] | None = None,
) -> Iterator[Batches]:
    """Batch all that the ``earlier`` stages left over, reading one window ahead for each stage.

    :param chunks: the epoch's items, already shuffled, in arrays of any size.
    :param window_for: gives the number of items to group at a time under a budget.
    :param on_skip: is shown the items that the earlier stages handed out.
    """

    def run_stage(chunks: Iterable[np.ndarray], number: int, budget: Budget) -> Iterator[Batches]:
        grouped = settings.group_by_length and number < MAX_REGROUPINGS
        stage_settings = replace(settings, budget=budget, group_by_length=grouped)
        key = derive_key("batches", settings.seed, epoch, number)
        return _batch_windows(_windows(chunks, window_for(budget)), measure, stage_settings, key)

    for number, stage in enumerate(earlier):
        chunks = (run.items for run in skip(run_stage(chunks, number, stage.budget), stage.cuts, on_skip))
    return run_stage(chunks, len(earlier), settings.budget)


def close_stage(earlier: tuple[Stage, ...], stage: Stage) -> tuple[Stage, ...]:
    """The epoch's history once ``stage`` gives way to other limits."""
    if stage.cuts == 0:
        return earlier
    if len(earlier) < MAX_REGROUPINGS:
        return (*earlier, stage)
    # This stage kept the order of the one before it, so their cursors add up.
    return (*earlier[:-1], Stage(earlier[-1].budget, earlier[-1].cuts + stage.cuts))


def skip(runs: Iterable[Batches], count: int, on_skip: Callable[[np.ndarray], None] | None = None) -> Iterator[Batches]:
    """Leave out the first ``count`` items."""
    for run in runs:
        if count and on_skip:
            on_skip(run.items[:count])
        if count < len(run.items):
            yield run.after(count)
        count = max(count - len(run.items), 0)


def _windows(chunks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    held: np.ndarray | None = None
    for chunk in chunks:
        held = chunk if held is None or not len(held) else np.concatenate((held, chunk))
        while len(held) >= size:
            yield held[:size]
            held = held[size:]
    if held is not None and len(held):
        yield held


def _batch_windows(windows: Iterable[np.ndarray], measure: Measure, settings: Settings, key: int) -> Iterator[Batches]:
    """Each window's unfinished batch joins the next window, so only the epoch's last batch is short."""
    unfinished: Batches | None = None
    for number, window in enumerate(windows):
        items = window if unfinished is None else np.concatenate((unfinished.items, window))
        run = _batch_window(items, measure, settings, derive_key(key, number))
        if settings.group_by_length and not settings.shuffle:
            yield run  # here the same longest cuts would be passed on from window to window for ever
        else:
            unfinished = run.between(len(run) - 1, len(run))
            yield run.between(0, len(run) - 1)
    if unfinished is not None:
        yield unfinished


def _batch_window(items: np.ndarray, measure: Measure, settings: Settings, key: int) -> Batches:
    """One window's batches, with the unfinished one last."""
    budget, count = settings.budget, len(items)
    costs = budget.costs(items, measure)
    if settings.group_by_length:
        order = order_by_length(items, measure, budget, costs)
        items, costs = items[order], [(cost[order], limit) for cost, limit in costs]
    if not (settings.group_by_length and settings.shuffle):
        return Batches.of_sizes(items, pack(count, costs, budget, until=count))

    # Pack from both ends towards a random point. The unfinished batch, which is put off or dropped,
    # then holds cuts of any length rather than always the longest.
    sizes = pack(count, costs, budget, until=key % count)
    met = sum(sizes)
    sizes += pack(count - met, [(cost[met:][::-1], limit) for cost, limit in costs], budget, count - met)
    run = Batches.of_sizes(np.concatenate((items[:met], items[met:][::-1])), sizes)
    return run.reordered(np.append(permutation(len(run) - 1, key), len(run) - 1))
