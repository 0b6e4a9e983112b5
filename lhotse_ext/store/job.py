"""An output folder and its ``job.json``: which fields it holds, and with what weights and settings."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import replacing
from lhotse_ext.store.fields import FORMAT, check_format
from lhotse_ext.store.folder import manifest_path, refuse_other_manifests

Provenance = dict[str, Any]

_LABELS = ("model", "untrained")  # They name the weights but do not decide the output.
_ABANDONED_SECONDS = 3600  # No live worker takes this long to write one file.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """
    :param folder: an absolute path.
    :param fields: every field of the folder, also those that an earlier run added.
    """

    folder: Path
    fields: dict[str, Provenance]

    def shard_folder(self, field: str) -> Path:
        """Named after the settings too, so that arrays of different models can never mix."""
        digest = hashlib.sha256(json.dumps(_decisive(self.fields[field]), sort_keys=True).encode())
        return self.folder / "shards" / f"{field}-{digest.hexdigest()[:8]}"

    def with_later_fields(self) -> "Job":
        """With the fields that other commands have added to the folder since this one began."""
        return Job(self.folder, {**read_fields(self.folder / "job.json"), **self.fields})

    def tidy(self) -> None:
        """Delete the shards of overwritten settings, and what killed workers left half written."""
        for field in self.fields:
            for folder in self.shard_folder(field).parent.glob(f"{field}-" + "[0-9a-f]" * 8):
                if folder != self.shard_folder(field):
                    shutil.rmtree(folder, ignore_errors=True)  # Another worker may be deleting it too.
        for path in [*self.folder.glob(".*.partial"), *self.folder.glob("*/*/.*.partial")]:
            try:
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
            except FileNotFoundError:  # A live worker has just finished it.
                continue


def open_job(folder: Path, fields: Mapping[str, Provenance], parts: Collection[str], overwrite: bool) -> Job:
    """Begin or continue the job in ``folder``, adding ``fields`` to those that it has."""
    refuse_other_manifests(folder, parts)
    path = folder / "job.json"
    existing = read_fields(path) if path.exists() else {}
    for name, provenance in fields.items():
        if name in existing and not overwrite and (changes := differences(existing[name], provenance)):
            raise ConfigError(
                f"{folder} already holds the field {name!r} with other weights or settings: {changes}. Use another "
                "folder or field name, or pass --overwrite (overwrite=True) to compute the field anew."
            )
    job = Job(folder, {**existing, **fields})
    for name in fields:
        job.shard_folder(name).mkdir(parents=True, exist_ok=True)
    if not existing:
        _keep_copies([*(manifest_path(folder, part) for part in parts), folder / "rejected.jsonl"])
    with replacing(path) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT, "fields": job.fields}, indent=2) + "\n")
    return job


def differences(old: Provenance, new: Provenance) -> str:
    """In words, what would make the two give different arrays; empty if nothing."""
    old, new = ({"precision": "float32"} | each for each in (old, new))
    changed = [key for key in {**_decisive(old), **_decisive(new)} if old.get(key) != new.get(key)]
    return "; ".join(
        f"the weights were {old['weights']} ({old['model']}) and are now {new['weights']} ({new['model']})"
        if key == "weights"
        else f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in changed
    )


def _decisive(provenance: Provenance) -> Provenance:
    return {key: value for key, value in provenance.items() if key not in _LABELS}


def read_fields(path: Path) -> dict[str, Provenance]:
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
