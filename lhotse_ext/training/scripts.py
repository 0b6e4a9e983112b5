"""Making a recipe's ``prepare.py`` and ``train.py`` into commands that read its ``config.yaml``."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import click
from lhotse import CutSet
from lhotse.cut import Cut

from lhotse_ext.config import from_mapping, load_yaml
from lhotse_ext.corpora import prepare
from lhotse_ext.errors import ConfigError, DataError, describe_rejections
from lhotse_ext.files import write_jsonl, writing_in
from lhotse_ext.store.folder import manifest_path

Config = TypeVar("Config")

_SECTIONS = ("prepare", "train")


def script(config_type: type[Config]) -> Callable[[Callable[[Config], object]], click.Command]:
    """Turn ``main(config)`` into the command ``python SCRIPT [--config FILE] [KEY=VALUE ...]``.

    The dataclass ``config_type`` is filled from the ``config.yaml`` beside the script: from its top-level keys,
    which both scripts must accept, then from its section ``prepare:`` or ``train:``, whichever the script is
    named after, then from the command line, where ``null`` stands for None. A :class:`DataError` or
    :class:`ConfigError` ends the command with its message and status 1 or 2.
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
        @click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
        def command(path: Path, overrides: tuple[str, ...]) -> None:
            logging.basicConfig(format="%(levelname)s: %(message)s")
            logging.getLogger("lhotse_ext").setLevel(logging.INFO)
            try:
                main(read_config(config_type, path, source.stem, overrides))
            except (ConfigError, DataError) as error:
                click.echo(f"Error: {error}", err=True)
                sys.exit(error.exit_status)

        return command

    return decorate


def read_config(config_type: type[Config], path: Path, section: str, overrides: Sequence[str]) -> Config:
    """The file's shared keys, then those of ``section``, then ``overrides``, each ``KEY=VALUE``."""
    content = load_yaml(path)
    own = content.get(section) or {}
    if not isinstance(own, dict):
        raise ConfigError(f"{path}: {section} must hold indented lines of 'key: value', but is {own!r}.")
    values = {key: value for key, value in content.items() if key not in (*_SECTIONS, section)} | own
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise ConfigError(f"Write settings as KEY=VALUE, such as epochs=3, not as {override!r}.")
        values[key] = None if value == "null" else value
    return from_mapping(config_type, values, f"{path} or the command line" if overrides else str(path))


def prepare_parts(corpus: Path, folder: Path) -> dict[str, CutSet]:
    """:func:`lhotse_ext.prepare`, saying what it wrote and what it left out. Gives the cuts by part."""
    prepared = prepare(corpus, folder)
    for part, cuts in prepared.parts.items():
        click.echo(f"Wrote {sum(1 for _ in cuts):,} cuts to {manifest_path(folder, part)}.")
    if prepared.rejected:
        click.echo(describe_rejections(prepared.rejected, folder / "rejected.jsonl"))
    return prepared.parts


def read_splits(folder: Path, part: str | None) -> tuple[CutSet, CutSet | None]:
    """The cuts to train on, and those of the part ``dev`` if there is one.

    :param part: the part to train on. By default ``train``, or the corpus's only one.
    """
    part = part or ("train" if manifest_path(folder, "train").exists() else "")
    dev = manifest_path(folder, "dev")
    return read_cuts(manifest_path(folder, part)), read_cuts(dev) if dev.exists() else None


def read_cuts(path: Path) -> CutSet:
    """The manifest that a recipe's ``prepare.py`` wrote, read lazily."""
    if not path.is_file():
        others = ", ".join(sorted(other.name for other in path.parent.glob("cuts*.jsonl.gz")))
        remedy = f"The folder has {others}: choose a part" if others else "Run prepare.py first, with the same data_dir"
        raise ConfigError(f"{path} does not exist. {remedy}.")
    return CutSet.from_jsonl_lazy(path)


def write_cuts(path: Path, cuts: Iterable[Cut]) -> None:
    """Write a manifest whole or not at all. An interrupted ``CutSet.to_file`` leaves a valid but shorter one."""
    with writing_in(path.parent):
        write_jsonl(path, (cut.to_dict() for cut in cuts))
