"""Which of a pretrained model's weights learn: none, low-rank additions (LoRA) or all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch.nn.utils import parametrize

from lhotse_ext.errors import ConfigError
from lhotse_ext.extras import require

Tuning = Literal["frozen", "lora", "whole"]


@contextmanager
def tuning(model: Any, tune: Tuning, lora_rank: int = 16, new_ids: range = range(0)) -> Iterator[None]:
    """For the length of the block, let only the chosen weights of a model of transformers learn.

    The model is changed in place. After the block it is a plain one again, with what was learned merged into its
    weights, so that whatever reads the pretrained model reads this one. Seed torch first, since LoRA starts at random.

    :param tune: ``"whole"`` leaves the model as it is. ``"lora"`` needs the extra ``lora``, and adapts every linear
        layer but the head and those that are frozen already.
    :param new_ids: the last ids of the vocabulary, which the pretrained model has not seen. Their embeddings learn
        whatever ``tune`` is.
    """
    if tune == "whole":
        yield
        return
    adapted = _add_lora(model, lora_rank) if tune == "lora" else None
    if adapted is None:
        model.requires_grad_(False)
    tables = [model.get_input_embeddings(), model.get_output_embeddings()] if new_ids else []
    rows = {table.weight: _NewRows(table.weight, new_ids.start) for table in tables}  # Tied tables share theirs.
    for table in tables:
        parametrize.register_parametrization(table, "weight", rows[table.weight])
    yield
    for table in tables:
        parametrize.remove_parametrizations(table, "weight")
    if adapted is not None:
        adapted.merge_and_unload()


def trained_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The model's ``state_dict`` without its frozen weights, which the pretrained model has."""
    state = model.state_dict(keep_vars=True)
    frozen = {name for name, each in state.items() if isinstance(each, torch.nn.Parameter) and not each.requires_grad}
    return {name: each.detach() for name, each in state.items() if name not in frozen}


def _add_lora(model: Any, rank: int) -> Any:
    peft = require("peft", "lora", "LoRA")
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer.

    if rank < 1:
        raise ConfigError(f"lora_rank must be at least 1, not {rank}.")
    head = model.get_output_embeddings()
    layers = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head and layer.weight.requires_grad
    ]
    try:
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers))
    except ValueError as error:  # As for Mamba.
        cause = str(error).partition(". ")[0]
        raise ConfigError(f"LoRA cannot be added to this model ({cause}). Choose another value of tune.") from error


class _NewRows(torch.nn.Module):
    """Puts rows that learn in the place of a frozen table's last ones. The optimiser never sees the others."""

    def __init__(self, table: torch.Tensor, first: int) -> None:
        super().__init__()
        self.rows = torch.nn.Parameter(table[first:].clone())

    def forward(self, table: torch.Tensor) -> torch.Tensor:
        return torch.cat([table[: -len(self.rows)], self.rows])
