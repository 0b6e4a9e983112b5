"""The splits of an exported dataset: what they may be called, and how their files are named and found."""

import re
from collections.abc import Iterable
from pathlib import Path

from lhotse_ext.errors import ConfigError
from lhotse_ext.store.parts import is_training

_FILE_NAME = re.compile(r"(?P<split>\w+)(?:-\d{5,}(?:-of-\d{5,})?)?\.parquet")


def split_names(parts: Iterable[str]) -> list[str]:
    """The name of each part as ``datasets`` allows it for a split, so that ``dev-clean`` becomes ``dev_clean``."""
    found: dict[str, str] = {}
    for part in parts:
        split = re.sub(r"\W", "_", part) or "train"
        if split.lower() == "all":
            raise ConfigError('`datasets` keeps the name "all" for every split together. Give this split another.')
        if split in found:
            raise ConfigError(f"The parts {found[split]!r} and {part!r} would both be the split {split!r}. Rename one.")
        found[split] = part
    return list(found)


def shard_name(split: str, number: int, count: int | None = None) -> str:
    """The name of a split's file.

    :param count: how many files the split has. It is None while they are being written.
    """
    if count is None:
        return f"{split}-{number:05d}.parquet"
    return f"{split}.parquet" if count == 1 else f"{split}-{number:05d}-of-{count:05d}.parquet"


def split_files(folder: Path) -> dict[str, list[Path]]:
    """The Parquet files in ``folder`` by split, with training data first."""
    splits: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*.parquet"), key=lambda path: (not is_training(path.name), path.name)):
        if (name := _FILE_NAME.fullmatch(path.name)) and path.is_file():
            splits.setdefault(name["split"], []).append(path)
    return splits
