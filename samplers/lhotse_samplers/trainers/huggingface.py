"""The adapter for the ``Trainer`` of Hugging Face transformers."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lhotse_samplers.loader import ResumableDataLoader
from lhotse_samplers.trainers.adapted import AdaptedLoader, sampler_of, warn_of_separate_runs
from lhotse_samplers.trainers.uneven_batches import UnevenBatchTrainer

__all__ = ["ResumableTrainer", "last_checkpoint"]

_POSITION_FILE = "sampler_state.json"


def last_checkpoint(output_dir: str | os.PathLike) -> str | None:
    """The latest checkpoint that was written to its end, or None. One that a kill interrupted is passed over.

    ``trainer.train(resume_from_checkpoint=last_checkpoint(args.output_dir))`` starts a run or resumes it.
    """
    folders = {}
    for folder in Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*"):
        step = folder.name.removeprefix(f"{PREFIX_CHECKPOINT_DIR}-")
        if step.isdecimal():
            folders[int(step)] = folder
    for _, folder in sorted(folders.items(), reverse=True):
        try:
            json.loads((folder / TRAINER_STATE_NAME).read_bytes())  # Trainer writes this file last.
        except (FileNotFoundError, ValueError):
            continue
        return str(folder)
    return None


class ResumableTrainer(UnevenBatchTrainer):
    """A ``Trainer`` that takes its batches from a loader, and keeps their position in its checkpoints.

    The other arguments are ``Trainer``'s. The batch sizes and ``dataloader_*`` settings in ``args`` have no effect.

    :param train_loader: its batches are dicts of the model's inputs. A stream needs ``args.max_steps``.
    :param eval_loader: one loader, or several by name.
    :param keep_weights: on a resume, a mixture's present weights hold, and not the saved ones.
    """

    def __init__(
        self,
        *arguments: Any,
        train_loader: ResumableDataLoader,
        eval_loader: ResumableDataLoader | Mapping[str, ResumableDataLoader] | None = None,
        keep_weights: bool = False,
        **options: Any,
    ) -> None:
        sampler_of(train_loader)
        if options.get("train_dataset") is not None:
            raise ValueError("Give train_loader or train_dataset, not both: the loader has a dataset of its own.")
        if eval_loader is not None:
            if options.get("eval_dataset") is not None:
                raise ValueError("Give eval_loader or eval_dataset, not both.")
            options["eval_dataset"] = dict(eval_loader) if isinstance(eval_loader, Mapping) else eval_loader
        super().__init__(*arguments, **options)
        if self.get_sp_size() > 1:
            raise ValueError("ResumableTrainer cannot count DeepSpeed's sequence-parallel steps. Set sp_size to 1.")
        warn_of_separate_runs(self.args.world_size, "On CPUs, set use_cpu=True in the TrainingArguments.")
        group = self._processes_per_batch()
        rank, world_size = self.args.process_index // group, self.args.world_size // group
        self._batches = AdaptedLoader(train_loader, rank, world_size, training=True, keep_weights=keep_weights)
        #: The checkpoint's step and the epoch to go on in, if this run resumes a position.
        self._resumed: tuple[int, int] | None = None
        #: The global step and the loader's state before the batches of the step in progress were fetched.
        self._before_step: tuple[int, dict[str, Any]] | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """As ``Trainer.train``. With ``resume_from_checkpoint=True``, it goes on from :func:`last_checkpoint`."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_checkpoint(str(self.args.output_dir))
            if resume_from_checkpoint is None:
                raise ValueError(f"{self.args.output_dir} holds no complete checkpoint to resume from.")
        self._resumed = self._before_step = None
        if resume_from_checkpoint and not self.args.ignore_data_skip:
            self._load_position(Path(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        return self._batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # It stands at the saved position already.

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> Any:
        if not self._batches._is_finished:
            self._before_step = (self.state.global_step, self._batches.state_dict())
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    # Trainer works out the epoch and the batch from the global step. That is wrong for a stream, and after any
    # change of ranks, limits or accumulation. The next three methods work them out from the position instead.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        epochs, steps_per_epoch, *others, max_steps = super().set_initial_training_values(args, dataloader)
        if self._resumed is None:
            return (epochs, steps_per_epoch, *others, max_steps)
        global_step, epoch = self._resumed
        if (remaining := self._remaining_batches()) is not None:
            # The steps that the run would have taken by now, had it always had the present settings.
            equivalent = (epoch + 1) * steps_per_epoch - math.ceil(remaining / args.gradient_accumulation_steps)
            if args.max_steps > 0:
                epochs = math.ceil((equivalent + max_steps - global_step) / steps_per_epoch)
            else:
                max_steps += global_step - equivalent
        if global_step >= max_steps:
            epochs = epoch
        return (epochs, steps_per_epoch, *others, max_steps)

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        start = super()._init_training_state(*arguments, **options)
        return start if self._resumed is None else (self._resumed[1], 0)

    def _run_epoch(self, **options: Any) -> Any:  # type: ignore[override]
        is_resumed_epoch = self._resumed is not None and options["epoch"] == self._resumed[1]
        if is_resumed_epoch and (remaining := self._remaining_batches()) is not None:
            accumulation = self.args.gradient_accumulation_steps
            steps_left = math.ceil(remaining / accumulation)
            steps_done = max(options["num_update_steps_per_epoch"] - steps_left, 0)
            options["steps_trained_in_current_epoch"] = steps_done * accumulation
            options["steps_in_epoch"] = steps_done * accumulation + remaining
            options["num_update_steps_per_epoch"] = steps_done + steps_left
        return super()._run_epoch(**options)

    def _remaining_batches(self) -> int | None:
        """The batches that the epoch being resumed has left for each rank. None for a stream."""
        return self._batches._sampler.remaining_steps

    def _load_position(self, checkpoint: Path) -> None:
        path = checkpoint / _POSITION_FILE
        try:
            self._batches.load_state_dict(json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise ValueError(
                f"Cannot resume the data from {path}: {error} To go on from this checkpoint at the start of an "
                "epoch, set ignore_data_skip=True in the TrainingArguments."
            ) from error
        if self._batches._is_finished:
            self._batches.set_epoch(self._batches._sampler.epoch + 1)
        global_step = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME)).global_step
        self._resumed = (global_step, self._batches._sampler.epoch)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:
            state = self._batches.state_dict()
            if self._before_step is not None and self._before_step[0] == self.state.global_step:
                state = self._before_step[1]  # Batches were fetched, but the weights have not learned from them.
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _POSITION_FILE).write_text(json.dumps(state), encoding="utf-8")
        super()._save_checkpoint(model, trial)
