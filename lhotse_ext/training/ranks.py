"""The processes of one training run: one alone, or those that torchrun or srun started."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

# Imported any later, as an optimiser would, this holds on to the process group for good. A thread of the group may
# then still be at work when Python exits, which aborts the process.
import torch.distributed.nn

from lhotse_ext.errors import ConfigError
from lhotse_ext.models.devices import choose_device
from lhotse_samplers.ranks import Rank, find_rank

# These lie below the ports that Linux gives to outgoing connections.
_PORTS = range(20000, 30000)


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks. Every rank must call the same methods in the same order."""

    rank: int
    world_size: int
    device: torch.device

    def add_up(self, tensor: torch.Tensor) -> None:
        """Replace ``tensor`` by its sum over the ranks."""
        if self.world_size > 1:
            dist.all_reduce(tensor)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's ``value``."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    """Connect to the other ranks, if there are any. A process group that exists is used."""
    try:
        place = find_rank()
    except ValueError as error:
        raise ConfigError(str(error)) from error
    device = device_for(place, device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    connect = place.world_size > 1 and not dist.is_initialized()
    if connect:
        for name, value in torchrun_variables(place, device).items():
            os.environ.setdefault(name, value)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(place.rank, place.world_size, device)
    finally:
        if connect and dist.is_initialized():
            dist.destroy_process_group()


def device_for(place: Rank, name: str) -> torch.device:
    """The device called ``name``. Among several GPUs a rank takes its own; Slurm may show it only that one."""
    device = choose_device(name)
    if device.type == "cuda" and ":" not in name and place.world_size > 1:
        return torch.device("cuda", place.local_rank % torch.cuda.device_count())
    return device


def torchrun_variables(place: Rank, device: torch.device) -> dict[str, str]:
    """What torchrun would have told this rank. Torch and transformers need it under other launchers too."""
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    return {
        "RANK": str(place.rank),
        "WORLD_SIZE": str(place.world_size),
        "LOCAL_RANK": str(device.index if device.type == "cuda" else place.local_rank),
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or _first_slurm_node(),
        "MASTER_PORT": str(_PORTS[zlib.crc32(step.encode()) % len(_PORTS)]),
    }


def _first_slurm_node() -> str:
    """The machine of rank 0: ``gpu07`` if the step runs on ``gpu[07-09,12],spare``."""
    if "1" in (os.environ.get("SLURM_STEP_NUM_NODES"), os.environ.get("SLURM_NNODES")):
        return "127.0.0.1"
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
    if not nodes:
        raise ConfigError(
            "This process is one of several ranks, but nothing says where rank 0 runs. "
            "Set MASTER_ADDR to that machine's name, or start with torchrun or srun."
        )
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]
