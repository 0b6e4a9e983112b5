"""The adapter for Lightning."""

from __future__ import annotations

import sys
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from lhotse_samplers.loader import ResumableDataLoader
from lhotse_samplers.trainers.adapted import AdaptedLoader, sampler_of

# Lightning is published under two names, and a Trainer of one refuses the classes of the other.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

__all__ = ["ResumableDataModule"]

Loaders = ResumableDataLoader | Sequence[ResumableDataLoader]


class ResumableDataModule(pl.LightningDataModule):
    """Gives ``trainer.fit(module, datamodule=...)`` its batches, and keeps their position in Lightning's checkpoints.

    :param train_loader: may be built before Lightning starts its processes, as may the others.
    :param val_loader: one loader or several. Every pass gives the same batches.
    :param test_loader: the same, for ``trainer.test``.
    :param keep_weights: on a resume, a mixture's present weights hold, and not the saved ones.
    """

    def __init__(
        self,
        train_loader: ResumableDataLoader,
        val_loader: Loaders | None = None,
        test_loader: Loaders | None = None,
        *,
        keep_weights: bool = False,
    ) -> None:
        super().__init__()
        self._train_loader, self._keep_weights = train_loader, keep_weights
        self._val_loaders, self._test_loaders = _as_list(val_loader), _as_list(test_loader)
        for loader in (train_loader, *self._val_loaders, *self._test_loaders):
            sampler_of(loader)
        self._batches: _TrainingBatches | None = None
        # Lightning takes the mere presence of these methods as a sign that there is such data.
        if self._val_loaders:
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]
        if self._test_loaders:
            self.test_dataloader = self._test_dataloader  # type: ignore[method-assign]

    def train_dataloader(self) -> Any:
        """The training batches. They are made at the first call of a ``fit``, when the ranks are known."""
        trainer = self._attached_trainer()
        if self._batches is None or self._batches.trainer is not trainer:
            self._batches = _TrainingBatches(self._train_loader, trainer, self._keep_weights)
        # It comes first among the callbacks, so that the position is up to date when ModelCheckpoint saves it.
        others = [each for each in trainer.callbacks if not isinstance(each, _PositionKeeper)]
        trainer.callbacks = [_PositionKeeper(self._batches), *others]
        return self._batches

    def state_dict(self) -> dict[str, Any]:
        """The position at the last optimizer step, since a checkpoint holds no accumulated gradients."""
        return {} if self._batches is None else self._batches.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning calls this with what :meth:`state_dict` gave. Only ``fit`` needs the position."""
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self.train_dataloader().load_state_dict(state_dict)

    def _val_dataloader(self) -> Any:
        return self._for_evaluation(self._val_loaders)

    def _test_dataloader(self) -> Any:
        return self._for_evaluation(self._test_loaders)

    def _for_evaluation(self, loaders: list[ResumableDataLoader]) -> Any:
        adapted = [_EvaluationBatches(loader, self._attached_trainer()) for loader in loaders]
        return adapted[0] if len(adapted) == 1 else adapted

    def _attached_trainer(self) -> Any:
        if self.trainer is None:
            raise RuntimeError("Give the whole ResumableDataModule to Lightning: trainer.fit(module, datamodule=...).")
        return self.trainer


@dataclass
class _Mark:
    """A point in the training: the sampler's state, and what Lightning had counted by then."""

    sampler: dict[str, Any]
    epoch: int
    batches_in_epoch: int
    batches: int
    logger_steps: int


class _EvaluationBatches(AdaptedLoader):
    def __init__(self, loader: ResumableDataLoader, trainer: Any) -> None:
        super().__init__(loader, *_data_parallel_rank(trainer), training=False)

    def __iter__(self) -> Iterator[Any]:
        yield from super().__iter__()  # Lightning also calls iter() only as a test, which must start no workers.


