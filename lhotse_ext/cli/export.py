"""``lhotse-ext export``."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import click
from lhotse.cut import Cut

from lhotse_ext.cli.cut_arguments import EXISTING, OUTPUT, OUTPUT_FILE, read_part, read_spoken_parts
from lhotse_ext.cli.export_chatterbox import chatterbox
from lhotse_ext.datasets.codes import find_codes_field
from lhotse_ext.datasets.orpheus import DEFAULT_TOKENIZER, OrpheusDataset
from lhotse_ext.exchange.orpheus import export_orpheus
from lhotse_ext.exchange.speech_to_speech_export import export_speech_to_speech
from lhotse_ext.store.folder import cut_manifests
from lhotse_ext.store.parts import paired_parts

_TOKENIZER = "A hub name, a tokenizer.json or its folder."
_FIELD = "The field of codes.  [default: the one that holds codes; of several, snac]"
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}  # The power of 1000, or with an "i" of 1024.
_PEEKED_CUTS = 1000


@click.group(commands=[chatterbox])
def export() -> None:
    """Write cuts in another trainer's format."""


def _bytes(context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    if size := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])(I?))?B?", value.strip().upper()):
        number, unit, binary = size.groups("")
        if count := int(float(number) * (1024 if binary else 1000) ** _UNITS[unit]):
            return count
    raise click.BadParameter(f"{value!r} is not a size such as 500MB or 2GiB.")


@export.command()
@click.argument("cuts", type=EXISTING)
@click.argument("output", type=OUTPUT)
@click.option("--tokenizer", default=DEFAULT_TOKENIZER, show_default=True, help=_TOKENIZER)
@click.option(
    "--layout",
    type=click.Choice(["orpheus", "after_tokenizer"]),
    help="Orpheus's ids, or markers and audio after the tokenizer's own vocabulary.  [default: orpheus for the codes "
    "of SNAC at 24 kHz, else after_tokenizer]",
)
@click.option("--speaker-prefix", is_flag=True, help="Write the text as 'speaker: transcript'.")
@click.option("--mask-prompt", is_flag=True, help="Set the prompt's labels to -100.")
@click.option("--remove-repeated-frames", is_flag=True, help="Drop frames whose slot 0 repeats. This loses audio.")
@click.option("--max-length", type=click.IntRange(min=1), metavar="N", help="Leave out sequences of more ids.")
@click.option("--field", help=_FIELD)
@click.option("--split", metavar="NAME", help="What to call a single part.  [default: its own name, or else train]")
@click.option("--max-size", callback=_bytes, metavar="SIZE", help="The size of the largest shard.  [default: 500MB]")
@click.option("--overwrite", is_flag=True, help="Replace a split even if it holds other clips.")
def orpheus(
    cuts: Path,
    output: Path,
    field: str | None,
    split: str | None,
    max_size: int | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Text and a codec's codes as Orpheus's token sequences, in Parquet.

    CUTS is a manifest, or a folder whose parts become the splits. OUTPUT is a folder that
    datasets.load_dataset(OUTPUT) then opens, or for one part a .parquet file.
    """
    splits = read_spoken_parts(cuts)
    if split is not None:
        if len(splits) > 1:
            raise click.UsageError(f"--split names one part, but {cuts} has {len(splits)}. Give one's manifest.")
        splits = {split: next(iter(splits.values()))}
    if field is None:
        first = next(iter(splits))
        field, splits[first] = _with_codes_field(splits[first])
    dataset = OrpheusDataset(field=field, **options)
    click.echo(export_orpheus(splits, dataset, output, max_bytes=max_size, overwrite=overwrite))


@export.command("speech-to-speech")
@click.argument("cuts", type=EXISTING)
@click.argument("output", type=OUTPUT_FILE)
@click.option("--target-cuts", type=EXISTING, help="The answers, unless CUTS is a folder that has both sides.")
@click.option("--tokenizer", help=f"{_TOKENIZER}  [default: write the stored tokens, if any]")
@click.option("--max-size", callback=_bytes, metavar="SIZE", help="Split into files of at most this, such as 2GB.")
@click.option("--field", help=_FIELD)
def speech_to_speech(
    cuts: Path, output: Path, target_cuts: Path | None, tokenizer: str | None, max_size: int | None, field: str | None
) -> None:
    """Questions' embeddings and answers' codes as a .pt list of dicts.

    CUTS is the questions' manifest, or a folder with the two sides of one split.
    """
    questions, answers = _sides(cuts, target_cuts)
    if field is None:
        field, answers = _with_codes_field(answers)
    click.echo(
        export_speech_to_speech(questions, answers, output, tokenizer=tokenizer, max_bytes=max_size, field=field)
    )


def _sides(cuts: Path, target_cuts: Path | None) -> tuple[Iterator[Cut], Iterator[Cut]]:
    if target_cuts is not None:
        return read_part(cuts, "source"), read_part(target_cuts, "target")
    pairs = paired_parts(cut_manifests(cuts)) if cuts.is_dir() else []
    if len(pairs) != 1:
        raise click.UsageError(
            "Give the questions' manifest and name the answers with --target-cuts, or give a folder that has both "
            "sides of one split."
        )
    source, target = pairs[0]
    return read_part(cuts, source), read_part(cuts, target)


def _with_codes_field(cuts: Iterator[Cut]) -> tuple[str, Iterator[Cut]]:
    """The field of codes on the first cuts, and all the cuts again."""
    first = list(islice(cuts, _PEEKED_CUTS))
    return find_codes_field(first), chain(first, cuts)
