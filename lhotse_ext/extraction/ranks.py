"""Dividing a corpus among launches that share only a folder, as under torchrun or Slurm."""

import heapq

import numpy as np

_BLOCK = 1 << 14  # Cuts whose durations are held as Python's numbers at a time.


def owners(durations: np.ndarray, world_size: int) -> np.ndarray:
    """The rank of each cut. Longest first, each goes to the rank that has the least audio so far."""
    ranks = np.zeros(len(durations), np.int32)
    if world_size == 1:
        return ranks
    loads = [(0.0, rank) for rank in range(world_size)]
    order = np.argsort(-durations, kind="stable")
    for start in range(0, len(order), _BLOCK):
        cuts, chosen = order[start : start + _BLOCK], []
        for duration in durations[cuts].tolist():
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + duration, rank))
            chosen.append(rank)
        ranks[cuts] = chosen
    return ranks
