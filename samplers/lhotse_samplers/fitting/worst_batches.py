"""The batches that would take the most memory, of all that some limits allow.

What a model needs is not known, but it is a sum of *terms*: the number of cuts, each length padded or added up, their
squares, and products of two lengths. A *guess* gives each term a weight. For every one of many guesses, the batches
that are chosen here include one that costs nearly as much as any batch could.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from lhotse.cut import Cut

from lhotse_samplers.planning.batches import Budget, Length
from lhotse_samplers.sources.lengths import length_of

#: No limit is tried that would allow a batch of more cuts.
MOST_CUTS = 10_000

#: A batch stands for the worst if it costs this share of it. The search's margin covers the rest.
_NEARLY = 0.95
#: Numbers of cuts count as the same within this factor.
_SAME_COUNT = 1.02
_GUESSES, _BEST_GUESSES = 2_000, 20
_CUTS_AT_A_TIME, _EXTREMES = 20_000, 1_000


class WorstBatches:
    """Reads cuts or pairs once, and keeps those that worst batches are made of. An item is a place in ``examples``.

    :param budget: names the lengths that are limited, and how their limits compare.
    """

    def __init__(self, examples: Iterable[tuple[Cut, ...]], budget: Budget) -> None:
        others = [Length(side, unit) for side in range(budget.sides) for unit in ("duration", "tokens", "text")]
        self._limited = [length for length, _ in budget.limits]
        self._lengths = list(dict.fromkeys([*self._limited, *others]))
        self.examples: list[tuple[Cut, ...]] = []
        self._table = np.empty((0, len(self._lengths)))
        examples = iter(examples)
        while block := list(islice(examples, _CUTS_AT_A_TIME)):
            self.examples += block
            self._table = np.concatenate((self._table, list(map(self._measure_example, block))))
            if len(self.examples) > _CUTS_AT_A_TIME:
                kept = self._extremes(budget)
                self.examples, self._table = [self.examples[item] for item in kept], self._table[kept]
        if not self.examples:
            raise ValueError("The sampler has no cuts, so there is no batch to try. Check its filter() and select().")

        # The lengths that some cut has, as shares of the longest. Their sum finds the cuts that are long in every way.
        longest = self._table.max(axis=0)
        self._sizes = self._table[:, longest > 0] / longest[longest > 0]
        self._longest_first = [np.argsort(-size, kind="stable") for size in (self._sizes.sum(axis=1), *self._sizes.T)]
        terms = len(self._terms(np.zeros(1, int)))
        few_terms = np.random.RandomState(0).dirichlet(np.full(terms, 2 / terms), _GUESSES)
        self._guesses = np.concatenate((np.eye(terms), few_terms))
        self._outcomes: dict[bool, list[np.ndarray]] = {True: [], False: []}

    def note(self, batch: np.ndarray, has_fitted: bool) -> None:
        """Take in the outcome of a trial, which shows which guesses are good."""
        self._outcomes[has_fitted].append(self._terms(batch))

    def longest(self) -> list[np.ndarray]:
        """Return a batch of one for each cut that is the longest in some way."""
        return [np.array([item]) for item in dict.fromkeys(order[0] for order in self._longest_first)]

    def under(self, budget: Budget) -> list[np.ndarray]:
        """Return a worst batch for every guess, the likeliest to fail first. It is none if one would be too large."""
        batches = self.longest() + list(self._padded(budget) if budget.strict else self._summed(budget))
        if max(map(len, batches)) > MOST_CUTS:
            return []
        terms = np.array(list(map(self._terms, batches)))
        weights = self._guesses / terms.max(axis=0)
        costs = weights @ terms.T
        costs /= costs.max(axis=1, keepdims=True)
        good = np.arange(len(costs))
        if all(self._outcomes.values()):  # By a good guess, whatever has failed costs more than all that has fitted.
            fitted, failed = (weights @ np.array(self._outcomes[outcome]).T for outcome in (True, False))
            good = np.argsort(fitted.max(axis=1) / failed.min(axis=1).clip(1e-12))[:_BEST_GUESSES]
        risks = costs[good].mean(axis=0)

        will_do, chosen = costs >= _NEARLY, [risks.argmax()]
        while len(will_do := will_do[~will_do[:, chosen[-1]]]):
            chosen.append(will_do.sum(axis=0).argmax())
        return [batches[place] for place in sorted(chosen, key=lambda place: -risks[place])]

    def holds_all(self, budget: Budget, largest: Budget) -> bool:
        """Whether ``budget`` allows every batch that ``largest`` does."""
        batches = self.under(largest)
        return bool(batches) and all(
            budget.fill(batch, self._measure) <= max(largest.fill(batch, self._measure), 1) for batch in batches
        )

    def _padded(self, budget: Budget) -> Iterator[np.ndarray]:
        """For each number of cuts, yield the longest in each way of those that a batch of so many may hold."""
        room = np.floor(1 / self._shares(budget).max(axis=1, initial=1e-12) + 1e-9).clip(0, budget.max_cuts)
        most = int(np.minimum(np.sort(room)[::-1], np.arange(1, len(room) + 1)).max())
        counts = np.unique(np.minimum(room, most)).astype(int)
        # Of numbers that are nearly the same, the lowest allows the longest cuts. The highest of all is always tried.
        _, firsts = np.unique(np.floor(np.log(counts.clip(1e-3)) / np.log(_SAME_COUNT)), return_index=True)
        for count in sorted({*counts[firsts], most} - {0}):
            orders = [order[room[order] >= count][:count] for order in self._longest_first]
            for order in orders:
                heads = list(dict.fromkeys([order[0], *(other[0] for other in orders)]))
                yield np.concatenate((heads, order[~np.isin(order, heads)]))[:count]

    def _summed(self, budget: Budget) -> Iterator[np.ndarray]:
        """Yield batches that are filled with the longest cuts, the shortest, or the longest for what they count."""
        shares = self._shares(budget)
        share = shares.max(axis=1, initial=1e-12)
        orders = [*self._longest_first, *(np.argsort(-size / share, kind="stable") for size in self._sizes.T)]
        orders = [order[share[order] <= 1] for order in (*orders, np.argsort(share, kind="stable"))]
        # A dataset may pad such a batch all the same, and then a single long cut makes every other one long.
        longest = list(dict.fromkeys(order[0] for order in orders if len(order)))
        for heads in [[], longest, *([item] for item in longest)] if longest else []:
            for order in orders:
                order = np.concatenate((np.array(heads, int), order[~np.isin(order, heads)]))
                yield _fill(order, shares)[: budget.max_cuts]

    def _terms(self, batch: np.ndarray) -> np.ndarray:
        sizes = self._sizes[batch]
        longest = np.append(sizes.max(axis=0), 1)
        padded = len(batch) * np.outer(longest, longest)[np.triu_indices(len(longest))]
        return np.concatenate((padded, sizes.sum(axis=0), sizes.sum(axis=0) ** 2, (sizes**2).sum(axis=0)))

    def _shares(self, budget: Budget) -> np.ndarray:
        """Return the share of each limit on length that each item takes, with a row for an item."""
        costs = budget.costs(np.arange(len(self._table)), self._measure)
        return np.array([cost / limit for cost, limit in costs]).reshape(len(costs), len(self._table)).T

    def _extremes(self, budget: Budget) -> np.ndarray:
        """Return the shortest items, the longest in each way, and among those of every share the longest."""
        share = self._shares(budget).max(axis=1, initial=1e-12)
        by_share = np.argsort(share, kind="stable")
        kept = [by_share[: MOST_CUTS + 1], by_share[:: len(share) // _EXTREMES]]
        for length in self._table.T[self._table.any(axis=0)]:
            records = np.maximum.accumulate(length[by_share]).clip(1e-12)
            _, firsts = np.unique(np.floor(np.log(records) * 1000), return_index=True)
            kept += [by_share[firsts], np.argsort(-length)[:_EXTREMES], np.argsort(-length / share)[:_EXTREMES]]
        return np.unique(np.concatenate(kept))

    def _measure(self, items: np.ndarray, length: Length) -> np.ndarray:
        return self._table[items, self._lengths.index(length)]

    def _measure_example(self, example: tuple[Cut, ...]) -> list[float]:
        values: list[float] = []
        for length in self._lengths:
            cut = example[length.side]
            if length.unit == "text":  # Outside ASCII, bytes follow the number of tokens better than letters do.
                values.append(sum(len(str(each.text or "").encode(errors="replace")) for each in cut.supervisions))
            elif length.unit == "tokens" and length not in self._limited and getattr(cut, "num_tokens", None) is None:
                values.append(0)
            else:
                values.append(length_of(cut, length))
        return values


def _fill(order: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Go through the items in ``order``, and take each one that still fits."""
    taken, room = [], np.full(shares.shape[1], 1 + 1e-9)
    while len(order := order[(shares[order] <= room).all(axis=1)]):
        count = int((shares[order].cumsum(axis=0) <= room).all(axis=1).sum())
        taken.append(order[:count])
        room, order = room - shares[order[:count]].sum(axis=0), order[count:]
    return np.concatenate(taken)
