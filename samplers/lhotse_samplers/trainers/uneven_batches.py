"""Making transformers' ``Trainer`` right for batches that differ in size, between ranks as well as between steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import recursively_apply
from transformers import Trainer

from lhotse_samplers.loader import ResumableDataLoader
from lhotse_samplers.trainers.accelerate import PreparedLoader
from lhotse_samplers.trainers.adapted import AdaptedLoader

_IGNORED_LABEL = -100


class _StandIn(dict):
    """A batch that is run in place of an empty one and counts for nothing, so that no rank waits for this one."""


class UnevenBatchTrainer(Trainer):
    """Weights the loss by tokens, evaluates on loaders, and goes on when a batch has lost every cut."""

    #: The training batches, which a subclass provides.
    _batches: AdaptedLoader
    _evaluation_batches: AdaptedLoader | None = None
    #: This rank's summed loss and its number of tokens, while it evaluates on a loader.
    _evaluation_sums: torch.Tensor

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        named: Any = self.eval_dataset
        chosen = named[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if chosen is None:
            chosen = self.eval_dataset
        if isinstance(chosen, ResumableDataLoader):
            return PreparedLoader(self.accelerator, chosen, self._processes_per_batch(), training=False)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, ResumableDataLoader):
            return self.get_eval_dataloader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, AdaptedLoader):
            return dataloader._sampler.num_cuts or 0
        return super().num_examples(dataloader)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        return super().training_step(model, inputs or _stand_in(self._batches), num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's mean loss, times its share of the tokens of all ranks and accumulated batches.

        ``Trainer`` leaves that weighting to the model, and many models, such as Whisper, do not do it.
        """
        tokens = self._count_tokens(inputs)
        total = (tokens if num_items_in_batch is None else num_items_in_batch).clamp(min=1)
        weight = 0 if isinstance(inputs, _StandIn) else 1
        if self.compute_loss_func is not None:  # By Trainer's convention, this function does the weighting.
            loss, outputs = super().compute_loss(model, inputs, True, total)
            loss = loss * weight
            return (loss, outputs) if return_outputs else loss

        if self.model_accepts_loss_kwargs and self.args.n_gpu <= 1:
            # Told the batch's own count, a model gives its mean whether it heeds the count or not.
            inputs = {**inputs, "num_items_in_batch": tokens.clamp(min=1)}
        mean, outputs = super().compute_loss(model, inputs, True)
        loss = torch.where(tokens > 0, mean, 0) * tokens * weight
        if self._evaluation_batches is not None:
            self._evaluation_sums += torch.stack([loss.detach().mean().float(), tokens * weight]).cpu()
        loss = loss / total
        if num_items_in_batch is not None and self.args.average_tokens_across_devices:
            loss = loss * (self.args.world_size // self.get_tp_size())  # The ranks' gradients will be averaged.
        self.loss_is_scaled_for_ga = num_items_in_batch is not None
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """On a loader, the loss is the mean over all tokens, and ``compute_metrics`` gets each row once."""
        arguments = (dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if not isinstance(dataloader, AdaptedLoader):
            return super().evaluation_loop(*arguments)
        self._evaluation_batches, self._evaluation_sums = dataloader, torch.zeros(2, dtype=torch.float64)
        gather, self.gather_function = self.gather_function, self._gather_rows
        try:
            output = super().evaluation_loop(*arguments)
        finally:
            self._evaluation_batches, self.gather_function = None, gather
        loss, tokens = self.accelerator.reduce(self._evaluation_sums.float().to(self.args.device), "sum").tolist()
        if tokens and output.metrics is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss / tokens
        return output

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if inputs or self._evaluation_batches is None:
            return super().prediction_step(model, inputs, *arguments, **options)
        loss, *rows = super().prediction_step(model, _stand_in(self._evaluation_batches), *arguments, **options)
        return (loss, *recursively_apply(lambda tensor: tensor[:0], rows))

    def _get_num_items_in_batch(self, batch_samples: list, device: torch.device) -> Any:
        if not batch_samples:  # A stream has ended, on all ranks at once.
            return None
        counts = [self._count_tokens(batch) for batch in batch_samples if batch and not isinstance(batch, _StandIn)]
        total = sum(counts, torch.tensor(0, device=device))
        if self.args.average_tokens_across_devices:
            return self.accelerator.gather(total).sum() / self._processes_per_batch()
        return total

    def _count_tokens(self, batch: Any) -> torch.Tensor:
        """The number of labels that the loss is a mean over. A batch without labels counts as one."""
        if not isinstance(batch, Mapping):
            raise TypeError(f"Trainer needs a batch to be a dict of the model's inputs, not a {type(batch).__name__}.")
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor):
            return torch.tensor(1, device=self.args.device)
        if self._loss_shifts_labels and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return (labels != _IGNORED_LABEL).sum().to(self.args.device)

    def _gather_rows(self, tensors: Any) -> Any:
        """Join the rows of all ranks. ``Trainer``'s own gathering needs the same number on every rank."""

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            tensor = torch.atleast_1d(tensor)
            counts = self.accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
            filler = tensor.new_zeros((max(counts) - len(tensor), *tensor.shape[1:]))
            shares = self.accelerator.gather(torch.cat([tensor, filler])).tensor_split(len(counts))
            rows = [share[:count] for share, count in zip(shares, counts, strict=True)]
            return torch.cat(rows[:: self._processes_per_batch()])

        return recursively_apply(gather, tensors)

    def _processes_per_batch(self) -> int:
        """How many neighbouring processes hold one copy of the model, and so share their batches."""
        return self.get_tp_size() * self.get_cp_size()


def _stand_in(batches: AdaptedLoader) -> _StandIn:
    """This rank's first usable batch of the epoch. Reading it does not move the sampler."""
    sampler = batches._sampler
    for cuts, _ in sampler._open(sampler._settings, sampler._start_of(sampler.epoch)):
        if batch := batches._loader.collate_fn(batches.dataset[cuts]):
            return _StandIn(batch)
    raise ValueError(f"None of rank {sampler.rank}'s cuts can be used. The dataset's warnings say why.")
