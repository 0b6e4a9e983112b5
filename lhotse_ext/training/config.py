"""The settings of the training loop."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path

_LEAST = {
    "epochs": 1,
    "max_steps": 1,
    "learning_rate": 0,
    "warmup_steps": 0,
    "weight_decay": 0,
    "max_grad_norm": 0,
    "checkpoint_every": 1,
    "log_every": 1,
    "num_workers": 0,
    "seed": 0,
    "gradient_accumulation_steps": 1,
}


@dataclass(kw_only=True)
class TrainingConfig:
    """A recipe subclasses this to add the settings of its data and model.

    :param output_dir: gets ``checkpoint.pt`` and ``log.jsonl``. A checkpoint that is there is resumed.
    :param epochs: passes over the data. Training ends after these or after ``max_steps``, whichever is first.
    :param max_steps: the most steps, those before a resume included.
    :param learning_rate: AdamW's, reached after ``warmup_steps``.
    :param warmup_steps: the rate rises linearly for these steps, then falls as one over the root of the step.
        With 0 it is constant.
    :param max_grad_norm: gradients are scaled down to this norm; 0 turns that off.
    :param checkpoint_every: steps between checkpoints. One is also written at the end.
    :param log_every: steps between printed lines. ``log.jsonl`` has every step.
    :param bad_cuts: every manifest entry is checked before training. On finding unusable ones, ``"stop"``
        names them and stops, and ``"skip"`` names them and trains on the rest. ``"unchecked"``, for endless
        streams, leaves them to be dropped from their batches.
    :param num_workers: loader processes for each rank.
    :param device: ``"auto"``, ``"cpu"`` or ``"cuda"``. Each of several ranks takes its own GPU.
    :param precision: with ``"bfloat16"`` the forward pass runs under autocast. The weights stay in float32.
    :param gradient_accumulation_steps: how many batches of each rank make one step.
    :param keep_weights: on a resume, a mixture's present weights hold, and not those in the checkpoint.
    """

    output_dir: Path
    epochs: int = 1
    max_steps: int | None = None
    learning_rate: float = 1e-3
    warmup_steps: int = 0
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    checkpoint_every: int = 500
    log_every: int = 10
    bad_cuts: Literal["stop", "skip", "unchecked"] = "stop"
    num_workers: int = 0
    device: str = "auto"
    seed: int = 0
    precision: Literal["float32", "bfloat16"] = "float32"
    gradient_accumulation_steps: int = 1
    keep_weights: bool = False

    def __post_init__(self) -> None:
        self.output_dir = user_path(self.output_dir)
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise ConfigError(f"{name} must be at least {least}, not {value}.")
        if self.bad_cuts not in ("stop", "skip", "unchecked"):
            raise ConfigError(f'bad_cuts must be "stop", "skip" or "unchecked", not {self.bad_cuts!r}.')
        if self.precision not in ("float32", "bfloat16"):
            raise ConfigError(f'precision must be "float32" or "bfloat16", not {self.precision!r}.')

    def learning_rate_at(self, step: int) -> float:
        """The rate for a step, counted from 1. Lengthening a run does not change it."""
        if not self.warmup_steps:
            return self.learning_rate
        return self.learning_rate * min(step / self.warmup_steps, math.sqrt(self.warmup_steps / step))
