"""One step of training, and one pass of validation, over all ranks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from lhotse_ext.datasets.batching import Batch
from lhotse_ext.errors import DataError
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


class Stepper:
    """Trains ``model`` as if the ranks' batches were one batch.

    The gradients are summed here and not by ``DistributedDataParallel``, which would wait for ever on a rank
    whose batch has lost every cut and which therefore has nothing to run the model on.
    """

    def __init__(self, model: torch.nn.Module, loss: Loss, config: TrainingConfig, ranks: Ranks) -> None:
        self._model, self._loss, self._config, self._ranks = model.to(ranks.device), loss, config, ranks
        ranks.copy_from_first(model.state_dict().values())
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._gradients = [torch.zeros_like(weight) for weight in self._weights]
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient
        self.optimizer = torch.optim.AdamW(self._weights, weight_decay=config.weight_decay)

    def train(self, batch: Batch, step: int) -> Totals:
        """Take step number ``step``. If no rank has a cut, the weights stay as they are."""
        # Seeded by the step, dropout is the same after a resume with no generator state to save.
        seeds = np.random.SeedSequence([self._config.seed, step, self._ranks.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        self._model.train()
        self.optimizer.zero_grad(set_to_none=False)
        sums = self._run(batch)
        self._ranks.add_up([sums, *self._gradients])
        totals = Totals(*sums.tolist())
        if totals.terms:
            for gradient in self._gradients:
                gradient /= totals.terms
            norm = torch.nn.utils.clip_grad_norm_(self._weights, self._config.max_grad_norm or float("inf"))
            if not torch.isfinite(norm + totals.loss):
                ids = [cut_id for share in self._ranks.gather(batch.cut_ids) for cut_id in share]
                raise DataError(
                    f"The loss or its gradient is not finite at step {step}, on the cuts {', '.join(ids)}. "
                    "The last checkpoint is intact. Look at those cuts, or lower learning_rate."
                )
            self.optimizer.param_groups[0]["lr"] = self._config.learning_rate_at(step)
            self.optimizer.step()
        return totals

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> Totals:
        self._model.eval()
        sums = sum(map(self._run, batches), torch.zeros(4, dtype=torch.float64, device=self._ranks.device))
        self._ranks.add_up([sums])
        return Totals(*sums.tolist())

    def _run(self, batch: Batch) -> torch.Tensor:
        """This rank's share of the :class:`Totals`, and of the gradients unless they are off."""
        sums = [0.0, 0.0, len(batch.cut_ids), len(batch.dropped)]
        if batch:
            loss, terms = self._loss(self._model, _to_device(batch, self._ranks.device))
            if torch.is_grad_enabled():
                loss.backward()
            sums[:2] = loss.item(), float(terms)
        return torch.tensor(sums, dtype=torch.float64, device=self._ranks.device)


def _to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_device(each, device) for key, each in value.items()}
    return value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
