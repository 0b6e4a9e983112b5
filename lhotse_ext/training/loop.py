"""The training loop of every recipe: the run, and one step over all ranks."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from lhotse_ext.datasets.batching import Batch, CutDataset
from lhotse_ext.errors import DataError, Rejection
from lhotse_ext.models.devices import in_precision
from lhotse_ext.training.checkpoints import BestWeights, RunFolder, Score
from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.ranks import Ranks, join_ranks
from lhotse_ext.training.screening import LostCuts, Sampler, open_loaders
from lhotse_samplers import ResumableDataLoader

#: From a model and a batch: the loss summed over the batch, and the number of things summed, such as tokens.
Loss = Callable[[Any, dict[str, Any]], tuple[torch.Tensor, torch.Tensor | int]]
#: From a model and a batch: the word errors, and the number of words.
WordErrors = Callable[[Any, dict[str, Any]], tuple[int, int]]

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
    word_errors: WordErrors | None = None,
) -> list[dict[str, Any]]:
    """Train ``model`` in place, alone or on several ranks, going on from the checkpoint in ``config.output_dir``.

    Unusable cuts are named before the first step, and ``config.bad_cuts`` says whether the run goes on without them.
    On the CPU, a resumed run ends with the very weights of an uninterrupted one.

    :param loss: ``loss(model, batch)`` gives the batch's summed loss and the number of terms in that sum. The
        batch's tensors are on the model's device.
    :param validation: a dataset and a sampler whose mean loss is measured at each checkpoint.
    :param word_errors: ``word_errors(model, batch)`` gives the word errors that the model makes in a batch of
        ``validation``, and the number of its words. The checkpoint with the lowest rate, and among equals the lowest
        loss, is then kept as ``best.pt``, also across resumes, and ``model`` ends with those weights.
    :return: what this call added to ``log.jsonl``: for each step its ``step``, ``epoch``, ``loss``, ``cuts``
        and ``dropped``, all over all ranks, and at checkpoints ``validation_loss`` and ``validation_wer``.
    :raises DataError: cuts are unusable, the loss is not finite, or the checkpoint is of other data.
    :raises ConfigError: the checkpoint is damaged or of another model.
    """
    with join_ranks(config.device) as ranks:
        loader, dev_loader, lost = open_loaders(dataset, sampler, config, ranks, validation)
        stepper = Stepper(model, loss, config, ranks)
        folder = RunFolder(config, model, stepper.optimizer, loader, writes=ranks.rank == 0)
        say = _log.info if ranks.rank == 0 else _log.debug
        sampler.set_epoch(0)
        step, dropped = folder.restore(keep_weights=config.keep_weights)
        best = BestWeights(config, model, writes=ranks.rank == 0) if word_errors else None
        if step:
            say(f"Resuming from {folder.checkpoint} after step {step}.")

        records: list[dict[str, Any]] = []
        for batches, ends_epoch, is_last in _steps(loader, sampler, config, step):
            step += 1
            totals = stepper.train(batches, step)
            lost.count(totals.cuts, totals.dropped)
            dropped += len(totals.dropped)
            record = {"step": step, "epoch": sampler.epoch, "loss": totals.mean_loss}
            record |= {"cuts": totals.cuts, "dropped": len(totals.dropped)}
            records.append(record)
            if is_last:
                _check_learning(records, step)
            elif ends_epoch:
                lost.begin_epoch()
            # If storage has just gone offline, the steps that it empties must not be saved as done.
            saving = is_last or (step % config.checkpoint_every == 0 and totals.cuts > 0)
            validated = stepper.validate(dev_loader, word_errors) if saving and dev_loader is not None else None
            if validated is not None:
                record["validation_loss"] = validated.mean_loss
                if best and validated.cuts:
                    record["validation_wer"] = wer = validated.word_errors / max(validated.words, 1)
                    best.offer(Score(wer, validated.mean_loss or 0.0, validated.words, step))
            folder.log(record)
            if saving:
                folder.save(step, dropped)
            if saving or len(records) == 1 or step % config.log_every == 0:
                say(", ".join(f"{key} {_show(value)}" for key, value in record.items()))
            if validated is not None:
                LostCuts(config, validated.cuts + len(validated.dropped)).count(validated.cuts, validated.dropped)

        _check_learning(records, step)
        ranks.gather(None)  # No rank returns before the checkpoint is there.
        say(f"Done after step {step}, with {dropped} cut(s) dropped from batches. See {folder.checkpoint}.")
        if best and validation and (score := best.restore()):
            say(f"The best model is that of step {score.step}, with a validation word error rate of {score.wer:.2%}.")
        del stepper  # It holds the process group, whose threads must be able to end.
        return records


def _steps(loader: ResumableDataLoader, sampler: Sampler, config: TrainingConfig, step: int) -> Iterator[_Step]:
    """The steps after number ``step``. An epoch's last step may have fewer batches than the others."""
    if config.max_steps is not None and step >= config.max_steps:
        return
    for epoch in range(sampler.epoch, config.epochs):
        loader.set_epoch(epoch)
        epoch_batches = _each_cut_once(loader)
        while batches := list(islice(epoch_batches, config.gradient_accumulation_steps)):
            step += 1
            ends_epoch = sampler._position.finished
            is_last = step == config.max_steps or (ends_epoch and epoch + 1 == config.epochs)
            yield _Step(batches, ends_epoch, is_last)
            if is_last:
                return


