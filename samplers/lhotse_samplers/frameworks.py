"""Noticing that a training framework handles one of our samplers itself, and naming the adapter for it.

A framework tells a sampler nothing when it wraps it, so the call stack is the only evidence.
"""

from __future__ import annotations

import inspect
import warnings
from typing import Any, NamedTuple

_LIGHTNING = "lhotse_samplers.trainers.lightning.ResumableDataModule"
#: The adapter for each framework, by the framework's top-level package.
_ADAPTERS = {
    "accelerate": "lhotse_samplers.trainers.accelerate.prepare_loader",
    "lightning": _LIGHTNING,
    "lightning_fabric": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "transformers": "lhotse_samplers.trainers.huggingface.ResumableTrainer",
}
#: The packages whose code may stand between a framework and a sampler.
_GO_BETWEENS = {"lhotse", "lhotse_samplers", "multiprocessing", "torch", "torchdata"}
#: The frameworks' classes that share out among the ranks whatever they wrap.
_SHARDING_CLASSES = {"BatchSamplerShard", "DataLoaderDispatcher", "IterableDatasetShard", "_DatasetSamplerWrapper"}


class Caller(NamedTuple):
    """The code of a framework that has called this package without an adapter."""

    package: str
    shards: bool

    @property
    def remedy(self) -> str:
        return f"Put the sampler in a ResumableDataLoader, and give that to {_ADAPTERS[self.package]}."


def find_caller() -> Caller | None:
    """The framework on whose behalf this call runs. None if an adapter or the user's own code made it."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        package = module.partition(".")[0]
        if package in _ADAPTERS:
            return Caller(package, type(frame.f_locals.get("self")).__name__ in _SHARDING_CLASSES)
        if package not in _GO_BETWEENS or module.startswith("lhotse_samplers.trainers."):
            return None
        frame = frame.f_back
    return None


def check_caller(sampler: Any) -> None:
    """Refuse a framework that would shard ``sampler`` again, and warn of one that would cut its epochs short."""
    caller = find_caller()
    if caller is None:
        return
    if caller.shards and sampler.world_size > 1:
        raise ValueError(
            f"The sampler already gives each of the {sampler.world_size} ranks its own batches, and "
            f"{caller.package} is about to share those out again, which would lose most cuts. {caller.remedy}"
        )
    if sampler.shuffle and sampler.num_cuts is not None and not sampler.constant_length:
        warnings.warn(
            f"{caller.package} takes the first epoch's length for that of every epoch, but this sampler's epochs "
            f"differ in length, so some will lose cuts. {caller.remedy}",
            stacklevel=1,  # One place, so that the warning is shown once.
        )
