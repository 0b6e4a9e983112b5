"""Sharing a job among launches that only share a folder, as under torchrun or Slurm."""

import hashlib
import heapq
import json
import time
from pathlib import Path

import numpy as np

from lhotse_ext.extraction.worker import Failures
from lhotse_ext.files import replacing
from lhotse_ext.store.job import Job
from lhotse_samplers.ranks import Rank


def share_of(rank: Rank, durations: np.ndarray) -> np.ndarray:
    """A mask of this rank's rows. Longest first, each goes to the rank that has the least audio so far."""
    if rank.world_size == 1:
        return np.ones(len(durations), bool)
    mine = np.zeros(len(durations), bool)
    loads = [(0.0, each) for each in range(rank.world_size)]
    for row in np.argsort(-durations, kind="stable"):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + float(durations[row]), owner))
        mine[row] = owner == rank.rank
    return mine


class Reports:
    """The file that each rank leaves when it has finished its share, listing the cuts that failed.

    They are named after the input and the settings, so those of another job are never counted.
    """

    def __init__(self, job: Job, fields: list[str], durations: np.ndarray, rank: Rank) -> None:
        settings = " ".join(sorted(job.shard_folder(field).name for field in fields))
        digest = hashlib.sha256(settings.encode() + durations.tobytes()).hexdigest()[:12]
        self._folder = job.folder / "ranks" / f"{digest}-{rank.world_size}"
        self._rank = rank
        self._began = time.time()

    def withdraw(self) -> None:
        """Say that this rank is at work, whatever it reported in an earlier run."""
        self._path(self._rank.rank).unlink(missing_ok=True)

    def submit(self, failures: Failures) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(self._rank.rank)) as scratch:
            scratch.write_text(json.dumps(failures))

    def collect(self) -> Failures | None:
        """Every rank's failures; None while some rank has not finished."""
        failures: Failures = {}
        for rank in range(self._rank.world_size):
            try:
                failures.update(json.loads(self._path(rank).read_bytes()))
            except FileNotFoundError:
                return None
        return failures

    def are_fresh(self) -> bool:
        """Whether every rank has reported since this one began, so that none can still be at work."""
        paths = [self._path(rank) for rank in range(self._rank.world_size)]
        return all(path.exists() and path.stat().st_mtime >= self._began for path in paths)

    def _path(self, rank: int) -> Path:
        return self._folder / f"{rank}.json"
