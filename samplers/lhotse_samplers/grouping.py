"""Putting items of similar length next to each other.

Only exactly rounded arithmetic, running sums and stable sorts are used: unlike logarithms and
numpy's ``sum``, they give the same bits on every machine.
"""

from __future__ import annotations

import math

import numpy as np

from lhotse_samplers.budget import Budget, Measure

# Two batch mates share a window again next epoch with a chance of one in the number of windows, while
# padding falls with the batches in a window. Pairs (2 sides) need more than single cuts (1) for the same padding.
_WINDOWS_WANTED = {1: 10, 2: 5}
_FEWEST_BATCHES = {1: 100, 2: 200}
# A window with this many of both pads so little that a larger one would only take longer to sort.
_AMPLE_BATCHES = {1: 250, 2: 700}
_AMPLE_ITEMS = {1: 20_000, 2: 40_000}
# With this many items and rows to choose from, a packed row nearly always finds a cut that fits its end.
_PACKING_ITEMS, _PACKING_ROWS = 4_000, 100
_SAMPLE_SIZE = 10_000


def window_size(items: np.ndarray, measure: Measure, budget: Budget) -> int:
    """Return how many of a shuffled epoch's ``items`` to group at a time, when the user has not said."""
    sides = budget.sides
    batches = int(len(items) * _mean_share(items[:_SAMPLE_SIZE], measure, budget))
    wanted = min(batches // _FEWEST_BATCHES[sides], _WINDOWS_WANTED[sides])
    ample = min(batches // _AMPLE_BATCHES[sides], len(items) // _AMPLE_ITEMS[sides])
    return -(-len(items) // max(2, wanted, ample))


def packing_window_size(items: np.ndarray, measure: Measure, budget: Budget) -> int:
    """Return how many of an epoch's ``items`` to pack into rows at a time, when the user has not said."""
    rows = int(len(items) * _mean_share(items[:_SAMPLE_SIZE], measure, budget))
    windows = min(len(items) // _PACKING_ITEMS, rows // _PACKING_ROWS)
    return -(-len(items) // max(windows, 1))


def order_by_length(items: np.ndarray, measure: Measure, budget: Budget) -> np.ndarray:
    """Return an order of ``items`` in which neighbours have similar lengths on every side."""
    lengths = [measure(items, length) for length in budget.grouping_lengths()]
    if budget.sides == 1:
        return np.argsort(lengths[0], kind="stable")
    batches = len(items) * _mean_share(items, measure, budget)
    return _serpentine(lengths[0], lengths[1], batches)


def _serpentine(source: np.ndarray, target: np.ndarray, batches: float) -> np.ndarray:
    """Cut the plane of lengths into strips by source, and walk up and down them by target."""
    by_source = np.argsort(source, kind="stable")
    # Strips of equal population are too wide where cuts are rare, and strips of equal width are at
    # the mercy of one outlier. Their mean is neither.
    root = np.sqrt(source[by_source])
    by_width = (root - root[0]) / ((root[-1] - root[0]) or 1.0)
    by_population = np.searchsorted(root, root) / len(root)
    strips = max(round(1.1 * math.sqrt(batches)), 1)  # This pads both sides about equally.
    strip = ((by_width + by_population) * (strips / 2)).astype(np.int64)
    strip = np.cumsum(np.diff(strip, prepend=0) > 0)  # Numbered without gaps, strips alternate in direction.
    along = np.where(strip % 2, -target[by_source], target[by_source])
    return by_source[np.lexsort((along, strip))]


def batch_shares(items: np.ndarray, measure: Measure, budget: Budget) -> np.ndarray:
    """Return the share of a batch that each item takes."""
    shares = np.full(len(items), 1 / budget.max_cuts if budget.max_cuts else 0.0)
    for cost, limit in budget.costs(items, measure):
        shares = np.maximum(shares, np.minimum(cost / limit, 1.0))
    return shares


def _mean_share(items: np.ndarray, measure: Measure, budget: Budget) -> float:
    return float(batch_shares(items, measure, budget).cumsum()[-1]) / len(items)
