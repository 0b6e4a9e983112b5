"""Settings as ``key: value``, with their keys and value types checked against a dataclass."""

import dataclasses
import difflib
import math
import re
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path
from lhotse_ext.yaml_files import read_yaml

Config = TypeVar("Config")

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", type(None): "null"}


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

    Fields may be ``str``, ``int``, ``float``, ``bool``, ``Path``, a ``Literal``, another dataclass, or a
    union of those and None. Text that spells a wanted number or truth value is converted. Values of fields
    of any other type are passed on unchecked.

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
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = typing.get_args(hint) if is_union else (hint,)
    if type(value) in kinds and value == value:  # NaN is never a setting.
        return value
    wanted = []
    for kind in kinds:
        if typing.get_origin(kind) is Literal:
            for choice in typing.get_args(kind):
                if str(choice).lower() == str(value).strip().lower() and value is not None:
                    return choice
                wanted.append(repr(choice))
        elif dataclasses.is_dataclass(kind):
            return from_mapping(typing.cast(type, kind), value, where)
        elif kind in _KINDS or kind is Path:
            if (converted := _respell(value, kind)) is not None:
                return converted
            wanted.append(_KINDS.get(kind, "a path"))
        else:
            return value
    remedy = " Put it in quotes." if str in kinds and isinstance(value, int | float) else ""
    raise ConfigError(f"{where} must be {' or '.join(wanted)}, but is {_show(value)}.{remedy}")


def _respell(value: Any, kind: type) -> Any:
    """``value`` as a ``kind``, or None if it does not spell one."""
    if kind in (str, Path):
        convert = user_path if kind is Path else str
        return convert(value) if isinstance(value, str | Path) else None
    text = str(value).strip().lower()
    if kind is bool:
        return _TRUTH.get(text)
    if kind is int:
        return int(text.split(".")[0]) if re.fullmatch(r"[-+]?[0-9]{1,100}(\.0*)?", text) else None
    if kind is float and re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", text):
        return number if math.isfinite(number := float(text)) else None
    return None


def _show(value: Any) -> str:
    text = "empty" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
