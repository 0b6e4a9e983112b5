"""What a record of keys and values, such as a JSON object, says about one clip."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lhotse_ext.corpora.entries import Clip
from lhotse_ext.corpora.lines import is_undecoded, tidy
from lhotse_ext.corpora.names import ROLES, fold, meaning_of
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.errors import ConfigError, DataError

_LABELS = ("text", "speaker", "language", "gender")


def describe_clip(clip: Clip, record: Mapping[str, Any], options: CorpusOptions) -> None:
    """Fill in the clip's text, speaker, language and gender where they are unset, and keep the other values on it.

    :raises DataError: if one of those four is a list, or holds stray bytes.
    """
    values = flatten(record)
    for role in _LABELS:
        for key in _keys_for(role, tuple(values), options.columns.get(role, "")):
            if isinstance(values[key], list):
                raise DataError(f"{key!r} holds a list. Give it a single value.")
            if getattr(clip, role) is None and (label := as_text(values[key])):
                if is_undecoded(label):
                    raise DataError(f"{key!r} has bytes that do not fit the encoding. Retype it, or pass --encoding.")
                setattr(clip, role, label)
                del values[key]
    clip.custom |= kept_values(values)


def kept_values(record: Mapping[str, Any]) -> dict[str, Any]:
    """The values of ``record`` to keep on its cut: those that are filled and that JSON can hold.

    A key that is the very name of a role is left out. The cut has its own ``duration``, and ``speaker`` is a field.
    """
    return {key: value for key, value in flatten(record).items() if key not in ROLES and is_storable(value)}


def flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    """``record`` with each nested key spelled out, as in ``audio.path``."""
    if dict not in map(type, record.values()):
        return dict(record)
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": member for name, member in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def as_text(value: Any) -> str:
    """A single value as a table's cell would hold it. Null, NaN, lists and bytes give an empty one."""
    if isinstance(value, str):
        return tidy(value)
    if isinstance(value, bool):
        return json.dumps(value)
    if (isinstance(value, float) and math.isfinite(value)) or isinstance(value, int):
        return str(value)
    return ""


@lru_cache(256)
def _keys_for(role: str, keys: tuple[str, ...], chosen: str | int | None) -> list[str]:
    """The keys that may hold a role, best first. ``chosen`` is the user's choice, or empty if there is none."""
    if isinstance(chosen, int):
        raise ConfigError(f"--column {role}={chosen}: this corpus has keys, not numbered columns. Give a name.")
    if chosen != "":
        return [key for key in keys if chosen and fold(key) == fold(chosen)]
    ranks = {key: meaning[1] for key in keys if (meaning := meaning_of(key)) and meaning[0] == role}
    return sorted(ranks, key=ranks.__getitem__)


def is_storable(value: Any) -> bool:
    """Whether a value is filled, and JSON can hold it."""
    if isinstance(value, str):
        return bool(value) and not is_undecoded(value)
    if isinstance(value, int | float):
        return isinstance(value, int) or math.isfinite(value)
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return value is not None
