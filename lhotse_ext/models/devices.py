"""Choosing a device, and running batches on it in a known precision."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import TypeVar

import torch

from lhotse_ext.errors import ConfigError

_Result = TypeVar("_Result")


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
    """Float32 without gradients, whatever autocast or reduced-precision setting surrounds the call.

    cuDNN's convolutions keep only 10 bits of mantissa by default, which is enough to change codes. After
    ``torch.set_float32_matmul_precision("medium")``, some CPUs keep 7.
    """
    with torch.no_grad(), torch.autocast(device.type, enabled=False), _full_mantissa:
        yield


def in_precision(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Inside :func:`exact_inference`: run matrix products and convolutions in ``precision``, such as ``"float16"``."""
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))


class _FullMantissa:
    """The setting belongs to the process, so the first thread in changes it and the last one out restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        settings: list[tuple[object, str, object]] = [(owner, "allow_tf32", False) for owner in (matmul, cudnn)]
        if hasattr(cudnn, "conv"):  # From torch 2.9, reading the older flags can raise once these were set.
            on_cpu = attrgetter("matmul", "conv")(torch.backends.mkldnn)
            settings = [(owner, "fp32_precision", "ieee") for owner in (matmul, cudnn.conv, *on_cpu)]
        with self._lock:
            if not self._users:
                for owner, flag, off in settings:
                    self._restore.callback(setattr, owner, flag, getattr(owner, flag))
                    setattr(owner, flag, off)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


_full_mantissa = _FullMantissa()


def in_batches(lengths: Sequence[int], limit: int, run: Callable[[list[int]], Iterable[_Result]]) -> list[_Result]:
    """Each item's result, from calls of ``run`` on the indices of items of similar length.

    A call's results are read only after the next call. If ``run`` just queues the work and waits for it lazily, a
    GPU so has the next batch to compute while the host collects the last.

    :param limit: bounds a batch's count times its longest, unless it holds one item. It is halved whenever the
        device runs out of memory.
    """
    waiting = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    results: dict[int, _Result] = {}
    unread: Iterable[tuple[int, _Result]] = ()
    while waiting:
        batch = waiting[: max(1, limit // lengths[waiting[0]])]
        try:
            started = zip(batch, run(batch), strict=True)
        except torch.cuda.OutOfMemoryError:
            if len(batch) == 1:
                raise
            limit = len(batch) // 2 * lengths[batch[0]]
            continue
        results.update(unread)
        unread = started
        del waiting[: len(batch)]
    results.update(unread)
    return [results[i] for i in range(len(lengths))]
