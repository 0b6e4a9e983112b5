"""Figures about an epoch's batches, from the lengths alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lhotse_samplers.base import PlannedSampler
from lhotse_samplers.batches import Batches
from lhotse_samplers.budget import Length
from lhotse_samplers.indexed import IndexedInput
from lhotse_samplers.state import Position
from lhotse_samplers.steps import empty_epoch, even_out


class SideSummary(NamedTuple):
    """Of single cuts, or of one side of the pairs. A padded size is count x longest, in seconds."""

    seconds: float
    #: The share of the padded size that is not audio.
    padding: float
    largest_padded_seconds: float
    cuts_in_largest: int


@dataclass(frozen=True)
class Summary:
    """One epoch, over all ranks."""

    cuts: int
    steps: int
    #: The fewest, the median and the most cuts in a batch.
    batch_sizes: tuple[int, int, int]
    sides: list[SideSummary]
    #: The mean share of its tightest limit that a batch uses.
    fill: float
    #: The least and the most padded seconds that a rank gets.
    rank_seconds: tuple[float, float]
    #: The share of the time that ranks wait for each step's largest batch, if time follows padded size.
    waiting: float
    over_limit: int
    dropped: int
    repeated: int


def summarize(sampler: PlannedSampler) -> Summary:
    """Describe the whole of the sampler's present epoch, without building a cut.

    :raises ValueError: if the input is streamed or the epoch is empty.
    """
    source, settings, ranks = sampler._input, sampler._settings, sampler.world_size
    if not isinstance(source, IndexedInput):
        raise ValueError("A stream's lengths are not known ahead. Write it to a manifest first.")
    plan, dropped = even_out(source.plan(settings, Position(sampler.epoch)), source.measure, settings, ranks)
    if not len(plan):
        raise ValueError(empty_epoch(settings, ranks, source.rejected))

    sides, padded = zip(*(_side(plan, source, side) for side in range(settings.budget.sides)), strict=True)
    whole = len(plan) - len(plan) % ranks
    repeated = -len(plan) % ranks
    loads = np.sum(padded, axis=0)
    loads = np.append(loads[:whole], np.resize(loads[whole:], ranks if repeated else 0)).reshape(-1, ranks)
    fills = np.array([settings.budget.fill(batch, source.measure) for batch in plan])
    return Summary(
        cuts=source.num_cuts,
        steps=len(loads),
        batch_sizes=(int(plan.sizes.min()), int(np.median(plan.sizes)), int(plan.sizes.max())),
        sides=list(sides),
        fill=float(np.minimum(fills, 1).mean()),
        rank_seconds=(float(loads.sum(axis=0).min()), float(loads.sum(axis=0).max())),
        waiting=_unused(loads.sum(), loads.max(axis=1).sum() * ranks),
        over_limit=int(np.count_nonzero(fills > 1)),
        dropped=len(dropped.items) if dropped else 0,
        repeated=repeated,
    )


def _side(plan: Batches, source: IndexedInput, side: int) -> tuple[SideSummary, np.ndarray]:
    """A side's figures, and the padded size of each of its batches."""
    durations = source.measure(plan.items, Length(side))
    padded = np.maximum.reduceat(durations, plan.bounds[:-1]) * plan.sizes
    seconds, largest = float(durations.sum()), padded.argmax()
    summary = SideSummary(seconds, _unused(seconds, padded.sum()), float(padded[largest]), int(plan.sizes[largest]))
    return summary, padded


def _unused(used: float, total: float) -> float:
    return max(float(1 - used / total), 0.0) if total else 0.0
