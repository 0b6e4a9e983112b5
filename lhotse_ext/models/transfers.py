"""Copies to and from a GPU that run while it computes. On other devices they are plain copies.

A copy overlaps only if the host's side is pinned and it has a stream of its own. torch caches pinned memory, and
does not reuse any while a copy is under way.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """``array`` on ``device``, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    computing, copying = torch.cuda.current_stream(device), _stream(device, "up")
    # Without torch.cuda.device, pinning would open a context on GPU 0 in every process.
    with torch.cuda.device(device), torch.cuda.stream(copying):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    tensor.record_stream(computing)
    return tensor


def download(tensor: torch.Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy of ``tensor`` to the host. The function that is returned waits for it."""
    if tensor.device.type != "cuda":
        return tensor.cpu().numpy
    tensor, copying = tensor.contiguous(), _stream(tensor.device, "down")
    copying.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.device(tensor.device), torch.cuda.stream(copying):
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        pinned.copy_(tensor, non_blocking=True)
    tensor.record_stream(copying)
    done = copying.record_event()

    def wait() -> np.ndarray:
        done.synchronize()
        return pinned.numpy()

    return wait


@cache
def _stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """Each direction has its own stream, so that an upload does not queue behind a download that is waiting."""
    return torch.cuda.Stream(device)
