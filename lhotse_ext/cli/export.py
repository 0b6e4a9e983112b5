"""``lhotse-ext export``."""

import re
from pathlib import Path
from typing import Any

import click

from lhotse_ext.cli.cut_arguments import EXISTING, read_part
from lhotse_ext.cli.export_chatterbox import chatterbox
from lhotse_ext.datasets.orpheus import DEFAULT_TOKENIZER, OrpheusDataset
from lhotse_ext.exchange.orpheus import export_orpheus
from lhotse_ext.exchange.speech_to_speech_export import export_speech_to_speech
from lhotse_ext.store.folder import manifest_path

_TOKENIZER = "A hub name, a tokenizer.json or its folder."


@click.group(commands=[chatterbox])
def export() -> None:
    """Write cuts in another trainer's format."""


@export.command()
@click.argument("cuts", type=EXISTING)
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--tokenizer", default=DEFAULT_TOKENIZER, show_default=True, help=_TOKENIZER)
@click.option(
    "--layout",
    type=click.Choice(["orpheus", "after_tokenizer"]),
    default="orpheus",
    show_default=True,
    help="Orpheus's ids, or markers and audio after the tokenizer's own vocabulary.",
)
@click.option("--speaker-prefix", is_flag=True, help="Write the text as 'speaker: transcript'.")
@click.option("--mask-prompt", is_flag=True, help="Set the prompt's labels to -100.")
@click.option("--remove-repeated-frames", is_flag=True, help="Drop frames whose slot 0 repeats. This loses audio.")
@click.option("--max-length", type=click.IntRange(min=1), metavar="N", help="Leave out sequences of more ids.")
def orpheus(cuts: Path, output: Path, **options: Any) -> None:
    """Text and SNAC codes as Orpheus's token sequences, in Parquet.

    OUTPUT is a .parquet file, or a folder that datasets.load_dataset(OUTPUT) then opens.
    """
    click.echo(export_orpheus(read_part(cuts), OrpheusDataset(**options), output))


def _bytes(context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])(I?))?B?", value.strip().upper())
    count = size and int(float(size[1]) * (1024 if size[3] else 1000) ** " KMGT".index(size[2] or " "))
    if not count:
        raise click.BadParameter(f"{value!r} is not a size such as 500MB or 2GiB.")
    return count


@export.command("speech-to-speech")
@click.argument("cuts", type=EXISTING)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--target-cuts", type=EXISTING, help="The answers, unless CUTS is a folder that has both sides.")
@click.option("--tokenizer", help=f"{_TOKENIZER}  [default: write the stored tokens, if any]")
@click.option("--max-size", callback=_bytes, metavar="SIZE", help="Split into files of at most this, such as 2GB.")
def speech_to_speech(
    cuts: Path, output: Path, target_cuts: Path | None, tokenizer: str | None, max_size: int | None
) -> None:
    """Questions' embeddings and answers' codes as a .pt list of dicts.

    CUTS is the questions' manifest, or a folder with cuts_source.jsonl.gz and cuts_target.jsonl.gz.
    """
    if target_cuts is None and not manifest_path(cuts, "target").is_file():
        raise click.UsageError("Name the answers with --target-cuts, or give a folder that has both sides.")
    questions, answers = read_part(cuts, "source"), read_part(target_cuts or cuts, "target")
    click.echo(export_speech_to_speech(questions, answers, output, tokenizer=tokenizer, max_bytes=max_size))
