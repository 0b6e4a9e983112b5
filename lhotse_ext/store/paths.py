"""The files that a manifest points at."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lhotse_ext.errors import DataError
from lhotse_ext.store.manifests import UNREADABLE
from lhotse_ext.store.rows import Row, decode_row, lines_of, local_file


def manifest_rows(manifest: Path) -> Iterator[Row]:
    """The rows of a JSON Lines manifest, which is compressed unless its name ends in ``.jsonl``.

    :raises DataError: the file is damaged.
    """
    try:
        with manifest.open("rb") as file:
            yield from map(decode_row, lines_of(file, not manifest.name.endswith(".jsonl")))
    except UNREADABLE as error:
        raise DataError(f"{manifest} is damaged ({error}). Copy it again, or write it again.") from error


def files_in(value: Any) -> Iterator[tuple[Row, str, str]]:
    """Every file of audio or arrays that a row names, at any depth.

    :return: for each, a dict, the key under which that holds a text, and the path with which the text starts.
    """
    if isinstance(value, dict):
        if isinstance(value.get("storage_path"), str):
            yield value, "storage_path", value["storage_path"]
        elif isinstance(value.get("source"), str) and (path := local_file(value.get("type"), value["source"])):
            yield value, "source", path
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            yield from files_in(item)
