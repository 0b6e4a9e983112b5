"""An output folder and its ``job.json``: which fields it holds, and with what weights and settings."""

import json
import logging
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import remove_leftovers, replacing
from lhotse_ext.store.fields import FORMAT, check_format
from lhotse_ext.store.folder import job_path, manifest_path, refuse_other_manifests, rejections_path
from lhotse_ext.store.provenance import Provenance

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """
    :param folder: an absolute path.
    :param fields: every field of the folder, also those that an earlier run added.
    """

    folder: Path
    fields: dict[str, dict[str, Any]]

    def shard_folder(self, field: str) -> Path:
        """Named after the settings too, so that arrays of different models can never mix."""
        return self.folder / "shards" / f"{field}-{Provenance(self.fields[field]).digest()}"

    def with_later_fields(self) -> "Job":
        """With the fields that other commands have added to the folder since this one began."""
        return Job(self.folder, {**read_fields(job_path(self.folder)), **self.fields})

    def tidy(self) -> None:
        """Delete the shards of overwritten settings, and what killed workers left half written."""
        for field in self.fields:
            for folder in self.shard_folder(field).parent.glob(f"{field}-" + "[0-9a-f]" * 8):
                if folder != self.shard_folder(field):
                    shutil.rmtree(folder, ignore_errors=True)  # Another worker may be deleting it too.
        for folder in [self.folder, *self.folder.glob("*/*/")]:
            remove_leftovers(folder)


def open_job(folder: Path, fields: Mapping[str, dict[str, Any]], parts: Collection[str], overwrite: bool) -> Job:
    """Begin or continue the job in ``folder``, adding ``fields`` to those that it has."""
    refuse_other_manifests(folder, parts)
    path = job_path(folder)
    existing = read_fields(path) if path.exists() else {}
    for name, provenance in fields.items():
        if (
            name in existing
            and not overwrite
            and (changes := Provenance(existing[name]).differences(Provenance(provenance)))
        ):
            raise ConfigError(
                f"{folder} already holds the field {name!r} with other weights or settings: {changes}. Use another "
                "folder or field name, or pass --overwrite (overwrite=True) to compute the field anew."
            )
    job = Job(folder, {**existing, **fields})
    for name in fields:
        job.shard_folder(name).mkdir(parents=True, exist_ok=True)
    if not existing:
        _keep_copies([*(manifest_path(folder, part) for part in parts), rejections_path(folder)])
    write_fields(folder, job.fields)
    return job


def write_fields(folder: Path, fields: Mapping[str, dict[str, Any]]) -> None:
    """Write the folder's ``job.json``, which gives the provenance of each of its fields."""
    with replacing(job_path(folder)) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT, "fields": fields}, indent=2) + "\n")


def read_fields(path: Path) -> dict[str, dict[str, Any]]:
    """The fields that a ``job.json`` lists."""
    try:
        content = json.loads(path.read_bytes())
        version, fields = content["format"], content.get("fields")
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"{path} is damaged or was not written by lhotse-ext ({error!r}). Move it away and run again with "
            "every field: finished arrays are found without it."
        ) from error
    check_format(version, path)
    return fields


def _keep_copies(paths: Iterable[Path]) -> None:
    """Extracting into the folder that ``prepare`` wrote replaces its files, so the originals are kept."""
    for path in paths:
        copy = path.parent / "before-extraction" / path.name
        if path.exists() and not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            with replacing(copy) as scratch:
                shutil.copyfile(path, scratch)
            _log.warning("%s will be replaced. The original is kept as %s.", path, copy)
