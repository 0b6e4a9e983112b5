"""Files that hold the transcript of one recording: plain text, or a JSON object."""

import re
from pathlib import Path
from typing import Any

from lhotse_ext.corpora.lines import is_undecoded, read_lines, tidy
from lhotse_ext.corpora.tables.jsonrows import json_document
from lhotse_ext.errors import DataError
from lhotse_ext.store.manifests import MAX_MANIFEST_LINE_BYTES

# ``start end label``, as HTK and Audacity write.
_TIMED_LABEL = re.compile(r"(0|\d{5,}|\d+\.\d+) +(\d{5,}|\d+\.\d+) +\S")


def read_transcript(path: Path, encoding: str | None) -> str:
    """The text of a ``.txt`` or ``.lab`` file, on one line."""
    lines = [line for line in map(tidy, read_lines(path, encoding)) if line]
    if not lines:
        raise DataError(f"{path} is empty. Put the transcript in it.")
    if any(map(is_undecoded, lines)):
        raise DataError(f"{path} has bytes that do not fit its encoding. Name it with --encoding.")
    if all(map(_TIMED_LABEL.match, lines)):
        raise DataError(f"{path} holds timed labels. Put the plain transcript in a .txt file.")
    return " ".join(lines)


def read_record(path: Path, encoding: str | None) -> dict[str, Any]:
    """The object in a ``.json`` file."""
    values = json_document(path, "\n".join(read_lines(path, encoding, max_line=MAX_MANIFEST_LINE_BYTES)))
    objects = [value for _, value in values]
    if len(objects) != 1 or not isinstance(objects[0], dict):
        raise DataError(f'{path} does not hold one object. Write {{"text": "The transcript."}}.')
    return objects[0]
