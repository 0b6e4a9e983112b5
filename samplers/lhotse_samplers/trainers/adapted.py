"""What the three adapters share: a loader that frameworks leave alone, with epochs of one length."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lhotse_samplers.base import PlannedSampler
from lhotse_samplers.hashing import derive_key
from lhotse_samplers.loader import ResumableDataLoader
from lhotse_samplers.ranks import find_rank


def sampler_of(loader: Any) -> PlannedSampler:
    """The sampler of a loader that an adapter can take.

    :raises TypeError: it is any other loader.
    """
    if not isinstance(loader, ResumableDataLoader):
        raise TypeError(
            f"Expected a ResumableDataLoader, got a {type(loader).__name__}. "
            "Make one with ResumableDataLoader(dataset, sampler=sampler)."
        )
    if not isinstance(loader.sampler, PlannedSampler):
        raise TypeError(
            f"The loader's sampler must be a SingleCutSampler or a CutPairsSampler of lhotse_samplers, not a "
            f"{type(loader.sampler).__name__}: one state has to hold the position of every rank."
        )
    return loader.sampler


def warn_of_separate_runs(framework_processes: int, remedy: str) -> None:
    """Warn if several processes were launched, but the framework runs each of them as if it were alone."""
    launched = find_rank(rank=0).world_size
    if framework_processes == 1 and launched > 1:
        warnings.warn(
            f"{launched} processes were started, but the framework has not joined them, so each will train a "
            f"model of its own on all the cuts. {remedy}",
            stacklevel=3,
        )


class AdaptedLoader:
    """Gives one rank's batches. It is no ``DataLoader``, so no framework rebuilds it or shards it again.

    :param rank: the framework's data-parallel rank. A sampler that was given a rank of its own keeps that.
    :param training: bring every epoch to one length, since frameworks ask for it only once.
    :param keep_weights: on a resume, a mixture's present weights hold, and not the saved ones.
    """

    def __init__(
        self, loader: ResumableDataLoader, rank: int, world_size: int, *, training: bool, keep_weights: bool = False
    ) -> None:
        self._loader, self._sampler = loader, sampler_of(loader)
        self._training, self._keep_weights = training, keep_weights
        self._sampler._bind_ranks(rank, world_size)
        if training:
            self._sampler._use_constant_length()

    @property
    def dataset(self) -> Any:
        return self._loader.dataset

    @property
    def _is_stream(self) -> bool:
        return self._sampler.num_cuts is None

    @property
    def _is_finished(self) -> bool:
        """Whether the epoch's last batch has been handed out."""
        return self._sampler._position.finished

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the order. After a resume, the saved epoch goes on where it was."""
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position of all ranks."""
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved position. As with a framework's own batch size, the present limits hold."""
        self._loader.load_state_dict(state_dict, keep_limits=True, keep_weights=self._keep_weights)

    def __len__(self) -> int:
        """The batches in a whole epoch, also while one is being resumed. A stream raises ``TypeError``."""
        length = self._sampler._epoch_length if self._training else None
        return len(self._sampler) if length is None else length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if self._loader.generator is not None:
            return iter(self._loader)
        # Torch would draw the workers' seed from the global generator. A run that is resumed in the middle of an
        # epoch would then draw once more than an unbroken one, and get other dropout masks from there on.
        sampler = self._sampler
        seed = derive_key("workers", torch.initial_seed(), sampler.rank, sampler.epoch, sampler._position.steps)
        self._loader.generator = torch.Generator().manual_seed(seed)
        try:
            return iter(self._loader)
        finally:
            self._loader.generator = None
