"""A running job's hold on its output folder: the fields that it computes, and its regard for other jobs."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extraction.cut_list import CutList
from lhotse_ext.files import is_abandoned, refuse_to_replace, remove_leftovers, scratch_in
from lhotse_ext.store.folder import (
    job_path,
    keep_copy,
    manifest_path,
    read_fields,
    refuse_other_manifests,
    rejections_path,
    shard_folder,
    unedited_path,
    write_fields,
)
from lhotse_ext.store.manifests import UNREADABLE, lines_of, outline
from lhotse_ext.store.provenance import Provenance

_HEARTBEAT_SECONDS = 30
_SILENT_SECONDS = 600  # After this, a process on another machine is taken to be dead.

_log = logging.getLogger(__name__)

Fields = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Job:
    """What one command is to compute, and where.

    :param folder: an absolute path.
    :param wanted: the provenance of each field that was asked for.
    """

    folder: Path
    wanted: Fields
    world_size: int = 1

    @property
    def name(self) -> str:
        """What the ranks of one job have in common."""
        settings = " ".join(sorted(self.shard_folder(field).name for field in self.wanted))
        return f"{xxh3_64_hexdigest(settings.encode())}-{self.world_size}"

    def shard_folder(self, field: str) -> Path:
        return shard_folder(self.folder, field, self.wanted[field])

    def all_fields(self) -> Fields:
        """The wanted fields, and those that other commands have added to the folder, before or meanwhile."""
        return read_fields(self.folder) | self.wanted

    def check(self, cuts: CutList, overwrite: bool) -> None:
        """Refuse a folder that holds something which this job would spoil."""
        refuse_other_manifests(self.folder, cuts.numbers)
        existing = read_fields(self.folder)
        for name in () if overwrite else existing.keys() & self.wanted:
            if changes := Provenance(existing[name]).differences(Provenance(self.wanted[name])):
                raise ConfigError(
                    f"{self.folder} already holds the field {name!r} with other weights or settings: {changes}. Use "
                    "another folder or field name, or pass --overwrite (overwrite=True) to compute the field anew."
                )
        if not job_path(self.folder).exists():
            parts = {manifest_path(self.folder, part): part for part in cuts.numbers}
            refuse_to_replace(parts, lambda path: self._may_replace(path, cuts, parts[path]), overwrite)

    def begin(self, parts: Iterable[str]) -> None:
        """Enter the new fields in the folder's ``job.json``.

        A field that is being overwritten keeps its entry, and so its arrays, until the manifests have its successor.
        """
        if not job_path(self.folder).exists():
            for original in [*(manifest_path(self.folder, part) for part in parts), rejections_path(self.folder)]:
                if original.is_file() and original.stat().st_size and (copy := keep_copy(original)):
                    _log.warning("%s will be replaced. The original is kept as %s.", original, copy)
        for name in self.wanted:
            self.shard_folder(name).mkdir(parents=True, exist_ok=True)
        existing = read_fields(self.folder)
        if new := {name: each for name, each in self.wanted.items() if name not in existing}:
            write_fields(self.folder, existing | new)

    def _may_replace(self, manifest: Path, cuts: CutList, part: str) -> bool:
        """Whether ``prepare`` wrote a manifest, or it holds the input's own cuts, going by the first."""
        if unedited_path(self.folder, part).exists():
            return True
        first = next(cuts.read(outline, cuts.everything(), part), None)
        try:
            with manifest.open("rb") as file:
                ids = (outline(line).id for line in lines_of(file))
                return first[1].id in ids if first else not any(ids)
        except UNREADABLE:
            return False

    @contextmanager
    def running(self) -> Iterator[None]:
        """For the block, keep a scratch file that tells other jobs of this process, and touch it now and then."""
        with scratch_in(self.folder, f".running-{self.name}") as marker:
            marker.touch()
            ended = threading.Event()

            def beat() -> None:
                while not ended.wait(_HEARTBEAT_SECONDS):
                    with suppress(OSError):  # The work itself will find out that the folder cannot be written to.
                        marker.touch()

            thread = threading.Thread(target=beat, name="lhotse-ext-heartbeat", daemon=True)
            thread.start()
            try:
                yield
            finally:
                ended.set()
                thread.join()

    def other_jobs(self) -> list[Path]:
        """The markers of the processes that are at work in the folder, but for this job's own ranks."""
        markers = self.folder.glob(".*.running-*.partial")
        others = [marker for marker in markers if self.world_size == 1 or self.name not in marker.name]
        return [marker for marker in others if not is_abandoned(marker, _SILENT_SECONDS)]

    def refuse_other_jobs(self) -> None:
        if others := self.other_jobs():
            raise DataError(
                f"Another extraction is running in {self.folder} (see {others[0].name}), and no manifest names its "
                "shards yet. Use --remove-unused when it has ended."
            )

    def remove_leftovers(self) -> None:
        """Delete what killed workers left half written."""
        for pattern in ("digests", "written", "shards/*", "mixes/*", "audio/??", "ranks/*"):
            for folder in self.folder.glob(pattern):
                remove_leftovers(folder)
        remove_leftovers(self.folder)
