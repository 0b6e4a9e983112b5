"""``lhotse-ext extract`` with the extractors that its options stand for, and ``lhotse-ext relocate``."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from lhotse import FeatureExtractor

from lhotse_ext.cli.corpus_options import CORPUS, corpus_options
from lhotse_ext.cli.launch_options import dask_client, launch_options
from lhotse_ext.config import load_yaml
from lhotse_ext.corpora import CorpusOptions
from lhotse_ext.corpora.preparing import staged_corpus
from lhotse_ext.errors import ConfigError
from lhotse_ext.extraction.api import Options, launch
from lhotse_ext.extractors.registry import make_extractor
from lhotse_ext.files import user_path
from lhotse_ext.store.relocation import relocate_manifests
from lhotse_ext.terminal import echo

#: The extractors that have a flag of their own, which adds a field of the same name.
_FLAGS = {
    "whisper": "Whisper's encoder states",
    "snac": "SNAC codes",
    "mimi": "Mimi codes",
    "s3": "Chatterbox's speech tokens",
    "speaker": "Chatterbox's speaker embedding",
}
_OPTIONS = [
    *(
        click.option(f"--{name}", metavar="MODEL", help=f"Add the field '{name}', {content}, from a hub name or path.")
        for name, content in _FLAGS.items()
    ),
    click.option(
        "-f",
        "--config",
        "configs",
        multiple=True,
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A YAML file of field names, each with its extractor's settings. Repeatable: a later file "
        "overrides an earlier one's settings, and the other options override both.",
    ),
    click.option("--window", metavar="NAME", help="Whisper's: full, or thin, which is faster.  [default: full]"),
    click.option(
        "--precision",
        metavar="NAME",
        help="Whisper's: auto, float32, float16, bfloat16, or int16, which is the fastest on a CPU.  "
        "[default: auto, which is float16 on a GPU]",
    ),
    click.option("-d", "--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.  [default: auto]"),
]


def extractor_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to a command, which gets their result as ``extractors``: an extractor for each field."""

    @functools.wraps(command)
    def with_extractors(configs: Sequence[Path], device: str | None, **others: Any) -> None:
        models = {name: others.pop(name) for name in _FLAGS}
        whisper = {name: value for name in ("window", "precision") if (value := others.pop(name)) is not None}
        command(extractors=_extractors(configs, models, whisper, device), **others)

    for option in reversed(_OPTIONS):
        with_extractors = option(with_extractors)
    return with_extractors


def _extractors(
    configs: Sequence[Path], models: dict[str, str | None], whisper: dict[str, str], device: str | None
) -> dict[str, FeatureExtractor]:
    fields: dict[str, dict[str, Any]] = {}
    files: dict[str, list[str]] = {}
    for config in configs:
        for field, settings in _read_config(config).items():
            files.setdefault(field, []).append(str(config))
            if "feature_type" in settings and fields.get(field, settings) != settings:
                raise ConfigError(f"{' and '.join(files[field])} both define the field {field!r}. Give each its own.")
            fields.setdefault(field, {}).update(settings)
    for field, model in models.items():
        if model is not None:
            fields.setdefault(field, {})["model"] = model
    if not fields:
        raise click.UsageError(
            "Name at least one field: --whisper MODEL, --snac MODEL, another such flag or -f CONFIG.yaml."
        )
    names = {field: str(settings.pop("feature_type", field)) for field, settings in fields.items()}
    if whisper and "whisper" not in names.values():
        raise click.UsageError(f"--{next(iter(whisper))} is a setting of Whisper, but no field is Whisper's.")
    extractors = {}
    for field, name in names.items():
        settings = fields[field] | whisper if name == "whisper" else fields[field]
        where = f"{' and '.join(files[field])}, field {field!r}" if field in files else f"--{field}"
        extractors[field] = make_extractor(name, settings, where, device)
    return extractors


def _read_config(path: Path) -> dict[str, dict[str, Any]]:
    """Each field's settings."""
    content = load_yaml(path)
    if "feature_type" in content:  # The file holds one extractor, as its to_yaml() writes it.
        return {str(content["feature_type"]).replace("-", "_"): content}
    for field, settings in content.items():
        if not isinstance(settings, dict | None):
            raise ConfigError(
                f"{path}: the top level names fields, so {field!r} must hold an extractor's settings, as in "
                f"`whisper: {{model: openai/whisper-tiny}}`, not {settings!r}."
            )
    return {field: settings or {} for field, settings in content.items()}


@click.command()
@click.argument("cuts", type=CORPUS)
@click.argument("output_dir", type=click.Path(file_okay=False, path_type=Path))
@extractor_options
@click.option(
    "-b",
    "--batch-duration",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="The most audio in one batch.  [default: by the measured speed, up to 600]",
)
@click.option("--overwrite", is_flag=True, help="Replace fields that were made with other weights or settings.")
@click.option("--remove-unused", is_flag=True, help="Afterwards, delete the shards that no cut uses any more.")
@launch_options
@corpus_options
def extract(
    cuts: Path,
    output_dir: Path,
    extractors: dict[str, Any],
    scheduler: str | None,
    options: CorpusOptions,
    **others: Any,
) -> None:
    """Add Whisper embeddings, codec codes or other fields to cuts.

    CUTS is a cut manifest, a Shar folder, or any corpus that `prepare` reads. OUTPUT_DIR gets cuts.jsonl.gz (or
    cuts_<part>.jsonl.gz), rejected.jsonl and the arrays. Run it again to compute only what is missing. Under
    torchrun or srun, the ranks share the work.
    """
    output_dir, how = user_path(output_dir), Options(**others)
    how.find_rank()  # A wrong rank is refused before a large corpus is read.
    with dask_client(scheduler) as client, staged_corpus(cuts, options, output_dir) as corpus:
        summary = launch(corpus.parts, extractors, output_dir, replace(how, executor=client), corpus.rejected)
    echo(summary)


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
def relocate(folder: Path) -> None:
    """Mend the manifests of a folder that was moved or copied.

    Manifests hold absolute paths. This points those in FOLDER, and in the folders within it, at the files that
    moved with them, and says how many recordings are missing. FOLDER may also be one manifest.
    """
    for result in relocate_manifests(folder):
        echo(result)
