"""Reading YAML as people type it, within limits, with errors that give the line.

PyYAML does the parsing. Its ``safe_load`` alone would not do: it reads the language ``no`` as false and ``1e-3`` as
text, lets a repeated key win silently, and expands aliases without a limit.
"""

import json
import re
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import yaml

from lhotse_ext.errors import ConfigError

MAX_YAML_BYTES = 256 * 1024
MAX_YAML_DEPTH = 32
#: Keys and values, counting what an alias stands for each time that it is used.
MAX_YAML_NODES = 100_000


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


def read_yaml(path: str | Path) -> Any:
    """The file's one document; None if it is empty.

    :raises ConfigError: if the file is unreadable, malformed, repeats a key or is past a limit.
    """
    text = _read_text(Path(path))
    # Text pasted from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(^|:)[ \xa0]+", lambda gap: gap[0].replace("\xa0", " "), text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(path, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: remove the control character {error.character:#04x}.") from None
    except (ValueError, LookupError, AttributeError) as error:  # How PyYAML fails on ``!!int many``.
        raise ConfigError(f"{path}: a value does not fit its '!!' tag ({error}). Remove the tag.") from None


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
