"""JSON Lines, or a JSON list of objects, as a table whose columns are the keys.

The ``json`` module parses each value. What is here lets a bad line cost only its own row, and gives its number.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lhotse_ext.corpora.metadata import as_text, flatten
from lhotse_ext.corpora.names import fold, meaning_of
from lhotse_ext.corpora.tables.rows import MAX_COLUMNS, CorpusTable, Row, survey
from lhotse_ext.errors import DataError

_COMMENT = ("//", "#")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")


def is_json(lines: Iterable[str]) -> bool:
    """Whether a file holds JSON objects, whatever its suffix says. Title lines may come first."""
    head = [line[:1000] for line in islice(lines, 100) if line.strip() and not line.lstrip().startswith(_COMMENT)][:5]
    return any(re.match(r'\s*(\[\s*)?(\{\s*(["\'].*["\']\s*:|\}|$)|\[\s*\]?\s*$)', line) for line in head)


def json_values(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each value with the number of its first line. A line that does not parse gives a ValueError."""
    lines = ("" if line.lstrip().startswith(_COMMENT) else line for line in lines)
    is_first = True
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        if is_first and (line.startswith("[") or line == "{"):
            yield from json_document(path, "\n" * (number - 1) + "\n".join([line, *lines]))
            return
        is_first = False
        try:
            yield number, _DECODER.decode(line.removesuffix(","))
        except (ValueError, RecursionError) as error:
            yield number, ValueError(f"{_explain(error)}. Correct it; each line holds one object.")


def json_document(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Values that may take several lines each. An error ends them, since nothing shows where the next one starts."""
    start, end, number = 0, 0, 1
    while (position := _BETWEEN_OBJECTS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        number, start = number + text.count("\n", start, position), position
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", number)
            raise DataError(f"{path}, line {line}: {_explain(error)}. Correct it.") from None
        yield number, value


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        if error.doc[error.pos : error.pos + 1] in ("}", "]") and error.doc[: error.pos].rstrip().endswith(","):
            return "not valid JSON (a comma follows the last item)"
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def table_of_records(
    path: Path, records: Callable[[], Iterable[tuple[int, Any]]], *, exact_keys: bool = False
) -> CorpusTable:
    """Make a table of objects. A nested key becomes ``audio.path``, and numbers stay as typed.

    :param records: reads each object with its number, from the start. A ValueError stands for one that is unreadable.
    :param exact_keys: a program wrote the keys, so ``audio.path`` and ``audio_path`` are two columns, and not two
        spellings of one.
    """
    columns: dict[str, int] = {}  # By each spelling of a key.
    folded: dict[str, int] = {}
    names: list[str] = []

    def add_columns(number: int, keys: Iterable[str]) -> None:
        for key in keys:
            columns[key] = folded.setdefault(key if exact_keys else fold(key), len(names))
            if columns[key] == len(names):
                names.append(key)
        if len(names) > MAX_COLUMNS:
            raise DataError(f"{path}, line {number}: over {MAX_COLUMNS:,} keys. Write one object for each clip.")

    def row_of(number: int, record: Any) -> Row:
        if not isinstance(record, dict):
            problem = str(record) if isinstance(record, ValueError) else 'not an object. Write {"key": value}.'
            return Row(number, [], problem)
        values = flatten(record)
        if not values.keys() <= columns.keys():
            add_columns(number, values)
        return _row(number, values, columns, len(names))

    def rows() -> Iterator[Row]:
        return (row_of(number, record) for number, record in records())

    sample, count = survey(rows())  # This pass also finds the names.
    return CorpusTable(path, names, len(names), rows, sample, count)


def _row(number: int, values: dict[str, Any], columns: dict[str, int], width: int) -> Row:
    cells, raw, problem = [""] * width, [None] * width, None
    for key, value in values.items():
        column, cell = columns[key], as_text(value)
        if cells[column] and cell not in ("", cells[column]) and meaning_of(key):
            problem = f"two spellings of the key {key!r} have different values. Keep one."
        if cell or not cells[column]:
            cells[column], raw[column] = cell, value
    return Row(number, cells, problem, raw)


class _TypedFloat(float):
    """A number that remembers how it was typed, since ``1.50`` may be a transcript or an id."""

    __slots__ = ("_typed",)

    def __init__(self, typed: str) -> None:
        self._typed = typed

    def __str__(self) -> str:
        return self._typed


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """``json`` would keep the last of a key's values without a word."""
    members = dict(pairs)
    if len(members) < len(pairs) and (key := next((k for k, value in pairs if members[k] != value), None)):
        raise ValueError(f"the key {key!r} has two values")
    return members


_DECODER = json.JSONDecoder(parse_float=_TypedFloat, strict=False, object_pairs_hook=_without_conflicts)
