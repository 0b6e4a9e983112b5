"""A Hugging Face dataset's card: the YAML at the top of its README, which may map configs and splits to files."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lhotse_ext.errors import ConfigError

_FRONT_MATTER = re.compile(rb"\A(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_MOST_BYTES = 4 << 20
_MOST_PATTERNS = 100_000
_MOST_LISTED = 20

_log = logging.getLogger(__name__)


class Subset(NamedTuple):
    """What the hub calls a config, and its viewer a subset."""

    is_default: bool
    #: Each split with a pattern of its files, from the dataset's folder. The split is empty if the card names none.
    patterns: list[tuple[str, str]]


def read_card(path: Path) -> dict[str, Subset]:
    """The subsets that a README lists, by name. There are none if it is missing or has no such list."""
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        front_matter = _FRONT_MATTER.match(file.read(_MOST_BYTES))
    if not front_matter:
        return {}
    try:
        card = yaml.load(front_matter[1], yaml.BaseLoader)  # All stays text, so that "no" is still Norwegian.
        return _subsets(card.get("configs", [])) if isinstance(card, dict) else {}
    except (yaml.YAMLError, RecursionError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        _log.warning(f"{path}: its YAML is not a dataset card ({cause}), so splits go by the names of the files.")
        return {}


def choose_subset(subsets: dict[str, Subset], name: str | None, corpus: object) -> str:
    """The subset that the user named, or else the only or the default one.

    :raises ConfigError: there is no such subset, or nothing says which one to read.
    """
    defaults = [each for each, subset in subsets.items() if subset.is_default or len(subsets) == 1]
    if name is None and defaults:
        return defaults[0]
    if name is None or name not in subsets:
        raise unknown_subset(list(subsets), name, corpus)
    return name


def unknown_subset(names: list[str], name: str | None, corpus: object) -> ConfigError:
    """The error for a ``--subset`` that is wrong or missing."""
    if not names:
        return ConfigError(f"--subset {name}: {corpus} has no subsets. Leave it out.")
    listed = ", ".join(names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        listed += f" and {len(names) - _MOST_LISTED} more"
    problem = "has several subsets" if name is None else f"has no subset {name!r}"
    return ConfigError(f"{corpus} {problem}. Choose one with --subset NAME: {listed}.")


def _subsets(configs: list[dict[str, Any]]) -> dict[str, Subset]:
    subsets, count = {}, 0
    for config in configs:
        name = _text(config.get("config_name", "default"))
        folder = _text(config.get("data_dir", "")).strip("/")
        patterns = []
        for files in _as_list(config.get("data_files", "**")):
            split, paths = (files.get("split", ""), files["path"]) if isinstance(files, dict) else ("", files)
            patterns += [(_text(split), f"{folder}/{_text(path)}".lstrip("/")) for path in _as_list(paths)]
            if count + len(patterns) > _MOST_PATTERNS:
                raise ValueError(f"it lists over {_MOST_PATTERNS:,} patterns")
        count += len(patterns)
        subsets[name] = Subset(name == "default" or config.get("default") in ("true", "True"), patterns)
    return subsets


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a {type(value).__name__} stands where a name or a path should")
    return value
