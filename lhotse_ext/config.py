"""Settings as ``key: value``, with their keys and value types checked against a dataclass."""

import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path
from lhotse_ext.yaml_files import read_yaml

Config = TypeVar("Config")

_TRUTH = {"yes": True, "on": True, "no": False, "off": False}
_KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    Path: "a path",
    type(None): "null",
}


def load_yaml(path: str | Path) -> dict[str, Any]:
    """Read a YAML file of ``key: value`` settings. An empty file gives an empty dict.

    :raises ConfigError: if :func:`read_yaml` refuses the file, or it holds something else.
    """
    values = read_yaml(path)
    if values is not None and not isinstance(values, dict):
        raise ConfigError(f"{path}: expected lines of 'key: value', but found {_show(values)}.")
    return values or {}


def check_keys(values: Iterable[Any], allowed: Iterable[str], where: str) -> None:
    """Refuse a key of ``values`` that is not in ``allowed``, naming the nearest one that is.

    :param where: the place to name in the message, such as ``"config.yaml, whisper"``.
    """
    valid = list(allowed)
    for key in values:
        if key not in valid:
            nearest = difflib.get_close_matches(str(key).lower(), valid, n=1, cutoff=0.4)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ConfigError(f"{where}: unknown key {key!r}.{hint} Valid keys: {', '.join(valid)}.")


def from_mapping(cls: type[Config], values: Mapping[str, Any], where: str) -> Config:
    """Build the dataclass ``cls`` from ``values``, checking the keys and the type of each value.

    ``msgspec.convert`` checks each value, and converts a text that spells a wanted number or truth value. It is not
    given the whole dataclass, because it would pass over a misspelt key.

    :param where: the place to name in messages.
    """
    if not isinstance(values, Mapping):
        raise ConfigError(f"{where}: expected lines of 'key: value', but found {_show(values)}.")
    fields = [field for field in dataclasses.fields(typing.cast(Any, cls)) if field.init]
    check_keys(values, [field.name for field in fields], where)
    for field in fields:
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise ConfigError(f"{where}: the key {field.name!r} is missing. Add it.")
    hints = typing.get_type_hints(cls)
    checked = {key: _convert(value, hints[key], f"{where}: {key}") for key, value in values.items()}
    try:
        return cls(**checked)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _convert(value: Any, hint: Any, where: str) -> Any:
    """``value`` as the first type in ``hint`` that it fits."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = typing.get_args(hint) if is_union else (hint,)
    if type(value) in kinds and not _is_nan(value):
        return value
    for kind in kinds:
        if dataclasses.is_dataclass(kind):
            return from_mapping(typing.cast(type, kind), value, where)
        if kind in (str, Path) and isinstance(value, str | Path):
            return user_path(value) if kind is Path else str(value)
        for spelling in _spellings(value):
            with suppress(msgspec.ValidationError):
                if not _is_nan(converted := msgspec.convert(spelling, kind, strict=False)):
                    return converted
    wanted = " or ".join(map(_describe, kinds))
    remedy = " Put it in quotes." if str in kinds and isinstance(value, int | float) else ""
    raise ConfigError(f"{where} must be {wanted}, but is {_show(value)}.{remedy}")


def _spellings(value: Any) -> Iterator[Any]:
    """The value, and then what a text such as ``Fit``, ``yes`` or ``010`` means. msgspec knows only JSON's forms."""
    yield value
    if isinstance(value, str):
        text = value.strip().lower()
        yield _TRUTH.get(text, text)
        with suppress(ValueError):
            yield float(text)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return " or ".join(map(repr, typing.get_args(kind)))
    return _KINDS.get(kind, str(kind))


def _show(value: Any) -> str:
    text = "empty" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
