"""``lhotse-ext split``."""

from pathlib import Path
from typing import Any, get_args

import click

from lhotse_ext.cli.corpus_options import print_rejections
from lhotse_ext.cli.cut_arguments import EXISTING, OUTPUT_FOLDER
from lhotse_ext.reshaping import splitting
from lhotse_ext.reshaping.holding_out import By
from lhotse_ext.store.folder import rejections_path
from lhotse_ext.terminal import echo, length_of_time

_REASONS = {
    "the questions' speakers": " The answers have too few voices for that.",
    "recordings": " Too few speakers are named and separate for these sizes, so a voice may be in several parts.",
}


@click.command()
@click.argument("dataset", type=EXISTING)
@click.argument("output_dir", type=OUTPUT_FOLDER)
@click.option("--dev", metavar="SIZE", help="What to hold out for validation: 5%, 2h, 30min or a number of samples.")
@click.option("--test", metavar="SIZE", help="What to hold out for testing.")
@click.option(
    "--by",
    type=click.Choice(get_args(By)),
    help="What to keep apart, even if the sizes are missed. [default: speakers if there are enough, else recordings]",
)
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same parts.")
@click.option("--overwrite", is_flag=True, help="Replace manifests in OUTPUT_DIR that hold other cuts.")
def split(dataset: Path, output_dir: Path, **options: Any) -> None:
    """Hold out parts for validation and testing.

    DATASET is a folder of cuts or one manifest, before or after extraction. OUTPUT_DIR gets cuts_train.jsonl.gz,
    cuts_dev.jsonl.gz and cuts_test.jsonl.gz, which point at the same audio and arrays. A share is one of the hours.

    Speakers are kept apart if each part then comes within a factor of 1.5 of its size. Otherwise recordings are, if
    each new part gets at least half of its size, and train two thirds. Pairs and copies of a recording always stay
    together. Parts that DATASET has already are kept, and only its training data is drawn from.
    """
    result = splitting.split(dataset, output_dir, **options)
    total = sum(seconds for _, seconds in result.sizes.values())
    for part, (count, seconds) in result.sizes.items():
        amount = f"{count:,} cut{'s' * (count != 1)}, {length_of_time(seconds)}, {seconds / total:.1%}"
        echo(f"{result.manifests[part]}: {amount}")
    echo(f"Kept {result.kept_apart} apart.{'' if options['by'] else _REASONS.get(result.kept_apart, '')}")
    print_rejections(result.rejected, rejections_path(output_dir))
