"""The training loop of every recipe."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from lhotse_ext.datasets.batching import Batch, CutDataset
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.training.checkpoints import RunFolder
from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.ranks import Ranks, join_ranks
from lhotse_ext.training.screening import screen
from lhotse_ext.training.steps import Loss, Stepper
from lhotse_samplers import CutPairsSampler, ResumableDataLoader, SingleCutSampler

Sampler = SingleCutSampler | CutPairsSampler

_log = logging.getLogger(__name__)


def train(
    model: torch.nn.Module,
    loss: Loss,
    dataset: CutDataset,
    sampler: Sampler,
    config: TrainingConfig,
    *,
    validation: tuple[CutDataset, Sampler] | None = None,
) -> list[dict[str, Any]]:
    """Train ``model`` in place, alone or under torchrun, going on from the checkpoint in ``config.output_dir``.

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
    with join_ranks(config.device) as ranks:
        loader = _open(dataset, sampler, config, ranks, "unusable.jsonl")
        held_out = _open(*validation, config, ranks, "unusable_validation.jsonl") if validation else None
        stepper = Stepper(model, loss, config, ranks)
        folder = RunFolder(config.output_dir, model, stepper.optimizer, loader, writes=ranks.rank == 0)
        say = _log.info if ranks.rank == 0 else _log.debug
        sampler.set_epoch(0)
        step, dropped = folder.restore()
        if step:
            say(f"Resuming from {folder.checkpoint} after step {step}.")

        records: list[dict[str, Any]] = []
        for batch, is_last in _batches(loader, dataset, sampler, config, step):
            step += 1
            totals = stepper.train(batch, step)
            dropped += int(totals.dropped)
            record = {"step": step, "epoch": sampler.epoch, "loss": totals.mean_loss}
            record |= {"cuts": int(totals.cuts), "dropped": int(totals.dropped)}
            saving = is_last or step % config.checkpoint_every == 0
            if saving and held_out is not None:
                record["validation_loss"] = stepper.validate(held_out).mean_loss
            records.append(record)
            if is_last or sampler.remaining_steps == 0:
                _check_learning(records, step)
            folder.log(record)
            if saving:
                folder.save(step, dropped)
            if saving or len(records) == 1 or step % config.log_every == 0:
                say(", ".join(f"{key} {_show(value)}" for key, value in record.items()))

        _check_learning(records, step)
        if records and not saving:  # A stream gives no notice of its last batch.
            folder.save(step, dropped)
        ranks.gather(None)  # No rank returns before the checkpoint is there.
        say(f"Done after step {step}, with {dropped} cut(s) dropped from batches. See {folder.checkpoint}.")
        return records


def _open(
    dataset: CutDataset, sampler: Sampler, config: TrainingConfig, ranks: Ranks, report: str
) -> ResumableDataLoader:
    if (sampler.rank, sampler.world_size) != (ranks.rank, ranks.world_size):
        raise ConfigError(
            f"The sampler is for rank {sampler.rank} of {sampler.world_size}, but this process is rank "
            f"{ranks.rank} of {ranks.world_size}. Leave rank and world_size out, and start with torchrun."
        )
    try:
        config.output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot create {config.output_dir}: {error.strerror}. Set another output_dir.") from None
    if config.bad_cuts != "unchecked":
        screen(dataset, sampler, ranks, config.output_dir / report, skip=config.bad_cuts == "skip")
    on_gpu = ranks.device.type == "cuda"
    return ResumableDataLoader(dataset, sampler, num_workers=config.num_workers, pin_memory=on_gpu)


def _batches(
    loader: ResumableDataLoader, dataset: CutDataset, sampler: Sampler, config: TrainingConfig, step: int
) -> Iterator[tuple[Batch, bool]]:
    """The batches after ``step``, each with whether it is known to be the run's last."""
    if config.max_steps is not None and step >= config.max_steps:
        return
    for epoch in range(sampler.epoch, config.epochs):
        sampler.set_epoch(epoch)
        dataset.set_epoch(epoch)
        for batch in loader:
            step += 1
            yield (batch, step == config.max_steps or (epoch + 1 == config.epochs and sampler.remaining_steps == 0))
            if step == config.max_steps:
                return


def _check_learning(records: list[dict[str, Any]], step: int) -> None:
    """Refuse a run that has not had one usable cut in all its steps."""
    if len(records) == step and not any(record["cuts"] for record in records):
        raise DataError("No cut could be used, so nothing was learned. The warnings above say why.")


def _show(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)
