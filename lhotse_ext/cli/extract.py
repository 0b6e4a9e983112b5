"""``lhotse-ext extract``."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from lhotse_ext.cli.corpus_options import CORPUS, corpus_options
from lhotse_ext.cli.extractor_options import extractor_options
from lhotse_ext.corpora import CorpusOptions
from lhotse_ext.corpora.preparing import staged_corpus
from lhotse_ext.errors import ConfigError
from lhotse_ext.extraction.api import launch
from lhotse_ext.extraction.options import Options
from lhotse_ext.extras import require
from lhotse_ext.files import user_path


@click.command()
@click.argument("cuts", type=CORPUS)
@click.argument("output_dir", type=click.Path(file_okay=False, path_type=Path))
@extractor_options
@click.option(
    "-j",
    "--num-jobs",
    type=click.IntRange(min=1),
    default=1,
    help="Worker processes, spread over the GPUs. One process already uses all the cores.",
)
@click.option(
    "-b",
    "--batch-duration",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="The most audio in one batch.  [default: by the measured speed, up to 600]",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
@click.option("--overwrite", is_flag=True, help="Replace fields that were made with other weights or settings.")
@click.option("--remove-unused", is_flag=True, help="Afterwards, delete the shards that no cut uses any more.")
@click.option(
    "--rank",
    type=click.IntRange(min=0),
    help="This launch's place among --world-size, from 0.  [default: from torchrun or srun]",
)
@click.option(
    "--world-size",
    type=click.IntRange(min=1),
    help="How many launches share the work; 1 does it all here.  [default: from torchrun or srun]",
)
@corpus_options
def extract(
    cuts: Path,
    output_dir: Path,
    extractors: dict[str, Any],
    scheduler: str | None,
    options: CorpusOptions,
    **launch_options: Any,
) -> None:
    """Add Whisper embeddings, codec codes or other fields to cuts.

    CUTS is a cut manifest, a Shar folder, or any corpus that `prepare` reads. OUTPUT_DIR gets cuts.jsonl.gz (or
    cuts_<part>.jsonl.gz), rejected.jsonl and the arrays. Run it again to compute only what is missing. Under
    torchrun or srun, the ranks share the work.
    """
    output_dir, how = user_path(output_dir), Options(**launch_options)
    how.find_rank()  # A wrong rank is refused before a large corpus is read.
    with _dask_client(scheduler) as client, staged_corpus(cuts, options, output_dir) as corpus:
        summary = launch(corpus.parts, extractors, output_dir, replace(how, executor=client), corpus.rejected)
    click.echo(summary)


@contextmanager
def _dask_client(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    distributed = require("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot reach a Dask scheduler at {address}: {error}. Check the address.") from error
    with client:
        yield client
