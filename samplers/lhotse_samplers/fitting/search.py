"""``fit_to_memory``: the search for the largest limit whose worst batches fit."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from lhotse.cut import Cut

from lhotse_samplers.cursor import Batch, build_batch, duplicate
from lhotse_samplers.fitting.trials import Trials, same_random_numbers_after
from lhotse_samplers.fitting.worst_batches import MOST_CUTS, WorstBatches
from lhotse_samplers.sampler import PlannedSampler
from lhotse_samplers.sources.indexed import IndexedInput
from lhotse_samplers.sources.manifest import row_blocks

Sampler = TypeVar("Sampler", bound=PlannedSampler)

_FIRST_LIMIT, _BOUNDLESS = 16, 10**15
_GROWTH, _RETREAT, _PRECISION = 4, 0.955, 1.06
_MOST_STREAMED, _MOST_OF_ENDLESS = 2_000_000, 50_000

_log = logging.getLogger(__name__)


def fit_to_memory(
    new_sampler: Callable[[Any], Sampler],
    step: Callable[[Any], object],
    *,
    margin: float = 0.1,
    ceiling: float | None = None,
) -> Sampler:
    """Return ``new_sampler(limit)`` for the largest limit whose worst batches fit the memory, less a margin.

    The cuts are read once, without audio or arrays. Then ``step`` gets the worst batches that a limit allows: those
    with the longest cuts, the most cuts and the longest texts, on both sides of pairs. A few dozen such trials find the
    limit to within 6%. It is the sampler's ``fitted_limit``, and a saved state brings it back. Random generators
    are left as they were.

    Example::

        def step(cuts):
            model.zero_grad()
            model(**dataset[cuts]).loss.backward()

        sampler = fit_to_memory(lambda limit: SingleCutSampler(cuts, max_duration=limit, shuffle=True), step)

    Every rank must call this, in a process group, and all get the same limit. The step may hold collectives, as
    that of a ``DistributedDataParallel`` model does; only ``send``, ``recv`` and DTensor's can be left waiting.

    :param new_sampler: makes the sampler for a limit, which may set several, as for both sides of pairs. It is called
        for each limit that is tried, so prefer ``select()`` to ``filter()``. Of a stream the first two million cuts are
        seen, and of one that Lhotse repeats for ever, 50,000.
    :param step: takes a batch as the sampler yields it, needs as much memory as a training step does (with the
        optimiser's state), and raises ``torch.OutOfMemoryError`` or ``MemoryError`` if there is too little.
    :param margin: the share that is taken off the limit, for fragmentation and for what differs between steps.
    :param ceiling: the largest limit to return. Without one, the search ends where a batch could hold all the cuts, or
        10,000. Give one on a CPU, where the system may kill a process instead of refusing it memory.
    :raises ValueError: if one cut does not fit alone.
    """
    if not 0 <= margin < 1:
        raise ValueError(f"margin is a share of the limit, from 0 up to 1, got {margin!r}.")
    if ceiling is not None and not 0 < ceiling < math.inf:
        raise ValueError(f"ceiling must be a positive number or None, got {ceiling!r}.")
    with same_random_numbers_after():
        search = _Search(new_sampler, Trials(step))
        top = _BOUNDLESS if ceiling is None else math.ceil(ceiling / (1 - margin))
        largest = search.run(top)
    limit = ceiling if ceiling and largest == top else min(search.rounded(largest * (1 - margin)), ceiling or top)
    sampler = new_sampler(limit)
    sampler.fitted_limit = limit
    if search.has_run_out:
        _log.info("%d trials found %s, with a margin of %g%%.", search.trials.count, sampler._budget, 100 * margin)
    else:
        where = "the ceiling" if largest == top else f"a batch of all the cuts that it may hold, or of {MOST_CUTS:,}"
        _log.warning("No trial ran out of memory, so the search has stopped at %s: %s.", where, sampler._budget)
    return sampler


class _Search:
    """Each rank has its own batches, which differ if its stream does. Whatever steers the search is gathered."""

    def __init__(self, new_sampler: Callable[[Any], PlannedSampler], trials: Trials) -> None:
        self.trials, self.has_run_out = trials, False
        self._budget = cache(lambda limit: new_sampler(limit)._budget)
        self._sampler = new_sampler(_FIRST_LIMIT)
        if not isinstance(self._sampler, PlannedSampler):
            raise TypeError(f"new_sampler must return a sampler of lhotse_samplers, not {type(self._sampler)}.")
        first, boundless = self._sampler._budget, self._budget(_BOUNDLESS)
        if first == boundless:
            raise ValueError("new_sampler does not use its argument. Pass it on, as in max_duration=limit.")
        self._takes_fractions = first.max_cuts == boundless.max_cuts
        self._worst = WorstBatches(_examples(self._sampler), first)
        self._fitted: set[bytes] = set()

    def run(self, top: float) -> float:
        """Return the largest limit up to ``top`` that fits.

        To try all of a limit's worst batches takes many trials. So the search goes by the likeliest to fail, tries the
        others only at its end, and goes on downwards if one of them does fail.
        """
        self._all_fit(self._worst.longest())
        limit = self._bisect(min(_FIRST_LIMIT, top), top, None)
        while not self._all_fit(self._worst.under(self._budget(limit))):
            limit = self._bisect(self.rounded(limit * _RETREAT), top, limit)
        return limit

    def rounded(self, limit: float) -> float:
        """Return the limit rounded down to three digits, or to a whole number if it counts cuts."""
        digits = 2 - math.floor(math.log10(limit))
        if digits > 0 and self._takes_fractions:
            return math.floor(limit * 10**digits) / 10**digits
        unit = 10 ** max(-digits, 0)
        return max(int(limit // unit) * unit, 1)

    def _bisect(self, limit: float, top: float, too_large: float | None) -> float:
        """Return the largest limit at which the riskiest batch fits, beginning with ``limit``."""
        fitting, retreat = None, _GROWTH if too_large is None else _PRECISION
        while True:
            batches = self._worst.under(self._budget(limit))[:1]
            if all(self.trials.gather(bool(batches))) and self._all_fit(batches):
                fitting = limit
            else:
                too_large = limit
            if fitting is None:
                retreat = min(retreat**3, _GROWTH)
                limit = self.rounded(limit / retreat)
            elif too_large is None:
                holds_all = self._worst.holds_all(self._budget(fitting), self._budget(_BOUNDLESS))
                if fitting == top or all(self.trials.gather(holds_all)):
                    return fitting
                limit = min(fitting * _GROWTH, top)
            else:
                limit = self.rounded(math.sqrt(fitting * too_large))
                if limit <= fitting:
                    limit = fitting + 1
                if too_large <= fitting * _PRECISION or limit >= too_large:
                    return fitting

    def _all_fit(self, batches: list[np.ndarray]) -> bool:
        """Try the batches that have not fitted before, up to the first that some rank fails on."""
        untried = [batch for batch in batches if _key(batch) not in self._fitted]
        turns = max(self.trials.gather(len(untried)))
        for batch in (untried + batches[:1] * turns)[:turns]:
            self._worst.note(batch, has_fitted := self.trials.fits(partial(self._build, batch)))
            if has_fitted:
                self._fitted.add(_key(batch))
                continue
            self.has_run_out = True
            if all(self.trials.gather(len(batch) == 1)):
                example = self._worst.examples[batch[0]]
                seconds = " and ".join(f"{cut.duration:g}" for cut in example)
                raise ValueError(
                    f"Cut {example[0].id!r} ({seconds} s) does not fit the memory even alone, so no limit does. Leave "
                    "the longest cuts out with the sampler's select(), or make the model need less."
                )
            return False
        return True

    def _build(self, batch: np.ndarray) -> Batch:
        examples, seen = [], set()
        for item in batch:
            example = self._worst.examples[item]
            # The corpora of a mixture may use the same ids, which no real batch repeats.
            examples.append([duplicate(cut, item) for cut in example] if example[0].id in seen else example)
            seen.add(example[0].id)
        sides = [list(cuts) for cuts in zip(*examples, strict=True)]
        return build_batch(sides, self._sampler._transforms, self._sampler._late_rank.find())


def _key(batch: np.ndarray) -> bytes:
    return np.sort(batch).tobytes()


def _examples(sampler: PlannedSampler) -> Iterator[tuple[Cut, ...]]:
    """Yield every cut or pair that some epoch may hold, on any rank."""
    source, settings = sampler._input, sampler._settings
    if isinstance(source, IndexedInput):
        weights = dict(settings.weighting.weights) if settings.weighting else {}
        for corpus in source.corpora:
            rows = corpus.kept_rows(settings.sorts_files)
            for block in row_blocks(len(rows)) if weights.get(str(corpus.name), 1) else ():
                yield from zip(*corpus.read(rows[block]), strict=True)
        return
    stream = source.examples(settings, 0)
    yield from islice(stream, _MOST_OF_ENDLESS if source.is_endless else _MOST_STREAMED)
    if not source.is_endless and next(stream, None):
        message = f"Only the first {_MOST_STREAMED:,} cuts of the stream were seen. Bound the others with select()."
        warnings.warn(message, stacklevel=5)
