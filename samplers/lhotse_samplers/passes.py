"""One corpus of a mixture as an endless run of passes over its cuts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lhotse_samplers.hashing import derive_key, permutation


class Passes:
    """A point in the run is given as the number of cuts before it, or as the amount that those cuts add up to.

    A cut is known here by its place in ``items``.

    :param items: the corpus's items.
    :param amounts: what each of them counts for.
    :param key: chooses the order of each pass. Without one, every pass keeps the order of ``items``.
    """

    def __init__(self, items: np.ndarray, amounts: np.ndarray, key: int | None) -> None:
        self.items, self.amounts = items, amounts
        self.total = int(amounts.sum())
        self._key = key
        self._orders: dict[int, np.ndarray] = {}

    def amount_before(self, cuts: int) -> int:
        """Return the amount of the run's first ``cuts`` cuts."""
        number, rest = divmod(cuts, len(self.items))
        return number * self.total + (int(self.amounts[self._order(number)[:rest]].sum()) if rest else 0)

    def cuts_nearest(self, amount: int) -> int:
        """Return the number of cuts whose amount comes nearest to ``amount``."""
        number, rest = divmod(amount, self.total)
        if not rest:
            return number * len(self.items)
        amounts = self.amounts[self._order(number)]
        twice_the_middles = 2 * amounts.cumsum() - amounts
        return number * len(self.items) + int(twice_the_middles.searchsorted(2 * rest))

    def between(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield the cuts from the ``start``-th up to the ``stop``-th, in one array for each pass."""
        while start < stop:
            number, place = divmod(start, len(self.items))
            cuts = self._order(number)[place : place + stop - start]
            yield cuts
            start += len(cuts)

    def unused(self, start: int, stop: int, uses: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the arrays of :meth:`between`, each with a mask that leaves out the first ``uses`` of every cut."""
        uses = uses.copy()
        for cuts in self.between(start, stop):
            is_unused = uses[cuts] <= 0
            uses[cuts] -= 1
            yield cuts, is_unused

    def after_last_use(self, start: int, stop: int, uses: np.ndarray) -> int:
        """Return the point after the last cut that :meth:`unused` leaves out."""
        reached = start
        for cuts, is_unused in self.unused(start, stop, uses):
            if not is_unused.all():
                reached = start + int(np.flatnonzero(~is_unused)[-1]) + 1
            start += len(cuts)
        return reached

    def take(self, pieces: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the items and the amounts of the cuts in ``pieces``."""
        cuts = np.concatenate([np.empty(0, dtype=np.int64), *pieces])
        return self.items[cuts], self.amounts[cuts]

    def spaced(self, pieces: list[np.ndarray]) -> list[np.ndarray]:
        """Put off the cuts with which a pass begins if the pass before it has just ended with them.

        Where the corpus is large enough, a cut's uses are then a tenth of the pieces apart, and share no window.
        """
        gap = min(sum(map(len, pieces)) // 10 + 1, len(self.items) // 2)
        if self._key is None or not gap:
            return pieces
        spaced = pieces[:1]
        for cuts in pieces[1:]:
            is_recent = np.zeros(len(self.items), dtype=bool)
            is_recent[spaced[-1][-gap:]] = True
            head = cuts[: 2 * gap]
            spaced.append(np.concatenate((head[~is_recent[head]], head[is_recent[head]], cuts[2 * gap :])))
        return spaced

    def _order(self, number: int) -> np.ndarray:
        if self._key is None:
            return np.arange(len(self.items))
        if number in self._orders:
            return self._orders[number]
        order = permutation(len(self.items), derive_key(self._key, number))
        if len(self._orders) < 3:  # The passes in which an epoch starts and ends are asked for first, and twice.
            self._orders[number] = order
        return order
