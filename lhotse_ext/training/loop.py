"""The training loop of every recipe."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch

from lhotse_ext.datasets.batching import Batch, CutDataset
from lhotse_ext.errors import DataError
from lhotse_ext.training.checkpoints import RunFolder
from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.ranks import join_ranks
from lhotse_ext.training.screening import Sampler, checked_loaders
from lhotse_ext.training.steps import Loss, Stepper
from lhotse_samplers import ResumableDataLoader

_log = logging.getLogger(__name__)


class _Step(NamedTuple):
    batches: list[Batch]
    ends_epoch: bool
    is_last: bool


def train(
    model: torch.nn.Module,
    loss: Loss,
    dataset: CutDataset,
    sampler: Sampler,
    config: TrainingConfig,
    *,
    validation: tuple[CutDataset, Sampler] | None = None,
) -> list[dict[str, Any]]:
    """Train ``model`` in place, alone or on several ranks, going on from the checkpoint in ``config.output_dir``.

    Unusable cuts are named before the first step. A cut that proves unreadable later is dropped and counted,
    and its rank takes the step all the same. On the CPU, a resumed run ends with the very weights of an
    uninterrupted one.

    :param loss: ``loss(model, batch)`` gives the batch's summed loss and the number of terms in that sum. The
        batch's tensors are on the model's device.
    :param validation: a dataset and a sampler whose mean loss is measured at each checkpoint.
    :return: what this call added to ``log.jsonl``: for each step its ``step``, ``epoch``, ``loss``, ``cuts``
        and ``dropped``, all over all ranks, and at checkpoints ``validation_loss``.
    :raises DataError: cuts are unusable, the loss is not finite, or the checkpoint is of other data.
    :raises ConfigError: the checkpoint is damaged or of another model.
    """
    with (
        join_ranks(config.device) as ranks,
        checked_loaders(dataset, sampler, config, validation=validation) as (loader, held_out),
    ):
        stepper = Stepper(model, loss, config, ranks)
        folder = RunFolder(config.output_dir, model, stepper.optimizer, loader, writes=ranks.rank == 0)
        say = _log.info if ranks.rank == 0 else _log.debug
        sampler.set_epoch(0)
        step, dropped = folder.restore(keep_weights=config.keep_weights)
        if step:
            say(f"Resuming from {folder.checkpoint} after step {step}.")

        records: list[dict[str, Any]] = []
        for batches, ends_epoch, is_last in _steps(loader, sampler, config, step):
            step += 1
            totals = stepper.train(batches, step)
            dropped += int(totals.dropped)
            record = {"step": step, "epoch": sampler.epoch, "loss": totals.mean_loss}
            record |= {"cuts": int(totals.cuts), "dropped": int(totals.dropped)}
            saving = is_last or step % config.checkpoint_every == 0
            if saving and held_out is not None:
                record["validation_loss"] = stepper.validate(held_out).mean_loss
            records.append(record)
            if is_last or ends_epoch:
                _check_learning(records, step)
            folder.log(record)
            if saving:
                folder.save(step, dropped)
            if saving or len(records) == 1 or step % config.log_every == 0:
                say(", ".join(f"{key} {_show(value)}" for key, value in record.items()))

        _check_learning(records, step)
        ranks.gather(None)  # No rank returns before the checkpoint is there.
        say(f"Done after step {step}, with {dropped} cut(s) dropped from batches. See {folder.checkpoint}.")
        return records


def _steps(loader: ResumableDataLoader, sampler: Sampler, config: TrainingConfig, step: int) -> Iterator[_Step]:
    """The steps after number ``step``. An epoch's last step may have fewer batches than the others."""
    if config.max_steps is not None and step >= config.max_steps:
        return
    for epoch in range(sampler.epoch, config.epochs):
        loader.set_epoch(epoch)
        epoch_batches = iter(loader)
        while batches := list(islice(epoch_batches, config.gradient_accumulation_steps)):
            step += 1
            ends_epoch = sampler._position.finished
            is_last = step == config.max_steps or (ends_epoch and epoch + 1 == config.epochs)
            yield _Step(batches, ends_epoch, is_last)
            if is_last:
                return


def _check_learning(records: list[dict[str, Any]], step: int) -> None:
    """Refuse a run that has not had one usable cut in all its steps."""
    if len(records) == step and not any(record["cuts"] for record in records):
        raise DataError("No cut could be used, so nothing was learned. The warnings above say why.")


def _show(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)
