"""Finding the manifests to train on: one split of a dataset, or the corpora that a mixture's YAML file lists."""

import dataclasses
from pathlib import Path
from typing import Any

from lhotse_ext.config import check_keys, load_yaml
from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path
from lhotse_ext.store.folder import find_parts
from lhotse_ext.store.parts import SIDES, is_training, paired_parts
from lhotse_samplers import Mixture


def find_split(path: Path, split: str | None = None) -> tuple[Path, ...]:
    """Return the manifest of one split of the dataset at ``path``, or its two manifests if it holds pairs.

    :param split: by default the only split, or else the one for training.
    :raises ConfigError: there is no such split, or it is not clear which is meant.
    """
    parts = find_parts(path)
    splits: dict[str, tuple[Path, ...]] = {name: (manifest,) for name, manifest in parts.items()}
    for source, target in paired_parts(parts):
        del splits[source], splits[target]
        splits.setdefault(source.removesuffix(SIDES[0]).removesuffix("_"), (parts[source], parts[target]))
    if split is None:
        split = default_split(list(splits))
    if split is None or split not in splits:
        manifests = ", ".join(manifest.name for manifest in parts.values())
        problem = "has several splits" if split is None else f"has no split {split!r}"
        raise ConfigError(f"{path} {problem}: it holds {manifests}. Give the manifest to use.")
    return splits[split]


def default_split(names: list[str]) -> str | None:
    """Return the split to train on among these, or None if that is not clear."""
    for usual in ("train", ""):
        if usual in names:
            return usual
    candidates = [name for name in names if is_training(name)] or names
    return candidates[0] if len(candidates) == 1 else None


def is_mixture_file(path: Path) -> bool:
    """Whether ``path`` is a YAML file of settings. Lhotse's YAML manifests are lists."""
    if path.suffix.lower() not in (".yaml", ".yml") or not path.is_file():
        return False
    with path.open("rb") as file:
        return not file.read(2).startswith((b"- ", b"[]"))


def read_mixture(path: str | Path) -> Mixture:
    """Read a :class:`~lhotse_samplers.Mixture` from a YAML file whose keys are its arguments.

    A corpus is a manifest, a dataset's folder or a list ``[source, target]``. Relative paths start at the file.

    :raises ConfigError: the file, a weight or a corpus's path is wrong.
    """
    path = user_path(path)
    values = load_yaml(path)
    check_keys(values, [field.name for field in dataclasses.fields(Mixture)], str(path))
    corpora = values.pop("corpora", None)
    if not isinstance(corpora, dict):
        raise ConfigError(f"{path}: under 'corpora', give a line such as 'books: data/books' for each corpus.")
    # YAML reads a name such as 2024 as a number.
    manifests = {str(name): _manifests(entry, path, name) for name, entry in corpora.items()}
    if isinstance(values.get("weights"), dict):
        values["weights"] = {str(name): weight for name, weight in values["weights"].items()}
    try:
        return Mixture(manifests, **{key: value for key, value in values.items() if value is not None})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _manifests(entry: Any, file: Path, name: Any) -> Path | tuple[Path, Path]:
    texts = entry if isinstance(entry, list) else [entry]
    if len(texts) not in (1, 2) or not all(isinstance(text, str) and text for text in texts):
        raise ConfigError(
            f"{file}: the corpus {name!r} must be a path, or [source, target] for pairs, but is {entry!r}. "
            "Weights go under a key of their own, 'weights'."
        )
    try:
        found = [manifest for text in texts for manifest in find_split(file.parent / user_path(text))]
    except ConfigError as error:
        raise ConfigError(f"{file}, corpus {name!r}: {error}") from None
    if len(found) > 2:
        raise ConfigError(f"{file}: a side of the corpus {name!r} holds pairs itself. Give that folder alone.")
    return found[0] if len(found) == 1 else (found[0], found[1])
