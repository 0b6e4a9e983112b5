"""``max_tokens=auto``: a trial step for ``fit_to_memory`` that needs what a real one needs, and changes nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from lhotse_ext.datasets.batching import CutDataset
from lhotse_ext.models.devices import in_precision
from lhotse_ext.training.loop import to_device
from lhotse_ext.training.ranks import Ranks

# The backward pass of a loss over a large vocabulary takes this many times what the forward pass has kept for it.
_PEAK_OVER_KEPT = 4


def trial_step(model: Any, dataset: CutDataset, ranks: Ranks, precision: str, cuts: Any) -> None:
    """Run a batch forwards and backwards, beside stand-ins for what else a step holds in memory."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    buffers = [buffer.clone() for buffer in model.buffers()]
    try:
        # AdamW has two averages for each weight, and DistributedDataParallel a copy of each gradient.
        copies = 2 if ranks.world_size == 1 else 3
        stand_ins = [torch.empty_like(weight) for weight in weights * copies]
        for weight in weights:
            weight.grad = torch.zeros_like(weight)  # As left by the earlier batches of a step.
        reserved = sum(each.nbytes for each in stand_ins)
        if batch := dataset[cuts]:
            guard = _within_main_memory(model, reserved) if ranks.device.type == "cpu" else nullcontext()
            with guard, in_precision(ranks.device, precision):
                loss = model(**to_device(batch, ranks.device)).loss
            loss.backward()
    finally:
        model.zero_grad(set_to_none=True)
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            if buffer.shape == before.shape:  # Otherwise it is a cache that has grown.
                buffer.detach().copy_(before)


@contextmanager
def _within_main_memory(model: torch.nn.Module, reserved: int) -> Iterator[None]:
    """Raise :class:`MemoryError` once a forward pass has kept too much. The system would kill the process instead.

    :param reserved: bytes that are promised but unused, which the system still counts as free.
    """
    left = (_free_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - reserved) / _PEAK_OVER_KEPT
    seen = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal left
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in seen:
            seen.add(storage.data_ptr())
            left -= storage.nbytes()
        if left < 0:
            raise MemoryError("The batch would not fit into the main memory.")
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield


def _free_memory() -> int:
    """The bytes that this process may yet take: the machine's, or less in a container or a Slurm job."""
    import psutil  # It comes with accelerate.

    limits = []
    with suppress(OSError):  # Only Linux has control groups.
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        files = [folder / "memory.max" for folder in (group, *group.parents)]
        limits = [file.read_text().strip() for file in files if file.exists()]
    own = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(int(limit) - own for limit in limits if limit.isdecimal())])
