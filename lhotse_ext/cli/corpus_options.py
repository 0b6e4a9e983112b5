"""What every command that reads a corpus shares: its options, and the report of rejected rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from lhotse_ext.audio.commands import allow_commands, commands_allowed
from lhotse_ext.corpora import CorpusOptions
from lhotse_ext.errors import Rejection, describe_rejections
from lhotse_ext.terminal import echo

#: The type of an argument that names a corpus. It need not exist as a path, since it may be on the hub.
CORPUS = click.Path(path_type=Path)

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "pipe": "|", "comma": ",", "semicolon": ";"}


def _parse_columns(_: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, str | int | None]:
    columns: dict[str, str | int | None] = {}
    for value in values:
        role, equals, column = (word.strip() for word in value.partition("="))
        if not equals:
            raise click.BadParameter(f"{value!r} is not ROLE=COLUMN, such as text=3 or speaker=client_id.")
        if role in columns:
            raise click.BadParameter(f"{role} is given twice.")
        columns[role] = int(column) if column.isdecimal() else column or None
    return columns


def _parse_delimiter(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    return value and _DELIMITER_NAMES.get(value.lower(), value)


def run_commands_option(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add ``--run-commands``, which holds while the command runs."""

    @click.option("--run-commands", is_flag=True, help="Run the shell commands in a manifest or in Kaldi's wav.scp.")
    @functools.wraps(command)
    def with_option(*args: Any, run_commands: bool, **kwargs: Any) -> Any:
        with allow_commands(run_commands):
            return command(*args, **kwargs)

    return with_option


def corpus_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that override what is inferred. The command gets them as ``options: CorpusOptions``."""

    @click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="ROLE=COLUMN",
        callback=_parse_columns,
        help="The table's column for a role, by name or by number from 1; empty for none. Roles: id, split, "
        "audio, text, speaker, language, gender, start, end, duration; for conversations instruction, answer, "
        "messages; for pairs source_audio, target_text and so on. Repeatable.",
    )
    @click.option(
        "--audio-dir",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="The folder that the corpus's audio paths start from.",
    )
    @click.option("--encoding", metavar="NAME", help="The text encoding, such as cp1251.")
    @click.option("--delimiter", metavar="CHAR", callback=_parse_delimiter, help="The field separator, or 'tab'.")
    @click.option("--header/--no-header", default=None, help="Whether the table has a row of column names.")
    @click.option("--quoting/--no-quoting", default=None, help="Whether double quotes enclose fields, as in CSV.")
    @click.option("--sheet", metavar="NAME", help="The sheet to read, in a workbook that has several.")
    @click.option("--time-unit", type=click.Choice(["s", "ms", "samples"]), help="The unit of a table's times.")
    @click.option(
        "--split-by-folder/--no-split-by-folder",
        default=None,
        help="Whether each folder of audio is a part. By default, folders such as train and test are.",
    )
    @click.option("--subset", metavar="NAME", help="A config or folder of a dataset, or a pattern of its shards.")
    @run_commands_option
    @functools.wraps(command)
    def with_options(*args: Any, **kwargs: Any) -> Any:
        kwargs["run_commands"] = commands_allowed()
        options = CorpusOptions(**{field.name: kwargs.pop(field.name) for field in dataclasses.fields(CorpusOptions)})
        return command(*args, options=options, **kwargs)

    return with_options


def print_rejections(rejected: Sequence[Rejection], listed_in: Path | None = None) -> None:
    """Print a count and the first few rejections to standard error; nothing if there are none."""
    if rejected:
        echo(describe_rejections(rejected, listed_in), err=True)
