"""The adapter for Hugging Face Accelerate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.utils import send_to_device

from lhotse_samplers.base import PlannedSampler
from lhotse_samplers.loader import ResumableDataLoader
from lhotse_samplers.trainers.adapted import AdaptedLoader, warn_of_separate_runs

__all__ = ["prepare_loader"]


def prepare_loader(
    accelerator: Accelerator, loader: ResumableDataLoader, *, validation: bool = False, keep_weights: bool = False
) -> PreparedLoader:
    """Take the place of ``accelerator.prepare(loader)``. Call it before ``accelerator.load_state``.

    Example::

        loader = prepare_loader(accelerator, loader)
        accelerator.load_state(folder)
        for epoch in range(loader.sampler.epoch, 10):
            loader.set_epoch(epoch)
            for batch in loader:
                with accelerator.accumulate(model):
                    ...

    :param validation: every loop gives the same batches from the start, and ``save_state`` leaves the loader out.
    :param keep_weights: on a resume, a mixture's present weights hold, and not the saved ones.
    :return: the batches on the accelerator's device. ``save_state`` and ``load_state`` cover their position.
    """
    warn_of_separate_runs(accelerator.num_processes, "On CPUs, create the Accelerator with cpu=True.")
    parallelism = getattr(accelerator, "parallelism_config", None)
    group = 1 if parallelism is None else parallelism.tp_size * parallelism.cp_size
    prepared = PreparedLoader(accelerator, loader, group, training=not validation, keep_weights=keep_weights)
    if not validation:
        accelerator.register_for_checkpointing(prepared)
    return prepared


class PreparedLoader(AdaptedLoader):
    """Behaves as the loaders of ``accelerator.prepare`` do. Without ``set_epoch``, each loop is the next epoch.

    :param group: the number of neighbouring processes that hold one copy of the model, and so share their batches.
    :param options: those of :class:`AdaptedLoader`.
    """

    #: Accelerate reads this. No batch was filled up, so ``gather_for_metrics`` has nothing to remove.
    remainder = 0

    def __init__(self, accelerator: Accelerator, loader: ResumableDataLoader, group: int, **options: bool) -> None:
        rank, world_size = accelerator.process_index // group, accelerator.num_processes // group
        super().__init__(loader, rank, world_size, **options)
        self._accelerator = accelerator
        #: Accelerate reads this, to take an optimizer step with the epoch's last batch.
        self.end_of_dataloader = False
        self._state_at_last_step: dict[str, Any] | None = None
        #: A loaded state that stood at the end of its epoch, and that epoch.
        self._loaded_end: tuple[Mapping[str, Any], int] | None = None
        self._advances = False

    @property
    def sampler(self) -> PlannedSampler:
        return self._sampler

    def set_epoch(self, epoch: int) -> None:
        if self._loaded_end is not None and epoch == self._loaded_end[1]:
            # The caller's own count names the epoch that had ended. It has no batches left and must not start again.
            super().set_epoch(epoch)
            super().load_state_dict(self._loaded_end[0])
        self._loaded_end, self._advances = None, False
        super().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position at the last optimizer step, since a checkpoint holds no accumulated gradients."""
        if self._accelerator.sync_gradients or self._state_at_last_step is None:
            return super().state_dict()
        return self._state_at_last_step

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved position. After an epoch's last batch, ``sampler.epoch`` becomes the next epoch."""
        super().load_state_dict(state_dict)
        self._accelerator.step = 0  # The position is that of an optimizer step, so accumulation starts afresh.
        self._state_at_last_step, self._loaded_end, self._advances = None, None, False
        if self._is_finished:
            self._loaded_end = (state_dict, self._sampler.epoch)
            super().set_epoch(self._sampler.epoch + 1)

    def __iter__(self) -> Iterator[Any]:
        self.set_epoch(self._sampler.epoch + 1 if self._advances else self._sampler.epoch)
        gradient_state = self._accelerator.gradient_state
        self.end_of_dataloader = False
        gradient_state._add_dataloader(self)
        try:
            batches = super().__iter__()
            self._note_step()
            for batch in batches:
                self.end_of_dataloader = self._is_finished
                self._advances = self._training and self._is_finished
                yield self._on_device(batch)
                self._note_step()
            self._advances = self._training
        finally:
            gradient_state._remove_dataloader(self)

    def _note_step(self) -> None:
        if self._training and self._accelerator.sync_gradients:
            self._state_at_last_step = super().state_dict()

    def _on_device(self, batch: Any) -> Any:
        if not self._accelerator.device_placement:
            return batch
        non_blocking = self._accelerator.dataloader_config.non_blocking
        moved = send_to_device(batch, self._accelerator.device, non_blocking=non_blocking)
        if isinstance(batch, dict) and hasattr(batch, "__dict__"):
            vars(moved).update(vars(batch))  # Attributes such as cut_ids are lost when a dict is rebuilt.
        return moved
