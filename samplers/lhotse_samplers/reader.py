"""Turning the planned steps into one rank's batches of cuts."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.dataset.sampling.base import attach_dataloading_info, mark_as_duplicate

from lhotse_samplers.inputs import SamplerInput
from lhotse_samplers.position import Position, Settings
from lhotse_samplers.ranks import Rank
from lhotse_samplers.steps import Step, empty_epoch
from lhotse_samplers.streamed import CHECKSUM_MODULUS

#: A CutSet, a tuple of two, or whatever a function given to ``map`` makes of them.
Batch = Any


class Progress(NamedTuple):
    """What changes once a batch is consumed."""

    position: Position
    own_cuts: int
    dropped_batches: int


class Reader(Iterator[tuple[Batch, Progress]]):
    """One pass from a position to the end of its epoch."""

    def __init__(
        self,
        cuts: SamplerInput,
        settings: Settings,
        position: Position,
        ranks: Rank,
        transforms: Sequence[Callable[[Batch], Batch]],
    ) -> None:
        self.process, self.ranks = os.getpid(), ranks
        self._input, self._settings, self._position = cuts, settings, position
        self._world_size, self._rank, self._transforms = ranks.world_size, ranks.rank, transforms
        if not settings.budget.has_limit and not position.finished:
            warnings.warn(
                "Nothing limits the size of a batch, so all cuts form one. Pass max_cuts or another max_* limit, "
                "or load a state that has limits.",
                stacklevel=5,
            )
        self._steps = iter(()) if position.finished else cuts.steps(settings, position, ranks.world_size)
        self._warned_of_long_cut = False

    def __next__(self) -> tuple[Batch, Progress]:
        step = next(self._steps, None)
        if step is None:
            if not self._position.steps and not self._position.finished:
                self._explain_empty_epoch()
            raise StopIteration
        items, earlier_copies = step.share(self._rank)
        self._position = self._after(step)  # This comes first, since the user's functions may change the cuts.
        batch = self._build(items, earlier_copies)
        dropped_batches = int(np.count_nonzero(step.dropped.sizes)) if step.dropped else 0
        return batch, Progress(self._position, len(items), dropped_batches)

    def _after(self, step: Step) -> Position:
        repeated = self._world_size - len(step.batches)
        if repeated:
            warnings.warn(
                f"Too few cuts are left to give each of {self._world_size} ranks a last batch: {repeated} "
                "repeated, with '_dup' in their ids. drop_last=True leaves that step out instead.",
                stacklevel=4,
            )
        return replace(
            self._position,
            cuts=self._position.cuts + len(step.batches.items),
            steps=self._position.steps + 1,
            finished=step.last,
            checksum=(self._position.checksum + self._input.checksum(step.batches.items)) % CHECKSUM_MODULUS,
            discarded=self._input.rejected + (len(step.dropped.items) if step.dropped else 0),
            repeated=repeated,
        )

    def _build(self, items: np.ndarray, earlier_copies: int) -> Batch:
        sides = self._input.read(items)
        if len(items) == 1:
            self._warn_if_too_long(items, sides[0][0])
        if earlier_copies:
            sides = [[_duplicate(cut, earlier_copies - 1) for cut in cuts] for cuts in sides]
        batch = as_batch(sides)
        for transform in self._transforms:
            batch = transform(batch)
        for cuts in batch if isinstance(batch, tuple) else (batch,):
            if isinstance(cuts, CutSet):
                # The CutSet gets the info too: that is where IterableDatasetWrapper looks for a pair's.
                attach_dataloading_info([cuts, *cuts], self._rank, self._world_size)
        return batch

    def _warn_if_too_long(self, items: np.ndarray, cut: Cut) -> None:
        budget = self._settings.budget
        if not self._warned_of_long_cut and budget.fill(items, self._input.measure) > 1:
            self._warned_of_long_cut = True
            warnings.warn(
                f"Cut {cut.id!r} alone exceeds the limits ({budget}), so it forms a batch of its own, as "
                "will any other such cut. Raise the limits, or remove long cuts with select().",
                stacklevel=5,
            )

    def _explain_empty_epoch(self) -> None:
        message = empty_epoch(self._settings, self._world_size, self._input.rejected)
        if self._settings.drop_last:
            raise ValueError(message)
        warnings.warn(message, stacklevel=4)


def as_batch(sides: list[list[Cut]]) -> Batch:
    """Return a CutSet, or a tuple of two for pairs."""
    return CutSet(sides[0]) if len(sides) == 1 else tuple(map(CutSet, sides))


def _duplicate(cut: Cut, number: int) -> Cut:
    return copy.deepcopy(cut).with_id(mark_as_duplicate(number)(cut.id))
