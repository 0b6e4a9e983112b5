"""A recipe's settings: those of training and of generation, and how a script reads them from its ``config.yaml``."""

import inspect
import logging
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import click

from lhotse_ext.audio.commands import allow_commands
from lhotse_ext.config import Unquoted, convert, from_mapping, load_yaml
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import refuse_to_replace, user_path
from lhotse_ext.terminal import echo, print_log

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
Config = TypeVar("Config")

_SECTIONS = ("prepare", "train", "finetune", "generate")


@dataclass(kw_only=True)
class TrainingConfig:
    """A recipe subclasses this to add the settings of its data and model.

    If it adds ``data_dir``, ``part`` or ``mixture``, as :func:`read_splits` takes them, then a training cut is unusable
    if its recording is also in a part such as ``dev`` or ``test`` of those corpora.

    :param output_dir: gets ``checkpoint.pt`` and ``log.jsonl``. A checkpoint that is there is resumed.
    :param epochs: passes over the data. Training ends after these or after ``max_steps``, whichever is first.
    :param max_steps: the most steps, those before a resume included.
    :param learning_rate: AdamW's, reached after ``warmup_steps``.
    :param warmup_steps: the rate rises linearly for these steps, then falls as one over the root of the step.
        With 0 it is constant.
    :param max_grad_norm: gradients are scaled down to this norm; 0 turns that off.
    :param checkpoint_every: steps between checkpoints. One is also written at the end.
    :param log_every: steps between printed lines. ``log.jsonl`` has every step.
    :param bad_cuts: every manifest entry is checked before training. With ``"stop"``, a cut that is unusable then,
        or proves so later, stops the run. ``"skip"`` names such cuts and trains on the rest, unless most are lost.
        ``"unchecked"``, for endless streams, is ``"skip"`` without the first check.
    :param num_workers: loader processes for each rank.
    :param device: ``"auto"``, ``"cpu"`` or ``"cuda"``. Each of several ranks takes its own GPU.
    :param precision: with ``"bfloat16"`` the forward pass runs under autocast. The weights stay in float32.
    :param gradient_accumulation_steps: how many batches of each rank make one step.
    :param keep_weights: on a resume, a mixture's present weights hold, and not those in the checkpoint.
    :param overwrite: replace files in ``output_dir`` that no run wrote.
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
    overwrite: bool = False

    def __post_init__(self) -> None:
        self.output_dir = user_path(self.output_dir)
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise ConfigError(f"{name} must be at least {least}, not {value}.")
        if self.bad_cuts not in ("stop", "skip", "unchecked"):
            raise ConfigError(f'bad_cuts must be "stop", "skip" or "unchecked", not {self.bad_cuts!r}.')
        if self.precision not in ("float32", "bfloat16"):
            raise ConfigError(f'precision must be "float32" or "bfloat16", not {self.precision!r}.')

    def model_folder(self) -> Path:
        """Where to save the finished model. Ask before training, as a model that is not this run's is refused."""
        folder = self.output_dir / "model"
        refuse_to_replace(folder.glob("*"), lambda _: self.resumes(), self.overwrite)
        return folder

    def resumes(self) -> bool:
        """Whether ``output_dir`` holds a checkpoint of :func:`train` or of transformers' ``Trainer``."""
        return (self.output_dir / "checkpoint.pt").exists() or any(self.output_dir.glob("checkpoint-*/*state.json"))

    def learning_rate_at(self, step: int) -> float:
        """The rate for a step, counted from 1. Lengthening a run does not change it."""
        if not self.warmup_steps:
            return self.learning_rate
        return self.learning_rate * min(step / self.warmup_steps, math.sqrt(self.warmup_steps / step))


@dataclass(kw_only=True)
class GenerationConfig:
    """The settings that every ``generate.py`` has.

    :param model: the folder that ``finetune.py`` has saved.
    :param batch_size: how many inputs the model works on at once.
    :param temperature: 0 always takes the likeliest id.
    :param top_p: draw only among the likeliest ids that together have this probability.
    :param overwrite: replace files that no ``generate.py`` wrote.
    """

    model: Path
    batch_size: int = 8
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    device: str = "auto"
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.batch_size < 1 or self.temperature < 0 or not 0 < self.top_p <= 1:
            raise ConfigError("batch_size must be at least 1, temperature at least 0, and top_p above 0 and at most 1.")

    def sampling(self) -> dict[str, Any]:
        """These settings as arguments for transformers' ``generate``."""
        if not self.temperature:  # Some pretrained models bring a penalty, which would pass over the likeliest id.
            return {"do_sample": False, "repetition_penalty": 1.0}
        return {"do_sample": True, "temperature": self.temperature, "top_p": self.top_p}


