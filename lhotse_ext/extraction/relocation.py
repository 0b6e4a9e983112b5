"""Mending the manifests of an extraction folder that was moved or copied. Lhotse needs absolute paths."""

import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from lhotse_ext.errors import DataError
from lhotse_ext.fields import check_format
from lhotse_ext.files import write_jsonl


def relocate(folder: str | os.PathLike[str]) -> list[Path]:
    """Point the manifests in ``folder`` at its present place. Audio that lay inside it moves along.

    :return: the manifests, which were each rewritten atomically.
    :raises DataError: ``folder`` is not a finished extraction, or a shard is missing from it.
    """
    folder = Path(folder).expanduser().resolve()
    manifests = sorted(folder.glob("cuts*.jsonl.gz"))
    if not manifests or not (folder / "job.json").is_file():
        raise DataError(f"{folder} has no job.json and cuts.jsonl.gz. Give the folder that `extract` wrote.")
    job = json.loads((folder / "job.json").read_bytes())
    check_format(job.get("format"), folder / "job.json")
    for manifest in manifests:
        try:
            write_jsonl(manifest, _relocated_rows(manifest, list(job["fields"])))
        except (EOFError, gzip.BadGzipFile, zlib.error, json.JSONDecodeError) as error:
            raise DataError(
                f"{manifest} is damaged ({error}). Copy it again, or run the extraction again."
            ) from error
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
    """Within a cut's JSON, rewrite every path under ``old`` whose file is now under ``new``."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            _move_paths(item, old, new)
        elif (
            key in ("storage_path", "source") and isinstance(item, str) and PurePath(item).is_relative_to(old)
        ):
            moved = new / PurePath(item).relative_to(old)
            if moved.exists():
                value[key] = str(moved)
