"""Drawing the epochs of a mixture from its corpora.

Every epoch takes the same amount of a corpus, its quota, from that corpus's run of passes. Where any epoch
starts therefore follows from its number, and nothing has to be replayed to get there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from lhotse.cut import Cut

from lhotse_samplers.batches import Batches
from lhotse_samplers.budget import Length
from lhotse_samplers.constant_length import ATTEMPTS, TRIAL_EPOCHS
from lhotse_samplers.corpus import Corpus
from lhotse_samplers.cut_index import read_from_parts
from lhotse_samplers.grouping import batch_shares
from lhotse_samplers.hashing import derive_key, permutation
from lhotse_samplers.indexed import IndexedInput
from lhotse_samplers.passes import Passes
from lhotse_samplers.plan import Planner
from lhotse_samplers.position import Fingerprint, Position, Settings
from lhotse_samplers.selection import Selection
from lhotse_samplers.weighting import Weighting

_MOST_CUTS = 1_000_000_000


class MixtureInput(IndexedInput):
    """Several corpora, in the order of their names. An item is a row of them all, counted from the first."""

    def __init__(self, corpora: list[Corpus]) -> None:
        super().__init__(corpora)
        self._starts = np.cumsum([0, *map(len, corpora)])

    def num_cuts(self, settings: Settings, position: Position) -> int:
        return sum(stage.cuts for stage in position.earlier) + len(self._plan(settings, position).items)

    def keep(self, rule: Selection | Callable[[Cut], bool], corpus: str | None = None) -> None:
        masks = {each: each.passing(rule) for each in self.corpora if corpus in (None, each.name)}
        for each, kept in masks.items():
            if not kept.any():
                raise ValueError(
                    f"No cut of the corpus {each.name!r} passes. Keep some, or take it out of the mixture."
                )
        for each, kept in masks.items():
            each.kept = kept
        self._memo = {}

    def measure(self, items: np.ndarray, length: Length) -> np.ndarray:
        def join() -> np.ndarray:
            return np.concatenate([corpus.measure(np.arange(len(corpus)), length) for corpus in self.corpora])

        return self._remember(f"column {length}", None, join)[items]

    def read(self, items: np.ndarray) -> list[list[Cut]]:
        def read_examples(number: int, rows: np.ndarray) -> Iterable[tuple[Cut, ...]]:
            return zip(*self.corpora[number].read(rows), strict=True)

        return [list(cuts) for cuts in zip(*read_from_parts(items, self._starts, read_examples), strict=True)]

    def reweighted(self, settings: Settings, position: Position, weighting: Weighting) -> Weighting:
        """Return ``weighting`` so that it takes over at ``position``, with every corpus's pass going on."""
        epoch, old = position.epoch, self._supplies(settings)
        if position.finished or not position.cuts_in_epoch:
            since = epoch + 1 if position.finished else epoch
            return replace(weighting, since_epoch=since, cuts_drawn=tuple(each.start_of(since) for each in old))

        rest = self._plan(settings, position).items[position.cuts :]
        uses_left = np.bincount(rest, minlength=self._starts[-1])
        amount_left = sum(int(uses_left[each.passes.items] @ each.passes.amounts) for each in old)
        old_size = sum(each.quota for each in old)
        first = self._supplies(position.stage_settings(settings)[0])
        new = self._supplies(replace(settings, weighting=weighting.options))
        ends = []
        for at_first, before, after in zip(first, old, new, strict=True):
            start, stop, passes = at_first.start_of(epoch), before.start_of(epoch + 1), after.passes
            uses = -uses_left[passes.items]
            for cuts in passes.between(start, stop):
                uses[cuts] += 1
            wanted = int(uses @ passes.amounts) + after.quota * amount_left // old_size
            # Cuts are used out of turn within a window. Those that were passed over still come in this epoch.
            reached = passes.after_last_use(start, stop, uses)
            ends.append(max(reached, passes.cuts_nearest(passes.amount_before(start) + wanted)))
        return replace(weighting, since_epoch=epoch + 1, cuts_drawn=tuple(ends))

    def _identify(self, lengths: list[Length]) -> Fingerprint:
        fingerprint: Fingerprint = {"input": "mixture"}
        for corpus in self.corpora:
            count, ids, durations, kept = map(str, corpus.fingerprint(lengths).values())
            fingerprint[f"corpus {corpus.name!r}"] = (
                f"{count} cuts, ids {ids[:8]}, lengths {durations[:8]}, kept {kept}"
            )
        return fingerprint

    def _planner(self, settings: Settings, epoch: int, stage: int) -> Planner:
        ids = self._remember("ids", None, lambda: np.concatenate([each.sides[0].id_hashes() for each in self.corpora]))
        return Planner(settings, epoch, stage, self.measure, ids.take)

    def _draw(self, settings: Settings, epoch: int, attempt: int = 0) -> np.ndarray:
        drawn = []
        for supply in self._supplies(settings):
            pieces = list(supply.passes.between(supply.start_of(epoch), supply.start_of(epoch + 1)))
            if attempt:
                key = derive_key("cuts", settings.seed, epoch, attempt)
                pieces = [cuts[permutation(len(cuts), derive_key(key, i))] for i, cuts in enumerate(pieces)]
            drawn.append(supply.passes.take(supply.passes.spaced(pieces)))
        return _interleave(drawn)

    def _draw_rest(self, left: np.ndarray, used: list[np.ndarray], stages: list[Settings], epoch: int) -> np.ndarray:
        """New weights move the points at which the epoch ends in the corpora, so the rest is drawn again."""
        if stages[-1].weighting == stages[-2].weighting:
            return left
        uses = np.bincount(np.concatenate(used), minlength=self._starts[-1])
        drawn = []
        for at_first, supply in zip(self._supplies(stages[0]), self._supplies(stages[-1]), strict=True):
            passes = supply.passes
            pieces = passes.unused(at_first.start_of(epoch), supply.start_of(epoch + 1), uses[passes.items])
            drawn.append(passes.take([cuts[is_unused] for cuts, is_unused in pieces]))
        return _interleave(drawn)

    def _count_from_trials(self, settings: Settings) -> int:
        """Epochs hold different cuts, so allow for one that needs five standard deviations more than the trials."""
        since = _weighting(settings).since_epoch
        trials = [(len(plan), len(plan.items)) for plan in self._trials(settings, range(since, since + TRIAL_EPOCHS))]
        counts, sizes = zip(*trials, strict=True)
        load = variance = rounding = 0.0  # These count in batches that are filled to the limit.
        for supply in self._supplies(settings):
            passes = supply.passes
            shares = batch_shares(passes.items, self.measure, settings.budget)
            per_amount = float(shares.cumsum()[-1]) / passes.total
            load += per_amount * supply.quota
            if supply.quota and (supply.quota % passes.total or supply.first_amount % passes.total):
                residuals = shares - per_amount * passes.amounts
                variance += min(supply.quota / passes.total, 0.5) * float((residuals * residuals).cumsum()[-1])
                rounding += per_amount * (int(passes.amounts.max()) - 1)
        # The small terms keep rounding errors from counting as a batch.
        margin = math.ceil((5 * math.sqrt(variance) + rounding) * max(counts) / (load or 1.0) - 1e-6)
        is_perfect = max(counts) < load + 1 - 1e-6
        count = max(counts) + (max(counts) - min(counts)) + margin + (0 if is_perfect else 1)
        return min(count, sizes[0]) if len(set(sizes)) == 1 else count

    def _attempts(self, settings: Settings, epoch: int) -> Iterator[Batches]:
        return (self._first_stage(settings, epoch, attempt) for attempt in range(ATTEMPTS))

    def _supplies(self, settings: Settings) -> list[_Supply]:
        weighting = _weighting(settings)
        runs = {}
        for corpus, start in zip(self.corpora, self._starts, strict=False):
            items = start + np.flatnonzero(corpus.kept)
            key = derive_key("passes", settings.seed, str(corpus.name)) if settings.shuffle else None
            runs[str(corpus.name)] = Passes(items, weighting.amounts(items, self.measure), key)
        quotas = weighting.quotas({name: passes.total for name, passes in runs.items()})
        for (name, passes), quota in zip(runs.items(), quotas, strict=True):
            if (cuts := quota * len(passes.items) // passes.total) > _MOST_CUTS:
                raise ValueError(
                    f"An epoch would draw {cuts:,} cuts from the corpus {name!r}, and at most {_MOST_CUTS:,} can be "
                    f"planned. Lower its weight or the epoch_size ({weighting})."
                )
        cuts_drawn = weighting.cuts_drawn or [0] * len(runs)
        return [
            _Supply(passes, quota, passes.amount_before(drawn) - weighting.since_epoch * quota)
            for passes, quota, drawn in zip(runs.values(), quotas, cuts_drawn, strict=True)
        ]


class _Supply(NamedTuple):
    """One corpus under one weighting."""

    passes: Passes
    quota: int
    #: The point in the passes at which epoch 0 would have started under this weighting.
    first_amount: int

    def start_of(self, epoch: int) -> int:
        """Return the number of cuts that the corpus has given before ``epoch``."""
        return self.passes.cuts_nearest(self.first_amount + epoch * self.quota)


def _weighting(settings: Settings) -> Weighting:
    return settings.weighting or Weighting()


def _interleave(drawn: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Merge the items of each corpus, given with their amounts, so that all corpora advance at the same pace."""
    progress = np.concatenate([(amounts.cumsum() - amounts / 2) / max(amounts.sum(), 1) for _, amounts in drawn])
    order = np.argsort(progress, kind="stable")
    del progress
    return np.concatenate([items for items, _ in drawn])[order]
