"""``lhotse-ext decode``."""

from pathlib import Path

import click

from lhotse_ext.cli.cut_arguments import EXISTING, read_part
from lhotse_ext.exchange import decoding
from lhotse_ext.models.text_tokenizer import TextTokenizer
from lhotse_ext.text.tokens import TokenLayout


@click.command()
@click.argument("source", type=EXISTING)
@click.argument("output_dir", type=click.Path(file_okay=False, path_type=Path))
@click.option("--snac", metavar="MODEL", help="[default: the model that made the codes, or else the 24 kHz one]")
@click.option("--id", "ids", multiple=True, help="Decode only this item. Repeatable.")
@click.option("-n", "--max-samples", type=click.IntRange(min=1), metavar="N", help="Decode only the first N.")
@click.option("--field", default="snac", show_default=True, help="The cuts' field that holds the codes.")
@click.option("--after-tokenizer", metavar="TOKENIZER", help="The ids follow this vocabulary, and are not Orpheus's.")
@click.option("-d", "--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
def decode(
    source: Path,
    output_dir: Path,
    snac: str | None,
    ids: tuple[str, ...],
    max_samples: int | None,
    field: str,
    after_tokenizer: str | None,
    device: str,
) -> None:
    """Write SNAC codes as WAV files, to listen to.

    SOURCE is a cut manifest or its folder (of pairs, the answers), an exported .parquet or .pt file, or a .txt
    file with one sequence of token ids a line, such as a model's output.
    """
    layout = TokenLayout.after(TextTokenizer(after_tokenizer).vocab_size) if after_tokenizer else None
    source = source / "train.parquet" if (source / "train.parquet").is_file() else source
    match source.suffix.lower() if source.is_file() else None:
        case ".parquet":
            items = decoding.in_parquet(source, layout)
        case ".pt" | ".pth":
            items = decoding.in_pt_list(source)
        case ".txt":
            items = decoding.in_text(source, layout)
        case _:
            items = decoding.in_cuts(read_part(source, "target"), field)
    click.echo(decoding.decode(items, output_dir, snac, device, ids, max_samples))
