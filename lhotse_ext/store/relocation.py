"""Mending the manifests of an extraction folder that was moved or copied. Lhotse needs absolute paths."""

import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from lhotse_ext.errors import DataError
from lhotse_ext.files import user_path, write_jsonl
from lhotse_ext.store.job import read_fields


def relocate(folder: str | os.PathLike[str]) -> list[Path]:
    """Point the manifests in ``folder`` at its present place. Audio and arrays that moved with it follow.

    :return: the manifests, which were each rewritten atomically.
    :raises DataError: ``folder`` is not a finished extraction, or a shard is missing from it.
    """
    folder = user_path(folder).resolve()
    manifests = sorted(folder.glob("cuts*.jsonl.gz"))
    if not manifests or not (folder / "job.json").is_file():
        raise DataError(f"{folder} has no job.json and cuts.jsonl.gz. Give the folder that `extract` wrote.")
    fields = list(read_fields(folder / "job.json"))
    for manifest in manifests:
        try:
            write_jsonl(manifest, _relocated_rows(manifest, fields))
        except (EOFError, gzip.BadGzipFile, zlib.error, json.JSONDecodeError) as error:
            raise DataError(f"{manifest} is damaged ({error}). Copy it again, or run the extraction again.") from error
    return manifests


def _relocated_rows(manifest: Path, fields: list[str]) -> Iterator[dict[str, Any]]:
    folder = manifest.parent
    shards = {path.relative_to(folder).parts for path in folder.glob("shards/*/*.h5")}
    with gzip.open(manifest) as lines:
        for row in map(json.loads, lines):
            old_folders = set()
            for name in fields:
                if name in row.get("custom", {}):
                    array = row["custom"][name]
                    path = PurePath(array.get("array", array)["storage_path"])
                    if path.parts[-3:] not in shards:
                        raise DataError(
                            f"{folder.joinpath(*path.parts[-3:])}, which holds {name!r} of cut {row['id']!r}, is "
                            "missing. Finish copying the folder, or run the extraction again."
                        )
                    old_folders.add(path.parents[2])
            for old in old_folders - {folder}:
                _move_paths(row, old, folder)
            yield row


def _move_paths(value: Any, old: PurePath, new: Path) -> None:
    """Within a cut's JSON, rewrite every path whose file has moved with the folder."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            _move_paths(item, old, new)
        elif (key == "storage_path" or (key == "source" and value.get("type") == "file")) and item:
            if not PurePath(item).is_absolute():
                continue
            moved = Path(os.path.normpath(new / os.path.relpath(item, old)))
            # What lay beside the folder has moved with it only if it is no longer there.
            if moved.exists() and (PurePath(item).is_relative_to(old) or not Path(item).exists()):
                value[key] = str(moved)
