"""How one launch of a job is to run."""

from dataclasses import dataclass
from typing import Any

from lhotse_ext.errors import ConfigError
from lhotse_samplers.ranks import Rank, find_rank


@dataclass(frozen=True)
class Options:
    """The keyword arguments of :func:`lhotse_ext.extract`, which describes them."""

    batch_duration: float | None = None
    num_jobs: int = 1
    executor: Any = None
    rank: int | None = None
    world_size: int | None = None
    overwrite: bool = False
    progress: bool = True
    remove_unused: bool = False

    def __post_init__(self) -> None:
        if self.batch_duration is not None and not self.batch_duration > 0:
            raise ConfigError(f"batch_duration must be above 0 seconds, not {self.batch_duration}.")
        if self.num_jobs < 1:
            raise ConfigError(f"num_jobs must be at least 1, not {self.num_jobs}.")

    def find_rank(self) -> Rank:
        try:
            # A program that has made a process group of its own may well extract on its first rank alone.
            return find_rank(self.rank, self.world_size, use_group=False)
        except ValueError as error:
            raise ConfigError(str(error)) from error
