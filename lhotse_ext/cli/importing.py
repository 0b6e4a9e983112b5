"""``lhotse-ext import``."""

from pathlib import Path

import click

from lhotse_ext.cli.cut_arguments import OUTPUT_FOLDER
from lhotse_ext.exchange.speech_to_speech_import import import_speech_to_speech


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("output_dir", type=OUTPUT_FOLDER)
def import_(files: tuple[Path, ...], output_dir: Path) -> None:
    """Turn speech-to-speech .pt lists into a pair of CutSets.

    OUTPUT_DIR gets cuts_source.jsonl.gz (the questions), cuts_target.jsonl.gz (the answers), rejected.jsonl and
    the arrays. `export speech-to-speech` gives the same items back.
    """
    click.echo(import_speech_to_speech(files, output_dir))
