"""Reading settings: YAML within limits, then checks of keys and value types against a dataclass."""

import dataclasses
import difflib
import json
import math
import re
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import yaml

from lhotse_ext.errors import ConfigError

MAX_YAML_BYTES = 256 * 1024
MAX_YAML_DEPTH = 32
#: Keys and values, counting what an alias stands for each time that it is used.
MAX_YAML_NODES = 100_000

Config = TypeVar("Config")

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", type(None): "null"}


class _Loader(yaml.SafeLoader):
    """A safe loader with limits, which leaves ``no``, ``010``, ``1:30`` and dates as the text typed."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's own class attribute)

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # Size and height, with aliases expanded.

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        if self._depth > MAX_YAML_DEPTH:
            _refuse(f"nesting is deeper than the limit of {MAX_YAML_DEPTH} levels", mark)
        self._depth += 1
        node = typing.cast(yaml.Node, super().compose_node(parent, index))
        self._depth -= 1
        if not is_alias:
            self._extents[node] = self._measure(node)
        elif node not in self._extents:
            _refuse("an alias refers to the value that contains it", mark)
        size, height = self._extents[node]
        if self._depth + height > MAX_YAML_DEPTH:
            _refuse(f"aliases nest deeper than the limit of {MAX_YAML_DEPTH} levels", mark)
        if size > MAX_YAML_NODES:
            _refuse(f"with aliases expanded, this has more than the limit of {MAX_YAML_NODES:,} values", mark)
        return node

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _check_unique(key for key, _ in node.value)
            children = [child for pair in node.value for child in pair]
        extents = [self._extents[child] for child in children]
        return 1 + sum(size for size, _ in extents), max((1 + height for _, height in extents), default=0)


for _tag, _pattern in {
    "null": r"~|(?i:null)|",
    "bool": r"(?i:true|false)",
    "int": r"[-+]?(0|[1-9][0-9_]{0,99})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def _refuse(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_unique(keys: Iterable[yaml.Node]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        if not isinstance(key, yaml.ScalarNode):
            _refuse("a key must be a plain name", key.start_mark)
        if key.value in lines:
            _refuse(f"the key {key.value!r} is already set on line {lines[key.value]}", key.start_mark)
        lines[key.value] = key.start_mark.line + 1


def load_yaml(path: str | Path) -> dict[str, Any]:
    """Read a YAML file of ``key: value`` settings. An empty file gives an empty dict.

    :raises ConfigError: if the file is unreadable, malformed, repeats a key or is past a limit.
    """
    text = _read_text(Path(path))
    # Text pasted from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(^|:)[ \xa0]+", lambda gap: gap[0].replace("\xa0", " "), text)
    try:
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(path, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: remove the control character {error.character:#04x}.") from None
    except (ValueError, LookupError, AttributeError) as error:  # How PyYAML fails on ``!!int many``.
        raise ConfigError(f"{path}: a value does not fit its '!!' tag ({error}). Remove the tag.") from None
    if values is not None and not isinstance(values, dict):
        raise ConfigError(f"{path}: expected lines of 'key: value', but found {_show(values)}.")
    return values or {}


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_YAML_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_YAML_BYTES // 1024} KiB. Is it the config file?")
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a mark.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _explain(path: str | Path, error: yaml.MarkedYAMLError) -> str:
    mark, problem = error.problem_mark, str(error.problem)
    if "'\\t'" in problem:
        problem = "YAML does not allow a tab here. Use spaces"
    elif "'`'" in problem:
        problem = "this is a Markdown code fence, not YAML. Remove the line"
    elif "escape" in problem:
        problem += ". Put a value that has backslashes in single quotes"
    elif error.context and error.context_mark:
        problem += f" ({error.context}, line {error.context_mark.line + 1})"
    return f"{path}, line {mark.line + 1}: {problem}." if mark else f"{path}: {problem}."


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
        return kind(value) if isinstance(value, str | Path) else None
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
