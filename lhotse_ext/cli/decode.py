"""``lhotse-ext decode``."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import click

from lhotse_ext.cli.cut_arguments import EXISTING, OUTPUT_FOLDER, read_spoken_parts
from lhotse_ext.errors import ConfigError
from lhotse_ext.exchange import coded, decoding
from lhotse_ext.exchange.orpheus_files import OrpheusFile
from lhotse_ext.exchange.splits import split_files
from lhotse_ext.models.text_tokenizer import TextTokenizer
from lhotse_ext.store.folder import cut_manifests
from lhotse_ext.store.parts import is_training
from lhotse_ext.text.tokens import TokenLayout


@click.command()
@click.argument("source", type=EXISTING)
@click.argument("output_dir", type=OUTPUT_FOLDER)
@click.option("--model", "--snac", metavar="MODEL", help="The codec's weights.  [default: those that made the codes]")
@click.option("--id", "ids", multiple=True, help="Decode only this item. Repeatable.")
@click.option("-n", "--max-samples", type=click.IntRange(min=1), metavar="N", help="Decode only the first N.")
@click.option("--field", help="The cuts' field of codes.  [default: the one that holds codes; of several, snac]")
@click.option("--like", type=EXISTING, metavar="EXPORT", help="The ids have this Orpheus export's layout and codec.")
@click.option("--after-tokenizer", metavar="TOKENIZER", help="The ids follow this vocabulary, and are not Orpheus's.")
@click.option("-d", "--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
def decode(
    source: Path,
    output_dir: Path,
    model: str | None,
    ids: tuple[str, ...],
    max_samples: int | None,
    field: str | None,
    like: Path | None,
    after_tokenizer: str | None,
    device: str,
) -> None:
    """Write a codec's codes as WAV files, to listen to.

    SOURCE is a cut manifest or its folder (of pairs, the answers), what `export orpheus` or `export speech-to-speech`
    wrote, or a .txt file with one sequence of token ids a line, such as a model's output.
    """
    items = _items(source, field, _assumed_meaning(like, after_tokenizer))
    click.echo(decoding.decode(items, output_dir, model, device, ids, max_samples))


def _items(source: Path, field: str | None, assumed: coded.IdMeaning) -> Iterator[coded.Coded]:
    suffix = source.suffix.lower() if source.is_file() else None
    if suffix in (".pt", ".pth"):
        return coded.in_pt_list(source)
    if suffix == ".txt":
        return coded.in_text(source, assumed)
    paths = _parquet_files(source)
    # Beside cut manifests, a Parquet file such as a corpus's table is no export unless it holds a training split.
    if paths and (source.is_file() or is_training(paths[0].name) or not cut_manifests(source)):
        return coded.in_parquet(paths, assumed)
    return coded.in_cuts(chain.from_iterable(read_spoken_parts(source).values()), field)


def _assumed_meaning(like: Path | None, after_tokenizer: str | None) -> coded.IdMeaning:
    """What ids mean where their file does not record it."""
    if like and after_tokenizer:
        raise click.UsageError("--like and --after-tokenizer both give the token layout. Leave one out.")
    if after_tokenizer:
        return coded.IdMeaning(TokenLayout.after(TextTokenizer(after_tokenizer).vocab_size))
    if like is None:
        return coded.IdMeaning()
    paths = _parquet_files(like)
    if not paths or (file := OrpheusFile(paths[0])).layout is None:
        raise ConfigError(f"{like} records no token layout. Give --like what `export orpheus` wrote.")
    return coded.IdMeaning(file.layout, file.codec)


def _parquet_files(path: Path) -> list[Path]:
    if path.is_dir():
        return list(chain.from_iterable(split_files(path).values()))
    return [path] if path.suffix.lower() == ".parquet" else []