class _TrainingBatches(AdaptedLoader):
    """Follows Lightning's epochs, and knows how far the optimizer has come in them."""

    def __init__(self, loader: ResumableDataLoader, trainer: Any, keep_weights: bool) -> None:
        super().__init__(loader, *_data_parallel_rank(trainer), training=True, keep_weights=keep_weights)
        self.trainer = trainer
        #: The point of the last optimizer step, or of the loaded checkpoint.
        self.mark: _Mark | None = None
        #: True from the loading of a checkpoint until the first batch is trained on.
        self.is_resuming = False
        self._global_step: int | None = None
        #: The states after the last two batches. Lightning reads one batch ahead in a loader without a length.
        self._states: deque[dict[str, Any]] = deque(maxlen=2)
        self._pass: Iterator[Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {} if self.mark is None else asdict(self.mark)

    def load_state_dict(self, state_dict: Any) -> None:
        if "sampler" not in state_dict:  # The checkpoint is older than the first step, or than the use of this class.
            return
        mark = _Mark(**state_dict)
        super().load_state_dict(mark.sampler)
        remaining = self._sampler.remaining_steps
        if remaining is not None and mark.epoch == self._sampler.epoch:
            # Lightning ends the epoch when its count reaches the length. On another number of ranks the batches
            # that were done are no guide to that, so count back from the end.
            mark.batches_in_epoch = len(self) - remaining
        self.mark, self.is_resuming, self._pass = mark, True, None

    def __iter__(self) -> Iterator[Any]:
        # This is a generator, so nothing happens until the first batch is asked for.
        for batch in self._next_pass():
            self._states.append(self._loader.state_dict())
            yield batch

    def _next_pass(self) -> Iterator[Any]:
        epoch = self.trainer.current_epoch
        if self.is_resuming and self.mark is not None:
            super().load_state_dict(self.mark.sampler)  # Again, in case Lightning has read ahead and started over.
            epoch = self.mark.epoch
        elif self._is_stream and self._pass is not None and not self._is_finished and self._is_limited():
            return self._pass  # Where limit_train_batches cuts a stream into epochs, each goes on from the last.
        if self._is_stream and (self.is_resuming or self._pass is not None):  # A stream counts its own passes.
            epoch = self._sampler.epoch + 1 if self._is_finished else self._sampler.epoch
        self.set_epoch(epoch)
        self._pass = super().__iter__()
        return self._pass

    def _is_limited(self) -> bool:
        return self.trainer.num_training_batches != float("inf")

    def start_batch(self, batch_index: int) -> None:
        if batch_index and self._global_step is None and not self.is_resuming:
            warnings.warn(
                "The checkpoint is from the middle of an epoch but holds no position of a ResumableDataModule, so "
                "this epoch will repeat some cuts and miss others. The later epochs will be whole.",
                stacklevel=1,
            )
        self.is_resuming, self._global_step = False, self.trainer.global_step

    def end_batch(self, batch_index: int) -> None:
        """Move the mark past the batch if it has led to an optimizer step."""
        trainer = self.trainer
        if trainer.global_step == self._global_step and not trainer.is_last_batch:
            return
        has_read_ahead = not self._is_limited() and not trainer.is_last_batch
        self.mark = _Mark(
            sampler=self._states[0] if has_read_ahead else self._states[-1],
            epoch=trainer.current_epoch + 1 if trainer.is_last_batch else trainer.current_epoch,
            batches_in_epoch=0 if trainer.is_last_batch else batch_index + 1,
            batches=trainer.fit_loop.total_batch_idx + 1,
            logger_steps=trainer.fit_loop.epoch_loop._batches_that_stepped + 1,
        )


class _PositionKeeper(pl.Callback):
    """Tells the batches what was trained on, and tells Lightning where a checkpoint stands."""

    def __init__(self, batches: _TrainingBatches) -> None:
        self._batches = batches

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._batches.start_batch(batch_idx)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._batches.end_batch(batch_idx)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Set Lightning's counters to the mark before it reads them.

        The saved counters depend on the hook in which the checkpoint was written, and on the number of ranks.
        From some of them Lightning would skip the rest of an epoch, or make the next one a single batch long.
        """
        mark = self._batches.mark
        if mark is None or not self._batches.is_resuming:
            return
        loop = checkpoint["loops"]["fit_loop"]
        epochs = _counters(mark.epoch)
        if mark.batches_in_epoch:
            epochs["ready"] += 1  # Lightning then runs on_train_epoch_start, and goes on from the batches' count.
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        loop["epoch_loop.batch_progress"] = {
            "total": _counters(mark.batches),
            "current": _counters(mark.batches_in_epoch),
            "is_last_batch": False,
        }
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = mark.logger_steps
        loop.pop("epoch_loop.val_loop.batch_progress", None)
        loop["state_dict"].pop("combined_loader", None)  # This second copy of the mark must not be loaded again.
        trainer.fit_loop._combined_loader = None  # Some strategies open the data before they load the checkpoint.


def _counters(count: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), count)


def _data_parallel_rank(trainer: Any) -> tuple[int, int]:
    sharding = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return sharding["rank"], sharding["num_replicas"]


def _as_list(loaders: Loaders | None) -> list[ResumableDataLoader]:
    if loaders is None:
        return []
    return list(loaders) if isinstance(loaders, Sequence) else [loaders]
