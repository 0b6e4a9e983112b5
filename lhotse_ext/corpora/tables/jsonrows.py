"""JSON Lines, or a JSON list of objects, as a table whose columns are the keys."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lhotse_ext.corpora.lines import tidy
from lhotse_ext.corpora.names import fold, meaning_of
from lhotse_ext.corpora.tables.rows import MAX_COLUMNS, Row, CorpusTable
from lhotse_ext.errors import DataError

_COMMENT = ("//", "#")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")


def is_json(lines: list[str]) -> bool:
    """Whether a file holds JSON objects, whatever its suffix says. Title lines may come first."""
    head = [line[:1000] for line in lines[:100] if line.strip() and not line.lstrip().startswith(_COMMENT)][:5]
    return any(re.match(r'\s*(\[\s*)?(\{\s*(["\'].*["\']\s*:|\}|$)|\[\s*\]?\s*$)', line) for line in head)


def json_values(path: Path, lines: list[str], decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """Each value with the number of its first line. A line that does not parse gives a ValueError."""
    lines = ["" if line.lstrip().startswith(_COMMENT) else line for line in lines]
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("[") or first == "{":
        yield from _spread_values(path, "\n".join(lines), decoder)
        return
    for number, line in enumerate(lines, 1):
        if line := line.strip().removesuffix(","):
            try:
                yield number, decoder.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, ValueError(f"{_explain(error)}. Correct it; each line holds one object.")


def _spread_values(path: Path, text: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """Values that may take several lines each. After an error, nothing shows where the next one starts."""
    start, end, number = 0, 0, 1
    while (position := _BETWEEN_OBJECTS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        number, start = number + text.count("\n", start, position), position
        try:
            value, end = decoder.raw_decode(text, start)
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


def parse_json(path: Path, lines: list[str]) -> CorpusTable:
    """Make a table of objects. A nested key becomes ``audio.path``, and numbers stay as typed."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False, object_pairs_hook=_flatten)
    columns: dict[str, int] = {}  # By each spelling of a key.
    folded: dict[str, int] = {}
    names: list[str] = []
    rows = []
    for number, value in json_values(path, lines, decoder):
        if not isinstance(value, dict):
            problem = str(value) if isinstance(value, ValueError) else 'not an object. Write {"key": value}.'
            rows.append(Row(number, [], problem))
            continue
        for key in value:
            if key not in columns:
                columns[key] = folded.setdefault(fold(key), len(names))
                if columns[key] == len(names):
                    names.append(key)
        if len(names) > MAX_COLUMNS:
            raise DataError(f"{path}, line {number}: over {MAX_COLUMNS:,} keys. Write one object for each clip.")
        rows.append(_row(number, value, columns, len(names)))
    return CorpusTable(path, names, len(names), [_padded(row, len(names)) for row in rows])


def _flatten(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in pairs:
        members = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        for name, member in members.items():
            if flat.setdefault(name, member) is not member and flat[name] != member:
                raise ValueError(f"the key {name!r} has two values")
    return flat


def _row(number: int, values: dict[str, Any], columns: dict[str, int], width: int) -> Row:
    cells, problem = [""] * width, None
    for key, value in values.items():
        if isinstance(value, str):
            if cells[columns[key]] not in ("", tidy(value)) and meaning_of(key):
                problem = f"two spellings of the key {key!r} have different values. Keep one."
            cells[columns[key]] = tidy(value)
        elif isinstance(value, bool):
            cells[columns[key]] = json.dumps(value)
        elif isinstance(value, list) and meaning_of(key):
            problem = f"{key!r} holds a list. Give it a single value."
    return Row(number, cells, problem)  # Cells for null and NaN stay empty.


def _padded(row: Row, width: int) -> Row:
    return row._replace(cells=row.cells + [""] * (width - len(row.cells))) if len(row.cells) < width else row
