"""Sharing a job among launches that only share a folder, as under torchrun or Slurm."""

import hashlib
import heapq
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lhotse_ext.errors import ConfigError
from lhotse_ext.extraction.worker import Failures
from lhotse_ext.files import replacing
from lhotse_ext.store.job import Job


@dataclass(frozen=True)
class Rank:
    """This launch's place among all, and among those on its machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise ConfigError(f"Rank {self.rank} is not one of the {self.world_size} ranks; they count from 0.")

    def owned(self, durations: np.ndarray) -> np.ndarray:
        """A mask of this rank's rows. Longest first, each goes to the rank that has the least audio so far."""
        if self.world_size == 1:
            return np.ones(len(durations), bool)
        mine = np.zeros(len(durations), bool)
        loads = [(0.0, rank) for rank in range(self.world_size)]
        for row in np.argsort(-durations, kind="stable"):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + float(durations[row]), rank))
            mine[row] = rank == self.rank
        return mine


def find_rank(rank: int | None, world_size: int | None) -> Rank:
    """The rank that was given, or else the one that torchrun or srun put in the environment."""
    environment = os.environ
    # A Slurm batch script sees the job's task count too, but is one process until it calls srun.
    in_batch_script = "SLURM_JOB_ID" in environment and "SLURM_STEP_ID" not in environment
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK"]
    if "WORLD_SIZE" not in environment or "RANK" not in environment:
        tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environment else "SLURM_NTASKS"
        in_step = "SLURM_PROCID" in environment and not in_batch_script
        names = ["SLURM_PROCID", tasks, "SLURM_LOCALID"] if in_step else []
    try:
        found = [int(environment.get(name, default)) for name, default in zip(names, "010", strict=False)]
    except ValueError as error:
        raise ConfigError(f"The environment variables {', '.join(names)} must be whole numbers: {error}.") from error
    found_rank, found_size, local_rank = found or (0, 1, 0)
    if world_size == 1 and rank is None:
        rank = 0
    return Rank(found_rank if rank is None else rank, found_size if world_size is None else world_size, local_rank)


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
