"""transformers' ``Trainer`` as :func:`finetune` runs it. Importing this module loads transformers."""

import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import writing_in
from lhotse_ext.training.checkpoints import read_weights, write_weights
from lhotse_ext.training.speech_model import SpeechLanguageModel
from lhotse_ext.training.tuning import trained_state
from lhotse_samplers.trainers.huggingface import ResumableTrainer

_TRAINED_FILE = "trained.pt"


class FinetuningTrainer(ResumableTrainer):
    """Keeps frozen weights out of its checkpoints, and refuses to resume from those of another model.

    A model of transformers that is tuned whole is saved as usual, so its checkpoints open with ``from_pretrained``.
    As in :func:`train`, a resumed run takes the present settings, and a gradient that is not finite stops the run.
    """

    model: Any

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if (self.is_fsdp_enabled or self.is_deepspeed_enabled) and not self._is_saved_whole():
            raise ConfigError("Only a plain language model with tune=whole can be sharded. Turn FSDP or DeepSpeed off.")

    def save_result(self, folder: Path, tokenizer: Any) -> None:
        """Save the finished model for ``from_pretrained``. Every rank must call this."""
        with writing_in(folder):
            if self._is_saved_whole():
                self.save_model(str(folder))
            elif self.args.should_save:
                self.model.save_pretrained(folder)
            if self.args.should_save:
                tokenizer.save_pretrained(folder)
                (folder / "training_args.bin").unlink(missing_ok=True)  # It holds this machine's paths.
        self.accelerator.wait_for_everyone()

    def _is_saved_whole(self) -> bool:
        return isinstance(self.model, PreTrainedModel) and all(each.requires_grad for each in self.model.parameters())

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        if self._is_saved_whole():
            super()._save(output_dir, state_dict)
        elif self.args.should_save:
            state = {"frozen": _frozen_checksum(self.model), "model": trained_state(self.model)}
            write_weights(Path(output_dir, _TRAINED_FILE), state)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        path = Path(resume_from_checkpoint, _TRAINED_FILE)
        refusal = ConfigError(
            f"{resume_from_checkpoint} is of another model, or of one that was tuned in another way. Give the settings "
            "that it was begun with, such as model, whisper and tune, or choose another output_dir."
        )
        if self._is_saved_whole() == path.exists():
            raise refusal
        if path.exists():
            saved = read_weights(path)
            if _shapes(saved["model"]) != _shapes(trained_state(self.model)) or saved["frozen"] != _frozen_checksum(
                self.model
            ):
                raise refusal
            self.model.load_state_dict(saved["model"], strict=False)
        else:
            try:
                super()._load_from_checkpoint(resume_from_checkpoint, model)
            except RuntimeError as error:  # The shapes differ.
                raise refusal from error

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        optimizer: Any = self.optimizer
        settings = [{**group} for group in optimizer.param_groups]
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and isinstance(schedule := self.lr_scheduler, LambdaLR):  # Other kinds steer the rate themselves.
            schedule.base_lrs = [each["initial_lr"] for each in settings]
            for group, present, factor in zip(optimizer.param_groups, settings, schedule.lr_lambdas, strict=True):
                group.update(present, lr=present["initial_lr"] * factor(schedule.last_epoch))
            schedule._last_lr = [group["lr"] for group in optimizer.param_groups]

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        start = super()._init_training_state(*arguments, **options)
        self.state.compute_steps(self.args, self.state.max_steps)  # How often to log, validate and save.
        return start

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """``Trainer`` would log a loss that is not finite as 0, and go on to save weights that are all NaN."""
        norm = super()._get_grad_norm(model, grad_norm)
        # In float16 an overflow is usual, and its step is skipped.
        if norm is not None and not self.args.fp16 and not math.isfinite(norm):
            raise DataError(
                f"The loss or its gradient is not finite at step {self.state.global_step + 1}. "
                "The last checkpoint is intact. Lower learning_rate, and run this again."
            )
        return norm


def _shapes(state: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in state.items()}


def _frozen_checksum(model: torch.nn.Module) -> int:
    """Tells pretrained models apart by the first values of each frozen weight, and by the Whisper that they hear."""
    heard = model.whisper.weights if isinstance(model, SpeechLanguageModel) else None
    firsts = [each.flatten()[:256].float().cpu() for each in model.parameters() if not each.requires_grad]
    return zlib.crc32(b"".join(each.numpy().tobytes() for each in firsts) + (heard or "").encode())