def script(config_type: type[Config], *, shared: bool = True) -> Callable[[Callable[[Config], object]], click.Command]:
    """Turn ``main(config)`` into the command ``python SCRIPT [--config FILE] [KEY=VALUE ...]``.

    The dataclass ``config_type`` is filled from the ``config.yaml`` beside the script: first from its top-level
    keys, then from the section that has the script's name, such as ``train:``, and then from the command line, where
    ``null`` stands for None. A :class:`DataError` or :class:`ConfigError` ends the command with its message and
    status 1 or 2. Every script takes ``run_commands=true``, or ``--run-commands``, to run the commands in manifests.

    :param shared: with False, the script does not get the top-level keys.
    """

    def decorate(main: Callable[[Config], object]) -> click.Command:
        source = Path(inspect.getfile(main))

        @click.command(help=main.__doc__, context_settings={"help_option_names": ["-h", "--help"]})
        @click.option(
            "--config",
            "path",
            type=click.Path(path_type=Path),
            default=source.with_name("config.yaml"),
            help="The settings. By default config.yaml beside this script.",
        )
        @click.option("--run-commands", is_flag=True, help="Run the shell commands in a manifest or a wav.scp.")
        @click.option("--overwrite", is_flag=True, help="The same as overwrite=true.")
        @click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
        def command(path: Path, run_commands: bool, overwrite: bool, overrides: tuple[str, ...]) -> None:
            print_log()
            logging.getLogger("lhotse_ext").setLevel(logging.INFO)
            flags = {"run_commands=true": run_commands, "overwrite=true": overwrite}
            overrides += tuple(setting for setting, given in flags.items() if given)
            try:
                config, allowed = read_config(config_type, path, source.stem, overrides, shared=shared)
                with allow_commands(allowed):
                    main(config)
            except (ConfigError, DataError) as error:
                echo(f"Error: {error}", err=True)
                sys.exit(error.exit_status)
            except ValueError as error:
                if not _is_from_samplers(error):
                    raise
                echo(f"Error: {error}", err=True)
                sys.exit(DataError.exit_status)

        return command

    return decorate


def _is_from_samplers(error: ValueError) -> bool:
    """Whether ``lhotse_samplers`` has refused its input. That package cannot know our error types."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals["__name__"].startswith("lhotse_samplers.")


def read_config(
    config_type: type[Config], path: Path, section: str, overrides: Sequence[str], *, shared: bool = True
) -> tuple[Config, bool]:
    """The settings, and whether they allow shell commands.

    The file's shared keys come first, then those of ``section``, and then ``overrides``, each ``KEY=VALUE``.
    """
    content = load_yaml(path)
    own = content.get(section) or {}
    if not isinstance(own, dict):
        raise ConfigError(f"{path}: {section} must hold indented lines of 'key: value', but is {own!r}.")
    # A plain value is a setting, also under a script's name, as in ``finetune: true``.
    sections = [key for key in (*_SECTIONS, section) if isinstance(content.get(key), dict | None)]
    values = {key: value for key, value in content.items() if shared and key not in sections} | own
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise ConfigError(f"Write settings as KEY=VALUE, such as epochs=3, not as {override!r}.")
        _override(values, key, value)
    where = f"{path} or the command line" if overrides else str(path)
    allowed = convert(values.pop("run_commands", False), bool, f"{where}: run_commands")
    config = from_mapping(config_type, values, where)
    return config, allowed or getattr(getattr(config, "corpus_options", None), "run_commands", False)


def _override(values: dict[str, Any], key: str, text: str) -> None:
    """Set one value from the command line. A dotted key, such as ``corpus_options.subset``, reaches into a section."""
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[name] = None if text == "null" else Unquoted(text)
