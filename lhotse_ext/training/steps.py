"""One step of training, and one pass of validation, over all ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from lhotse_ext.datasets.batching import Batch
from lhotse_ext.errors import DataError
from lhotse_ext.models.devices import in_precision
from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.ranks import Ranks

#: From a model and a batch: the loss summed over the batch, and the number of things summed, such as tokens.
Loss = Callable[[Any, dict[str, Any]], tuple[torch.Tensor, torch.Tensor | int]]


class Totals(NamedTuple):
    """Sums over all ranks."""

    loss: float
    terms: float
    cuts: float
    dropped: float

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
        sums = self._zeros()
        for number, batch in enumerate(batches, start=1):
            with self._exchanging_gradients(number == len(batches)):
                loss, own_sums = self._run(self._parallel or self._objective, batch)
                loss.backward()
            sums += own_sums
        self._ranks.add_up(sums)
        totals = Totals(*sums.tolist())
        if totals.terms:
            self._update(totals, batches, step)
        return totals

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> Totals:
        self._objective.eval()
        sums = self._zeros()
        for batch in batches:
            sums += self._run(self._objective, batch)[1]
        self._ranks.add_up(sums)
        return Totals(*sums.tolist())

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

    def _run(self, objective: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The batch's summed loss, and its share of the :class:`Totals`."""
        with in_precision(self._ranks.device, self._config.precision):
            loss, terms = objective(_to_device(batch, self._ranks.device))
        sums = [loss.item(), float(terms), len(batch.cut_ids), len(batch.dropped)]
        return loss, torch.tensor(sums, dtype=torch.float64, device=self._ranks.device)

    def _exchanging_gradients(self, exchange: bool) -> AbstractContextManager[object]:
        return nullcontext() if exchange or self._parallel is None else self._parallel.no_sync()

    def _zeros(self) -> torch.Tensor:
        return torch.zeros(len(Totals._fields), dtype=torch.float64, device=self._ranks.device)


def _to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_device(each, device) for key, each in value.items()}
    return value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
