"""``lhotse-ext segment``."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from lhotse_ext.cli.corpus_options import CORPUS, corpus_options
from lhotse_ext.cli.cut_arguments import OUTPUT_FOLDER
from lhotse_ext.cli.launch_options import dask_client, launch_options
from lhotse_ext.corpora import CorpusOptions
from lhotse_ext.extraction.api import Options
from lhotse_ext.segmentation.api import launch
from lhotse_ext.segmentation.worker import Settings
from lhotse_ext.terminal import echo
from lhotse_ext.transcription import DEFAULT_MODEL


@click.command()
@click.argument("corpus", type=CORPUS)
@click.argument("output_dir", type=OUTPUT_FOLDER)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, metavar="WHISPER", help="A hub name or a path.")
@click.option("--language", help="Such as de, or auto for Whisper to detect it.  [default: the corpus's, or auto]")
@click.option("--min-duration", default=1.0, show_default=True, metavar="SECONDS", help="Of a clip.")
@click.option("--max-duration", default=20.0, show_default=True, metavar="SECONDS", help="Of a clip.")
@click.option("-d", "--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option("--precision", default="auto", show_default=True, help="As for extract.")
@click.option("--overwrite", is_flag=True, help="Replace manifests in OUTPUT_DIR that segment did not write.")
@launch_options
@corpus_options
def segment(corpus: Path, output_dir: Path, scheduler: str | None, options: CorpusOptions, **others: Any) -> None:
    """Divide long recordings into clips with text.

    CORPUS is one audio file, or any corpus that `prepare` reads. A recording's text may be a .txt file or subtitles of
    the same name, or a table's column, and may be a whole book. Only clips that say exactly a stretch of it are kept.
    Without a text, or with `--column text=`, Whisper writes one.

    An .rttm file of the same name, or the subtitles, give the speakers. They are not told apart by their voices.

    OUTPUT_DIR gets cuts.jsonl.gz (or cuts_<part>.jsonl.gz), and rejected.jsonl with the speech that was left out. Run
    it again to do only what is missing. Under torchrun or srun, the ranks share the recordings.
    """
    settings = Settings(**{each.name: others.pop(each.name) for each in fields(Settings)})
    with dask_client(scheduler) as client:
        echo(launch(corpus, output_dir, settings, options, Options(executor=client, **others)))
