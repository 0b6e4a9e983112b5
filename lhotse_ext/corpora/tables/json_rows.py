"""JSON Lines and JSON documents as records.

The ``json`` module parses each value. What is here lets a bad line cost only its own row, and gives its number.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lhotse_ext.corpora.lines import MAX_LINE_BYTES, read_lines, read_text
from lhotse_ext.corpora.names import has_audio_suffix, meaning_of
from lhotse_ext.corpora.records import MAX_NESTING, Record, cell_of, flatten
from lhotse_ext.corpora.tables.conversations import holds_messages
from lhotse_ext.errors import DataError

#: The limit of a file that is one JSON value, and so is held in memory whole.
MAX_DOCUMENT_BYTES = 256 * 1024 * 1024

_OPENING = re.compile(r'\s*(\[\s*)?(\{\s*(["\'].*["\']\s*:|\}|$)|\[\s*\]?\s*$)')
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")


def is_json(path: Path, encoding: str | None) -> bool:
    """Whether a file holds JSON objects, whatever its suffix says."""
    return any(_OPENING.match(line[:1000]) for line in islice(filter(str.strip, _lines(path, encoding)), 5))


def json_records(path: Path, encoding: str | None) -> Iterator[Record]:
    """A record for each object of a list or of JSON Lines, or for each clip in an object that holds them all."""
    for number, value in json_values(path, _lines(path, encoding)):
        if isinstance(value, dict) and (clips := _clips_in(value)):
            yield from (_record(f"{path}, {place}", clip) for place, clip in clips)
        else:
            yield _record(f"{path}, line {number}", value)


def _clips_in(value: dict[str, Any]) -> list[tuple[str, Any]]:
    """The clips in an object, each with its place. There are none if the object is one clip itself."""
    members = value.values()
    if all(isinstance(member, dict) for member in members) and not (len(value) < 20 and any(map(meaning_of, value))):
        return [(f"key {key!r}", {"key": key} | member) for key, member in value.items()]  # As SpeechBrain writes.
    if all(map(has_audio_suffix, value)):  # {"a.wav": "The text."}
        return [(f"key {key!r}", {"file": key, "text": text}) for key, text in value.items()]
    if any(map(meaning_of, value)) or any(has_audio_suffix(cell_of(member)) for member in members):
        return []
    if any(holds_messages(key, value) for key in value):
        return []
    lists = [member for member in members if isinstance(member, list) and member and isinstance(member[0], dict)]
    return [(f"row {n}", row) for n, row in enumerate(lists[0], 1)] if len(lists) == 1 else []  # {"data": [...]}


def read_object(path: Path, encoding: str | None) -> dict[str, Any]:
    """The object in a ``.json`` file."""
    objects = [value for _, value in _json_document(path, read_text(path, encoding, MAX_DOCUMENT_BYTES))]
    if len(objects) != 1 or not isinstance(objects[0], dict):
        raise DataError(f'{path} does not hold one object. Write {{"text": "The transcript."}}.')
    return objects[0]


def json_values(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each value with the number of its first line. A line that does not parse gives a ValueError."""
    lines, is_first = iter(lines), True
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        if is_first and (line.startswith("[") or line.endswith("{")):
            yield from _json_document(path, _joined(path, chain(["\n" * (number - 1) + line], lines)))
            return
        is_first = False
        try:
            yield number, _DECODER.decode(line.removesuffix(","))
        except (ValueError, RecursionError) as error:
            yield number, ValueError(f"{_explain(error)}. Correct it; each line holds one object.")


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    is_document = path.name.lower().endswith((".json", ".json.gz"))  # Programs write those on one line.
    return read_lines(path, encoding, max_line=MAX_DOCUMENT_BYTES if is_document else MAX_LINE_BYTES)


def _record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        problem = str(value) if isinstance(value, ValueError) else 'not an object. Write {"key": value}.'
        return Record(place, {}, problem=problem)
    try:
        return Record(place, flatten(value))
    except DataError as error:
        return Record(place, {}, problem=str(error))


def _joined(path: Path, lines: Iterable[str]) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line + "\n")
        if text.tell() > MAX_DOCUMENT_BYTES:
            raise DataError(
                f"{path} is one JSON value, and larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. "
                "Write one object on each line instead."
            )
    return text.getvalue()


def _json_document(path: Path, text: str) -> Iterator[tuple[int, Any]]:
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
    return f"nested more than {MAX_NESTING} levels deep" if isinstance(error, RecursionError) else str(error)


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
