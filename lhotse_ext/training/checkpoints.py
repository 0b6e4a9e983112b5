"""The files of a run of :func:`train`: its checkpoint, its log and its best weights."""

import json
import logging
import re
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lhotse_ext.datasets.pt_lists import find_damage
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import cannot_write, refuse_to_replace, remove_leftovers, replacing
from lhotse_ext.models.sources import read_torch_file
from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.tuning import trained_state
from lhotse_samplers import ResumableDataLoader

#: Of ``checkpoint.pt``, ``best.pt`` and ``trained.pt``.
FORMAT = 1

_REMEDY = "Choose another output_dir, or remove the file to start afresh."

_log = logging.getLogger(__name__)


def write_weights(path: Path, state: dict[str, Any]) -> None:
    """Save ``state`` with the format's number, whole or not at all."""
    try:
        with replacing(path) as scratch:
            torch.save({"format": FORMAT, **state}, scratch)
    except (OSError, RuntimeError) as error:  # The second is how torch reports a full disk.
        raise cannot_write(path, error, "An earlier checkpoint is intact.") from error


def read_weights(path: Path) -> dict[str, Any]:
    """Undo :func:`write_weights`.

    :raises ConfigError: the file is damaged, or has another format.
    """
    if damage := find_damage(path):
        raise ConfigError(f"{path} is damaged ({damage}). Restore it from a copy if you can. {_REMEDY}")
    state = read_torch_file(path)
    if state.get("format") != FORMAT:
        raise ConfigError(f"{path} has format {state.get('format')!r}, and this release reads {FORMAT}. {_REMEDY}")
    return state


class RunFolder:
    """Keeps everything that decides the next step in ``checkpoint.pt``, and each step's figures in ``log.jsonl``.

    :param writes: whether this rank is the one that writes.
    """

    def __init__(
        self,
        config: TrainingConfig,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loader: ResumableDataLoader,
        writes: bool,
    ) -> None:
        self.checkpoint, self._log = config.output_dir / "checkpoint.pt", config.output_dir / "log.jsonl"
        refuse_to_replace([self._log], _is_our_log, config.overwrite)
        self._model, self._optimizer, self._loader, self._writes = model, optimizer, loader, writes

    def restore(self, *, keep_weights: bool) -> tuple[int, int]:
        """Load the checkpoint, if there is one.

        :param keep_weights: keep a mixture's present weights, and not the saved ones.
        :return: the steps taken and the cuts dropped so far.
        """
        steps, dropped = self._load(keep_weights) if self.checkpoint.exists() else (0, 0)
        if self._writes:
            remove_leftovers(self.checkpoint.parent)
            if self._log.exists():  # The steps after the checkpoint will be taken, and logged, again.
                with self._log.open("rb+") as log:
                    log.truncate(sum(map(len, islice(log, steps))))
        return steps, dropped

    def log(self, record: dict[str, Any]) -> None:
        if self._writes:
            with self._log.open("a") as log:
                print(json.dumps(record), file=log)

    def save(self, steps: int, dropped: int) -> None:
        if not self._writes:
            return
        state = {
            "step": steps,
            "dropped": dropped,
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "sampler": self._loader.state_dict(),
        }
        write_weights(self.checkpoint, state)

    def _load(self, keep_weights: bool) -> tuple[int, int]:
        state = read_weights(self.checkpoint)
        try:
            # The limits are the caller's, so that a run that ran out of memory can go on with smaller batches.
            self._loader.load_state_dict(state["sampler"], keep_limits=True, keep_weights=keep_weights)
        except ValueError as error:
            raise DataError(f"Cannot resume from {self.checkpoint}. {error} {_REMEDY}") from error
        settings = [{**group} for group in self._optimizer.param_groups]
        try:
            self._model.load_state_dict(state["model"])
            self._optimizer.load_state_dict(state["optimizer"])
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ConfigError(f"{self.checkpoint} is of another model ({cause}). {_REMEDY}") from error
        for group, current in zip(self._optimizer.param_groups, settings, strict=True):
            group.update(current)
        return state["step"], state["dropped"]


def _is_our_log(path: Path) -> bool:
    with path.open("rb") as log:
        first = log.readline(1000)
    return not first or re.match(rb'{"step": \d+, "epoch": \d+, "loss": [^,]+, "cuts": ', first) is not None


class Score(NamedTuple):
    """A validation's result. Of two with the same rate, the one with the lower loss is the better."""

    wer: float
    loss: float
    words: int
    step: int


class BestWeights:
    """Keeps ``best.pt``. Offer a score before saving its step's checkpoint, so that a kill between them loses nothing.

    :param writes: whether this rank is the one that writes.
    """

    def __init__(self, config: TrainingConfig, model: torch.nn.Module, writes: bool) -> None:
        self._path, self._model, self._writes = config.output_dir / "best.pt", model, writes
        self._score: Score | None = None
        if not writes:
            return
        if config.resumes() and self._path.exists():
            self._score = Score(**read_weights(self._path)["score"])
        else:  # One that is there was left by a run that is being started afresh.
            refuse_to_replace([self._path], _is_our_best, config.overwrite)
            self._path.unlink(missing_ok=True)

    def offer(self, score: Score) -> None:
        """Keep the model's present weights if their score is the best."""
        if self._score and self._score.words != score.words:
            _log.warning(f"The validation cuts have changed, so the score of step {self._score.step} no longer counts.")
            self._score = None
        if self._writes and (self._score is None or score < self._score):
            write_weights(self._path, {"score": score._asdict(), "model": trained_state(self._model)})
            self._score = score

    def restore(self) -> Score | None:
        """Give the model the best weights, if any were kept."""
        if not self._path.exists():
            return None
        saved = read_weights(self._path)
        self._model.load_state_dict(saved["model"], strict=False)
        return Score(**saved["score"])


def _is_our_best(path: Path) -> bool:
    try:
        return read_weights(path).keys() == {"format", "score", "model"}
    except ConfigError:
        return False
