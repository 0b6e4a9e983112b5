"""A run's folder: ``checkpoint.pt``, which is replaced whole or not at all, and ``log.jsonl``."""

import json
import zipfile
import zlib
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import cannot_write, remove_leftovers, replacing
from lhotse_ext.models.sources import read_torch_file
from lhotse_samplers import ResumableDataLoader

FORMAT = 1


class RunFolder:
    """Saves and restores everything that decides the next step.

    :param writes: whether this rank is the one that writes.
    """

    def __init__(
        self,
        folder: Path,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loader: ResumableDataLoader,
        writes: bool,
    ) -> None:
        self.checkpoint, self._log = folder / "checkpoint.pt", folder / "log.jsonl"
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
            "format": FORMAT,
            "step": steps,
            "dropped": dropped,
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "sampler": self._loader.state_dict(),
        }
        try:
            with replacing(self.checkpoint) as scratch:
                torch.save(state, scratch)
        except (OSError, RuntimeError) as error:  # The second is how torch reports a full disk.
            raise cannot_write(self.checkpoint, error, "An earlier checkpoint is intact.") from error

    def _load(self, keep_weights: bool) -> tuple[int, int]:
        remedy = "Choose another output_dir, or remove the file to start afresh."
        if damage := _find_damage(self.checkpoint):
            raise ConfigError(f"{self.checkpoint} is damaged ({damage}). Restore it from a copy if you can. {remedy}")
        state = read_torch_file(self.checkpoint)
        if state.get("format") != FORMAT:
            raise ConfigError(
                f"{self.checkpoint} has format {state.get('format')!r}, and this release reads {FORMAT}. {remedy}"
            )
        try:
            # The limits are the caller's, so that a run that ran out of memory can go on with smaller batches.
            self._loader.load_state_dict(state["sampler"], keep_limits=True, keep_weights=keep_weights)
        except ValueError as error:
            raise DataError(f"Cannot resume from {self.checkpoint}. {error} {remedy}") from error
        settings = [{**group} for group in self._optimizer.param_groups]
        try:
            self._model.load_state_dict(state["model"])
            self._optimizer.load_state_dict(state["optimizer"])
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ConfigError(f"{self.checkpoint} is of another model ({cause}). {remedy}") from error
        for group, current in zip(self._optimizer.param_groups, settings, strict=True):
            group.update(current)
        return state["step"], state["dropped"]


def _find_damage(path: Path) -> str | None:
    """Test a file of ``torch.save``. It is a zip archive with checksums, which ``torch.load`` does not look at."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = archive.testzip()
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, NotImplementedError) as error:
        return str(error) or type(error).__name__
    return None if member is None else f"its part {member} fails its checksum"
