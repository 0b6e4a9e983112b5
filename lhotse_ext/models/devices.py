"""Choosing a device, and running batches on it in full precision."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from lhotse_ext.errors import ConfigError


def choose_device(name: str) -> torch.device:
    """The device called ``name``. ``"auto"`` is the current CUDA device if there is one, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ConfigError(f"{name!r} is not a device. Use auto, cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device
    backend = getattr(torch, device.type, None)
    count = backend.device_count() if backend is not None and backend.is_available() else 0
    if (device.index or 0) >= count:
        raise ConfigError(
            f"Device {name!r} was asked for, but torch sees {count} {device.type} devices. Use auto or cpu."
        )
    if device == torch.device("cuda"):  # The current device differs between threads, so pin it down.
        return torch.device("cuda", torch.cuda.current_device())
    return device


@contextmanager
def exact_inference(device: torch.device) -> Iterator[None]:
    """Float32 without gradients, whatever autocast or TensorFloat-32 setting surrounds the call.

    cuDNN's convolutions keep only 10 bits of mantissa by default, which is enough to change codes.
    """
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        if device.type == "cuda":
            with _without_tensor_float():
                yield
        else:
            yield


@contextmanager
def _without_tensor_float() -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # From torch 2.9, reading the older flags can raise once these were set.
        owners, flag, off = [matmul, cudnn.conv], "fp32_precision", "ieee"
    else:
        owners, flag, off = [matmul, cudnn], "allow_tf32", False  # type: ignore[assignment]
    before = [getattr(owner, flag) for owner in owners]
    try:
        for owner in owners:
            setattr(owner, flag, off)
        yield
    finally:
        for owner, value in zip(owners, before, strict=True):
            setattr(owner, flag, value)


def length_sorted_batches(lengths: Sequence[int], limit: int) -> Iterator[list[int]]:
    """Indices, longest first, in groups whose count times longest is within ``limit`` or that hold one item."""
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    start = 0
    while start < len(order):
        size = max(1, limit // lengths[order[start]])
        yield order[start : start + size]
        start += size
