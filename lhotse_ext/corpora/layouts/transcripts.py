"""Files that hold the transcript of one recording: plain text, or a JSON object."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lhotse_ext.corpora.lines import MAX_LINE_BYTES, is_undecoded, read_lines, tidy
from lhotse_ext.corpora.tables.jsonrows import json_document
from lhotse_ext.errors import DataError
from lhotse_ext.store.manifests import MAX_MANIFEST_LINE_BYTES

_SHORT_FILE = 16384
# ``start end label``, as HTK and Audacity write.
_TIMED_LABEL = re.compile(r"(0|\d{5,}|\d+\.\d+) +(\d{5,}|\d+\.\d+) +\S")


def read_transcript(path: Path, encoding: str | None) -> str:
    """The text of a ``.txt`` or ``.lab`` file, on one line."""
    lines = [line for line in map(tidy, _lines_of(path, encoding)) if line]
    if not lines:
        raise DataError(f"{path} is empty. Put the transcript in it.")
    if any(map(is_undecoded, lines)):
        raise DataError(f"{path} has bytes that do not fit its encoding. Name it with --encoding.")
    if all(map(_TIMED_LABEL.match, lines)):
        raise DataError(f"{path} holds timed labels. Put the plain transcript in a .txt file.")
    return " ".join(lines)


def read_record(path: Path, encoding: str | None) -> dict[str, Any]:
    """The object in a ``.json`` file."""
    values = json_document(path, "\n".join(_lines_of(path, encoding, MAX_MANIFEST_LINE_BYTES)))
    objects = [value for _, value in values]
    if len(objects) != 1 or not isinstance(objects[0], dict):
        raise DataError(f'{path} does not hold one object. Write {{"text": "The transcript."}}.')
    return objects[0]


def _lines_of(path: Path, encoding: str | None, max_line: int = MAX_LINE_BYTES) -> Iterable[str]:
    """:func:`read_lines`, with a short cut for the usual file: setting up a stream costs more than reading it."""
    with suppress(OSError, UnicodeError), path.open("rb", buffering=0) as file:
        if encoding is None and len(data := file.read(_SHORT_FILE)) < _SHORT_FILE and b"\0" not in data:
            return re.split(r"\r\n?|\n", data.decode().lstrip("\ufeff"))
    return read_lines(path, encoding, max_line=max_line)
