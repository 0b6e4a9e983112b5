"""``lhotse-ext extract``."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from lhotse_ext.cli.corpus_options import corpus_options
from lhotse_ext.config import check_keys, from_mapping, load_yaml
from lhotse_ext.corpora import CorpusOptions, read_corpus
from lhotse_ext.errors import ConfigError
from lhotse_ext.extraction.api import launch
from lhotse_ext.extractors import ModelExtractor, S3Extractor, SnacExtractor, SpeakerExtractor, WhisperExtractor
from lhotse_ext.extras import require

_EXTRACTORS: dict[str, type[ModelExtractor]] = {
    each.name: each for each in (WhisperExtractor, SnacExtractor, S3Extractor, SpeakerExtractor)
}
_Settings = dict[str, dict[str, Any]]


@click.command()
@click.argument("cuts", type=click.Path(exists=True, path_type=Path))
@click.argument("output_dir", type=click.Path(file_okay=False, path_type=Path))
@click.option("--whisper", metavar="MODEL", help="Add the field 'whisper': a hub name, a folder or a .pt file.")
@click.option("--snac", metavar="MODEL", help="Add the field 'snac': a hub name or a folder.")
@click.option("--s3", metavar="MODEL", help="Add the field 's3', Chatterbox's speech tokens.")
@click.option("--speaker", metavar="MODEL", help="Add the field 'speaker', Chatterbox's speaker embedding.")
@click.option(
    "-f",
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A YAML file of field names, each with its extractor's settings. The other options override it.",
)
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
@click.option("-d", "--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.  [default: auto]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
@click.option("--overwrite", is_flag=True, help="Replace fields that were made with other weights or settings.")
@corpus_options
def extract(
    cuts: Path,
    output_dir: Path,
    whisper: str | None,
    snac: str | None,
    s3: str | None,
    speaker: str | None,
    config: Path | None,
    num_jobs: int,
    batch_duration: float | None,
    device: str | None,
    scheduler: str | None,
    overwrite: bool,
    options: CorpusOptions,
) -> None:
    """Add Whisper embeddings and SNAC codes to cuts.

    CUTS is a cut manifest, a Shar folder, or any corpus that `prepare` reads. OUTPUT_DIR gets cuts.jsonl.gz (or
    cuts_<part>.jsonl.gz), rejected.jsonl and the arrays. Run it again to compute only what is missing. Under
    torchrun or srun, the ranks share the work.
    """
    settings = _read_config(config) if config else {}
    for field, model in {"whisper": whisper, "snac": snac, "s3": s3, "speaker": speaker}.items():
        if model is not None:
            settings.setdefault(field, {})["model"] = model
    if not settings:
        raise click.UsageError(
            "Name at least one field: --whisper MODEL, --snac MODEL, another such flag or -f CONFIG.yaml."
        )
    overrides = {} if device is None else {"device": device}
    extractors = {field: _extractor(field, values | overrides, config) for field, values in settings.items()}

    corpus = read_corpus(cuts, options)
    with _dask_client(scheduler) as client:
        summary = launch(
            corpus.parts,
            extractors,
            output_dir,
            batch_duration=batch_duration,
            num_jobs=num_jobs,
            executor=client,
            overwrite=overwrite,
            rejected=corpus.rejected,
        )
    click.echo(summary)


def _read_config(path: Path) -> _Settings:
    content = load_yaml(path)
    if "feature_type" in content:  # One extractor, as its to_yaml() writes it.
        return {str(content["feature_type"]): content}
    for field, values in content.items():
        if not isinstance(values, dict | None):
            raise ConfigError(
                f"{path}: the top level names fields, so {field!r} must hold an extractor's settings, as in "
                f"`whisper: {{model: openai/whisper-tiny}}`, not {values!r}."
            )
    return {field: values or {} for field, values in content.items()}


def _extractor(field: str, values: dict[str, Any], config: Path | None) -> ModelExtractor:
    where = f"{config}, field {field!r}" if config else f"--{field}"
    kind = str(values.pop("feature_type", field))
    check_keys([kind], _EXTRACTORS, f"{where} (a field with a name of its own needs a feature_type)")
    return _EXTRACTORS[kind](from_mapping(_EXTRACTORS[kind].config_type, values, where))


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
