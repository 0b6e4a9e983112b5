"""An output folder and its ``job.json``: which fields it holds, and with what weights and settings."""

import json
import logging
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import remove_leftovers, replacing
from lhotse_ext.store.fields import FORMAT, NewerFormatError, check_format
from lhotse_ext.store.folder import job_path, keep_copy, manifest_path, refuse_other_manifests, rejections_path
from lhotse_ext.store.provenance import Provenance

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """An extraction's output folder and the provenance of its fields.

    :param folder: an absolute path.
    :param fields: every field of the folder, also those that an earlier run added.
    """

    folder: Path
    fields: dict[str, dict[str, Any]]

    def shard_folder(self, field: str) -> Path:
        """The folder of a field's shards. Its name includes the settings, so that different models never mix."""
        return self.folder / "shards" / f"{field}-{Provenance(self.fields[field]).digest()}"

    def with_later_fields(self) -> "Job":
        """This job, with the fields that other commands have added to the folder since this one began."""
        return Job(self.folder, {**read_fields(job_path(self.folder)), **self.fields})

    def holds(self, shard: Path) -> bool:
        """Whether an extraction into this folder computed ``shard``, even if the folder has moved since."""
        is_of_a_field = shard.parent.name.rpartition("-")[0] in self.fields
        return is_of_a_field and (self.folder / "shards" / shard.parent.name / shard.name).exists()

    @cached_property
    def overwritten_folders(self) -> set[Path]:
        """The shard folders that hold the job's fields with other weights or settings."""
        found = [self.folder.glob(f"shards/{field}-" + "[0-9a-f]" * 8) for field in self.fields]
        return set(chain.from_iterable(found)) - set(map(self.shard_folder, self.fields))

    def tidy(self) -> None:
        """Delete the shards of overwritten settings, and what killed workers left half written."""
        for folder in self.overwritten_folders:
            shutil.rmtree(folder, ignore_errors=True)  # Another rank may be deleting it too.
        for pattern in ("digests", "written", "shards/*", "mixes/*", "ranks/*"):
            for folder in self.folder.glob(pattern):
                remove_leftovers(folder)
        remove_leftovers(self.folder)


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
    if not existing:  # Extracting into the folder that `prepare` wrote replaces its files.
        for original in [*(manifest_path(folder, part) for part in parts), rejections_path(folder)]:
            if original.exists() and (copy := keep_copy(original)):
                _log.warning("%s will be replaced. The original is kept as %s.", original, copy)
    if job.fields != existing:
        write_fields(folder, job.fields)
    return job


def write_fields(folder: Path, fields: Mapping[str, dict[str, Any]]) -> None:
    """Write the folder's ``job.json``, which gives the provenance of each of its fields."""
    with replacing(job_path(folder)) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT, "fields": fields}, indent=2) + "\n")


def read_fields(path: Path) -> dict[str, dict[str, Any]]:
    """The provenance of each field that a ``job.json`` lists."""
    try:
        content = json.loads(path.read_bytes())
        check_format(content["format"], path)
        fields = msgspec.convert(content["fields"], dict[str, dict[str, Any]])
        for provenance in fields.values():
            msgspec.convert(provenance, _RequiredEntries)
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise DataError(
            f"{path} is damaged or was not written by lhotse-ext ({error!r}). Move it away and run again with "
            "every field: finished arrays are found without it."
        ) from error
    return fields


class _RequiredEntries(msgspec.Struct):
    extractor: str | None
    frame_shift: float | None