def _each_cut_once(loader: ResumableDataLoader) -> Iterator[Batch]:
    """The loader's batches. One that repeats cuts only to keep this rank in step is emptied."""
    empty = Batch()
    empty.cut_ids, empty.dropped = [], {}
    sampler: Any = loader.sampler
    for batch in loader:
        yield empty if sampler.is_repeating else batch


def _check_learning(records: list[dict[str, Any]], step: int) -> None:
    """Refuse a run that has not had one usable cut since it began or resumed. One empty step may be bad luck."""
    if (len(records) == step or len(records) > 1) and not any(record["cuts"] for record in records):
        raise DataError("No cut could be used, so nothing was learned. The warnings above say why.")


def _show(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)


class Totals(NamedTuple):
    """The sums of all ranks, and the cuts that they had to leave out."""

    loss: float
    terms: float
    cuts: int
    dropped: list[Rejection]
    word_errors: int = 0
    words: int = 0

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.terms if self.terms else None


class _Objective(torch.nn.Module):
    """The model with its loss, as one module that can also be run on an empty batch.

    ``DistributedDataParallel`` waits until every rank has made a backward pass. A rank whose batch has lost every
    cut makes its pass through ``idle`` alone, and so contributes zeros to the model's gradients.
    """

    def __init__(self, model: torch.nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self._loss = model, loss
        self.idle = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor | int]:
        return self._loss(self.model, batch) if batch else (self.idle * 0, 0)


class Stepper:
    """Trains ``model`` as if a step's batches, those of all ranks, were one batch."""

    def __init__(self, model: torch.nn.Module, loss: Loss, config: TrainingConfig, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._objective = _Objective(model, loss).to(ranks.device)
        self._parallel: DistributedDataParallel | None = None
        if ranks.world_size > 1:
            # The search for unused weights also keeps the gradients' buckets fixed. Otherwise they are regrouped
            # after a process's first step, and a resumed run would add the ranks' gradients in another order.
            self._parallel = DistributedDataParallel(self._objective, find_unused_parameters=True)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        self.optimizer = torch.optim.AdamW(self._weights, weight_decay=config.weight_decay)

    def train(self, batches: Sequence[Batch], step: int) -> Totals:
        """Take step number ``step``. If no rank has a cut, the weights stay as they are."""
        # Seeded by the step, dropout is the same after a resume with no generator state to save.
        seeds = np.random.SeedSequence([self._config.seed, step, self._ranks.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        self._objective.train()
        self.optimizer.zero_grad(set_to_none=False)
        results = []
        for number, batch in enumerate(batches, start=1):
            with self._exchanging_gradients(number == len(batches)):
                loss, result = self._run(self._parallel or self._objective, batch)
                loss.backward()
            results.append(result)
        totals = self._add_up(results)
        if totals.terms:
            self._update(totals, batches, step)
        return totals

    @torch.no_grad()
    def validate(self, loader: ResumableDataLoader, word_errors: WordErrors | None) -> Totals:
        self._objective.eval()
        loader.set_epoch(0)
        results = []
        for batch in _each_cut_once(loader):
            _, result = self._run(self._objective, batch)
            if word_errors and batch:
                with in_precision(self._ranks.device, self._config.precision):
                    errors, words = word_errors(self._objective.model, to_device(batch, self._ranks.device))
                result = result._replace(word_errors=int(errors), words=int(words))
            results.append(result)
        return self._add_up(results)

    def _add_up(self, results: list[Totals]) -> Totals:
        own = [(each.loss, each.terms, each.cuts, len(each.dropped), each.word_errors, each.words) for each in results]
        sums = torch.tensor(own, dtype=torch.float64, device=self._ranks.device).reshape(-1, 6).sum(0)
        self._ranks.add_up(sums)
        loss, terms, cuts, dropped, word_errors, words = sums.tolist()
        shares = self._ranks.gather([cut for each in results for cut in each.dropped]) if dropped else []
        return Totals(loss, terms, int(cuts), [cut for share in shares for cut in share], int(word_errors), int(words))

    def _update(self, totals: Totals, batches: Sequence[Batch], step: int) -> None:
        for weight in self._weights:
            if weight.grad is not None:
                weight.grad /= totals.terms / self._ranks.world_size  # It is the mean of the ranks' sums.
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self._config.max_grad_norm or float("inf"))
        if not torch.isfinite(norm + totals.loss):
            own_ids = [cut_id for batch in batches for cut_id in batch.cut_ids]
            ids = [cut_id for share in self._ranks.gather(own_ids) for cut_id in share]
            raise DataError(
                f"The loss or its gradient is not finite at step {step}, on the cuts {', '.join(ids)}. "
                "The last checkpoint is intact. Look at those cuts, or lower learning_rate."
            )
        self.optimizer.param_groups[0]["lr"] = self._config.learning_rate_at(step)
        self.optimizer.step()

    def _run(self, objective: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor, Totals]:
        """The batch's summed loss, and its share of the :class:`Totals`."""
        with in_precision(self._ranks.device, self._config.precision):
            loss, terms = objective(to_device(batch, self._ranks.device))
        dropped = [Rejection(*each) for each in batch.dropped.items()]
        return loss, Totals(loss.item(), float(terms), len(batch.cut_ids), dropped)

    def _exchanging_gradients(self, exchange: bool) -> AbstractContextManager[object]:
        return nullcontext() if exchange or self._parallel is None else self._parallel.no_sync()


def to_device(value: Any, device: torch.device) -> Any:
    """A batch with its tensors on ``device``."""
    if isinstance(value, Mapping):
        return {key: to_device(each, device) for key, each in value.items()}
    return value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
