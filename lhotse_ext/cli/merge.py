"""``lhotse-ext merge``."""

from pathlib import Path
from typing import Any, get_args

import click

from lhotse_ext.cli.corpus_options import run_commands_option
from lhotse_ext.reshaping.merging import PartialFields, write_merged
from lhotse_ext.terminal import echo


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.argument("output_dir", type=click.Path(path_type=Path))
@click.option("--with-audio", is_flag=True, help="Copy the audio too, or only the clips if little of it is needed.")
@click.option(
    "--same-speakers",
    is_flag=True,
    help="Equal names of speakers mean one person in all inputs.  [default: only where their clips share a folder]",
)
@click.option(
    "--partial-fields",
    type=click.Choice(get_args(PartialFields)),
    default="refuse",
    show_default=True,
    help="What to do with a field that only some inputs have. After keep, `extract` computes the rest.",
)
@run_commands_option
def merge(inputs: tuple[Path, ...], output_dir: Path, **options: Any) -> None:
    """Copy datasets into one self-contained folder.

    INPUTS are datasets' folders, cut manifests or Shar folders. OUTPUT_DIR gets their cuts and copies of their arrays,
    and nothing is computed again. After moving it, run `relocate`.

    Parts of the same name are joined, and cuts without a split go to train. A cut that is given twice is kept once,
    and ids that collide get the number of their input. Fields from different models are refused. Damaged cuts, and
    training cuts whose recording is held out, are listed in rejected.jsonl. Run it again to go on after a kill.
    """
    echo(write_merged(inputs, output_dir, progress=True, **options))
