"""The processes of one training run: one alone, or those that torchrun started."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lhotse_ext.models.devices import choose_device


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks. Every rank must call the same methods in the same order."""

    rank: int
    world_size: int
    device: torch.device

    def add_up(self, tensors: Iterable[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.world_size > 1:
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        """Replace each tensor by rank 0's."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's ``value``."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    """Connect to the other ranks, if the environment names any. A process group that exists is used."""
    device = choose_device(device_name)
    if device.type == "cuda" and ":" not in device_name and "LOCAL_RANK" in os.environ:
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    connect = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if connect:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(*((dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)), device)
    finally:
        if connect:
            dist.destroy_process_group()
