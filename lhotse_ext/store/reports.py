"""The notes by which launches that share only a folder know what the others have done."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_128

from lhotse_ext.files import json_line, replacing
from lhotse_ext.store.folder import manifest_path, rejections_path, written_folder
from lhotse_ext.store.job import Job
from lhotse_ext.store.keys import KEY
from lhotse_ext.store.rows import decode_row


class Report(msgspec.Struct):
    """What a rank says when it has finished its share. In its file, the keys of the share's cuts follow.

    :param division: a digest of the durations from which the rank worked out its share.
    :param failures: the reason why some keys have no arrays.
    :param digest: a digest of all that, keys included.
    """

    division: str = ""
    failures: dict[str, str] = {}
    digest: str = ""

    @classmethod
    def of(cls, durations: np.ndarray, keys: np.ndarray, failures: dict[str, str]) -> "Report":
        division = xxh3_64_hexdigest(durations.data)
        return cls(division, failures, _digest(division, failures, keys.tobytes()))


class Reports:
    """The reports of the ranks that extract the fields of ``job``. They stay, so that one rank can be run again."""

    def __init__(self, job: Job, world_size: int) -> None:
        settings = " ".join(sorted(job.shard_folder(field).name for field in job.fields))
        folder = job.folder / "ranks" / f"{xxh3_64_hexdigest(settings.encode())}-{world_size}"
        self._folder, self._world_size = folder, world_size
        self._at_start = {path.name: _stamp(path) for path in folder.glob("*.report")}

    def withdraw(self, rank: int) -> None:
        """Say that a rank is at work, whatever it reported in an earlier run."""
        self._path(rank).unlink(missing_ok=True)

    def submit(self, rank: int, report: Report, keys: np.ndarray) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path(rank)) as scratch:
            scratch.write_bytes(json_line(msgspec.to_builtins(report)) + keys.tobytes())

    def missing(self) -> list[int]:
        """The ranks that have not finished."""
        present = set(os.listdir(self._folder))  # noqa: PTH208 (only the names are needed)
        return [rank for rank in range(self._world_size) if self._path(rank).name not in present]

    def read(self, rank: int) -> Report:
        """A rank's report. It is empty if it is damaged, or if the rank has just begun again."""
        try:
            with self._path(rank).open("rb") as file:
                return Report(**decode_row(file.readline()))
        except (FileNotFoundError, TypeError, ValueError):
            return Report()

    def keys(self, rank: int, report: Report) -> np.ndarray | None:
        """The keys that belong to ``report``, or None if the file no longer holds them."""
        try:
            content = self._path(rank).read_bytes().partition(b"\n")[2]
        except FileNotFoundError:
            return None
        is_whole = _digest(report.division, report.failures, content) == report.digest
        return np.frombuffer(content, KEY) if is_whole else None

    def is_recent(self, rank: int) -> bool:
        """Whether a rank finished while this launch was running."""
        path = self._path(rank)
        return _stamp(path) != self._at_start.get(path.name)

    def _path(self, rank: int) -> Path:
        return self._folder / f"{rank}.report"


class Receipt(msgspec.Struct):
    """What the manifests were last written from, so that a run with nothing new need not write them again.

    :param state: see :func:`state_of`.
    :param reports: the digests of the ranks' reports.
    :param counts: each part's number of cuts.
    :param notices: the warnings that writing gave.
    :param stamps: the sizes and modification times of the files that were written.
    """

    state: str = ""
    reports: list[str] = []
    counts: dict[str, int] = {}
    notices: list[str] = []
    stamps: list[list[int] | None] = []

    @classmethod
    def read(cls, folder: Path) -> "Receipt":
        """The folder's receipt. It is empty if there is none, or if it is damaged."""
        try:
            return msgspec.json.decode((written_folder(folder) / "receipt.json").read_bytes(), type=cls)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return cls()

    def write(self, folder: Path) -> None:
        self.stamps = self._stamps(folder)
        with replacing(written_folder(folder) / "receipt.json") as scratch:
            scratch.write_bytes(msgspec.json.encode(self))

    def files_exist(self, folder: Path) -> bool:
        return None not in self._stamps(folder)

    def files_are_untouched(self, folder: Path) -> bool:
        return self.stamps == self._stamps(folder)

    def _stamps(self, folder: Path) -> list[list[int] | None]:
        paths = [rejections_path(folder), *(manifest_path(folder, part) for part in self.counts)]
        return [_stamp(path) for path in paths]


def state_of(job: Job, causes: Iterable[object]) -> str:
    """A digest of the job's fields and shards, and of the other ``causes`` of what its manifests hold."""
    digest = xxh3_128(ascii([job.folder, job.fields]).encode())
    for field in job.fields:
        names = [path.name for path in job.shard_folder(field).glob("[!.]*")]
        digest.update(ascii(sorted(names)).encode())
    for cause in causes:
        digest.update(ascii(cause).encode())
    return digest.hexdigest()


def _digest(division: str, failures: Mapping[str, str], keys: bytes) -> str:
    return xxh3_128(ascii([division, sorted(failures.items())]).encode() + keys).hexdigest()


def _stamp(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return [status.st_size, status.st_mtime_ns]
