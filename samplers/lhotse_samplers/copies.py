"""Keeping cuts with the same id out of one batch.

A mixture repeats the cuts of a small corpus, and its corpora may use the same ids. Every function here
gets ``ids``, a hash of the id of each item.
"""

from __future__ import annotations

import numpy as np

from lhotse_samplers.batches import Batches, fill_in_order
from lhotse_samplers.budget import Budget, Costs


def copies_in(run: Batches, ids: np.ndarray) -> np.ndarray:
    """Return the places in ``run`` of the items whose id has come before in their batch."""
    keys = ids + np.repeat(np.arange(len(run), dtype=np.uint64), run.sizes)
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated):
        return np.empty(0, dtype=np.int64)
    places = np.flatnonzero(np.isin(keys, repeated))
    return np.delete(places, np.unique(keys[places], return_index=True)[1])


def first_repeats(ids: np.ndarray) -> np.ndarray:
    """For a batch that starts at each item, return the first item that it cannot hold because of its id."""
    by_id = np.argsort(ids, kind="stable")
    is_repeated = ids[by_id[:-1]] == ids[by_id[1:]]
    next_copy = np.full(len(ids), len(ids))
    next_copy[by_id[:-1][is_repeated]] = by_id[1:][is_repeated]
    return np.minimum.accumulate(next_copy[::-1])[::-1]


def batch_apart(items: np.ndarray, ids: np.ndarray, costs: Costs, budget: Budget) -> Batches:
    """Batch items that are sorted by length, putting off each copy until the next batch.

    A copy so joins cuts that are a little longer than itself, and it alone gets more padding.
    """
    _, firsts, counts = np.unique(items, return_index=True, return_counts=True)
    copies_left = np.zeros(len(items), dtype=np.int64)
    copies_left[firsts] = counts
    queue = np.sort(firsts)
    batches = []
    span = 64
    while len(queue):
        ahead = queue[:span]
        distinct = ahead[np.sort(np.unique(ids[ahead], return_index=True)[1])]
        (size,) = fill_in_order(len(distinct), [(cost[distinct], limit) for cost, limit in costs], budget, until=1)
        if size == len(distinct) and len(ahead) < len(queue):  # Everything in sight fits, so look further.
            span *= 2
            continue
        batches.append(distinct[:size])
        copies_left[distinct[:size]] -= 1
        put_off = ahead[copies_left[ahead] > 0]
        queue = queue[len(ahead) - len(put_off) :]
        queue[: len(put_off)] = put_off
        span = 2 * size + 16
    return Batches.of_sizes(items[np.concatenate(batches)], [len(batch) for batch in batches])
