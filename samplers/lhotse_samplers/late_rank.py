"""The rank of a sampler that may be built before the job's processes are started."""

from __future__ import annotations

import contextlib

from lhotse_samplers.budget import whole_number
from lhotse_samplers.ranks import Rank, find_rank, has_process_group


class LateRank:
    """Keeps a given ``rank`` and ``world_size``, and looks up whichever is None when it is needed."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self.world_size = None if world_size is None else whole_number("world_size", world_size, least=1)
        self.rank = None if rank is None else whole_number("rank", rank, least=0)
        #: The job that this process belongs to, once a launcher or a framework has told us.
        self._job: Rank | None = None
        self._is_bound = False
        if rank is not None and world_size is not None:
            self.find()

    def bind(self, rank: int, world_size: int) -> None:
        """Take a framework's word for the job, and look no more."""
        self._job, self._is_bound = find_rank(rank, world_size), True

    def find(self) -> Rank:
        """Return the rank as it is now.

        :raises ValueError: if the environment leaves it in doubt, or it is not below the world size.
        """
        # A process that seemed to be alone may have been joined by others, and a process group knows best.
        if not self._is_bound and (self._job is None or has_process_group()):
            found = find_rank(self.rank, self.world_size)
            with contextlib.suppress(ValueError):  # What was given may settle a doubt that the environment leaves.
                job = find_rank()
                self._job = job if job.world_size > 1 else None
            return found
        job = self._job or Rank()
        world_size = job.world_size if self.world_size is None else self.world_size
        if self.rank is None and world_size > 1:
            return find_rank(job.rank, world_size)
        return find_rank(self.rank, world_size)

    def peek(self) -> Rank | None:
        """Return the rank as it is now, or None if that cannot be told yet."""
        try:
            return self.find()
        except ValueError:
            return None
