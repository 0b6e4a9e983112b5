"""The options of ``extract`` that say which fields to compute, and the extractors that they stand for."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from lhotse import FeatureExtractor

from lhotse_ext.config import load_yaml
from lhotse_ext.errors import ConfigError
from lhotse_ext.extractors.registry import make_extractor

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
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A YAML file of field names, each with its extractor's settings. The other options override it.",
    ),
    click.option("-d", "--device", metavar="DEVICE", help="auto, cpu, cuda or cuda:N.  [default: auto]"),
]


def extractor_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to a command, which gets their result as ``extractors``: an extractor for each field."""

    @functools.wraps(command)
    def with_extractors(config: Path | None, device: str | None, **others: Any) -> None:
        models = {name: others.pop(name) for name in _FLAGS}
        command(extractors=_extractors(config, models, device), **others)

    for option in reversed(_OPTIONS):
        with_extractors = option(with_extractors)
    return with_extractors


def _extractors(config: Path | None, models: dict[str, str | None], device: str | None) -> dict[str, FeatureExtractor]:
    fields = _read_config(config) if config else {}
    for field, model in models.items():
        if model is not None:
            fields.setdefault(field, {})["model"] = model
    if not fields:
        raise click.UsageError(
            "Name at least one field: --whisper MODEL, --snac MODEL, another such flag or -f CONFIG.yaml."
        )
    extractors = {}
    for field, settings in fields.items():
        where = f"{config}, field {field!r}" if config else f"--{field}"
        name = str(settings.pop("feature_type", field))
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
    # Each field gets a copy, because a YAML alias makes two fields share one dict.
    return {field: dict(settings or {}) for field, settings in content.items()}
