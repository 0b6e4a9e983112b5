"""Running totals whose memory does not grow with the number of samples."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

_PERCENTILES = {"p5": 5, "p25": 25, "median": 50, "p75": 75, "p95": 95, "p99": 99}
_BARS = 30


class Distribution:
    """Exact totals and extremes, and percentiles of the values rounded to ``digits`` decimals."""

    def __init__(self, digits: int = 0) -> None:
        self._scale = 10**digits
        self._counts: Counter[int] = Counter()
        self.count = 0
        self.total: float = 0
        self._least, self._most = math.inf, -math.inf

    def add(self, value: float) -> None:
        self._counts[round(value * self._scale)] += 1
        self.count += 1
        self.total += value
        if value < self._least:
            self._least = value
        if value > self._most:
            self._most = value

    def counts_between(self, edges: np.ndarray) -> dict[str, list[Any]]:
        """A histogram with these ``edges``. Its first and last bars also count the values beyond them."""
        values = (np.array(list(self._counts), np.float64) / self._scale).clip(edges[0], edges[-1])
        counts, _ = np.histogram(values, edges, weights=np.array(list(self._counts.values()), np.int64))
        return {"edges": edges.tolist(), "counts": counts.tolist()}

    def summary(self) -> dict[str, Any] | None:
        """The statistics, or None if nothing was added. The histogram has bars of ``width``, from ``start`` on."""
        if not self.count:
            return None
        values, counts = np.array(sorted(self._counts.items()), np.float64).T
        ends = np.cumsum(counts)
        ranks = np.array(list(_PERCENTILES.values())) / 100 * (self.count - 1)
        below, above = (values[np.searchsorted(ends, end(ranks), "right")] for end in (np.floor, np.ceil))
        percentiles = ((below + (above - below) * (ranks % 1)) / self._scale).clip(self._least, self._most)
        width = math.ceil((values[-1] - values[0] + 1) / _BARS)
        bars = np.bincount(((values - values[0]) // width).astype(int), counts)
        return {
            "count": self.count,
            "total": self.total,
            "mean": self.total / self.count,
            "min": self._least,
            **dict(zip(_PERCENTILES, percentiles.tolist(), strict=True)),
            "max": self._most,
            "histogram": {
                "start": float(values[0]) / self._scale,
                "width": width / self._scale,
                "counts": bars.astype(int).tolist(),
            },
        }


class Rows:
    """A set of row numbers that arrive in rising order, kept as runs. In sound data there is one run."""

    def __init__(self) -> None:
        self._edges = array("q")  # The start and the stop of each run.
        self._count = 0

    def add(self, row: int) -> None:
        if self._edges and self._edges[-1] == row:
            self._edges[-1] += 1
        else:
            self._edges.extend((row, row + 1))
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def runs(self) -> Iterator[range]:
        return map(range, self._edges[::2], self._edges[1::2])

    def gaps(self, within: range) -> Iterator[range]:
        """The runs of ``within``, which holds all the rows, that are not in the set."""
        edges = [within.start, *self._edges, within.stop]
        return filter(None, map(range, edges[::2], edges[1::2]))
