"""Steps 2 and 3 of a job: see what a rank's share of the cuts is missing, and have that computed."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import compress, count

import numpy as np
from lhotse.cut import Cut

from lhotse_ext.audio.commands import refuse_commands
from lhotse_ext.extraction.cut_list import CutList
from lhotse_ext.extraction.job import Job
from lhotse_ext.extraction.launchers import Runner
from lhotse_ext.extraction.progress import Progress, Summary
from lhotse_ext.extraction.worker import Item, WorkerOutcome
from lhotse_ext.store.folder import shard_folder
from lhotse_ext.store.freshness import forget_digests
from lhotse_ext.store.keys import (
    KEY,
    STAMP,
    Stamp,
    is_among,
    keys_of,
    needs_rendering,
    pack_keys,
    rendered_path,
    stamp_of,
    unpack_key,
)
from lhotse_ext.store.manifests import Row, as_cut, row_or_cut, sources_of
from lhotse_ext.store.shards import Locations, claim_arrays_under_bases

#: The stamp of a cut that has a field but no audio, such as an answer that came as codes. It stays as it came.
AS_IT_CAME = Stamp("f" * 24, 0)


class Share:
    """The cuts of a list that ``mask`` selects. The arrays here have one element for each of those.

    :ivar began: the time before any file was looked at, in nanoseconds.
    :ivar stamps: the stamp of each cut, from which its key follows. :mod:`lhotse_ext.store.keys` explains both.
    :ivar failures: why a key has no arrays, once :meth:`compute` has run.
    """

    def __init__(self, job: Job, cuts: CutList, mask: np.ndarray) -> None:
        self._job, self._cuts, self._numbers = job, cuts, np.flatnonzero(mask)
        self.began = time.time_ns()
        self.failures: dict[str, str] = {}
        self._unrendered = np.zeros(len(self._numbers), bool)
        self.stamps = self._read_stamps(mask)
        self._has_audio = ~stay_as_they_came(self.stamps)
        self._undigested = np.zeros(len(self.stamps), KEY)
        self._lacking = self._find_lacking()
        self._look_under_bases()
        self._unfinished = np.logical_or.reduce([self._unrendered, *self._lacking.values()])

    def compute(self, runner: Runner, summary: Summary, show_progress: bool) -> None:
        """Compute what is missing, and count it in ``summary``."""
        to_do = self._to_do()
        outcome, began = WorkerOutcome(), time.monotonic()
        if to_do.any():
            with closing(Progress(self._seconds_of(to_do), show_progress)) as progress:
                outcome = runner.run(self._job, self._items(to_do), progress)
            forget_digests()  # Those of the datasets whose arrays were taken over.
            summary.elapsed = time.monotonic() - began
        self.failures = outcome.failures

        keys = keys_of(self.stamps)
        recognised = is_among(keys, np.frombuffer(outcome.recognised, KEY))
        taken_over = is_among(keys, np.frombuffer(outcome.taken_over, KEY))
        computed = self._unfinished & ~recognised & ~taken_over & ~is_among(keys, pack_keys(outcome.failures))
        summary.computed, summary.sharing = int(computed.sum()), int((computed & ~to_do).sum())
        summary.computed_seconds = self._seconds_of(computed & to_do)
        summary.recognised, summary.taken_over = int(recognised.sum()), int(taken_over.sum())
        summary.skipped = int((self._has_audio & ~self._unfinished).sum()) + summary.recognised + summary.taken_over
        summary.without_audio = int((~self._has_audio).sum())
        summary.devices = outcome.devices

    def found_finished(self) -> np.ndarray:
        """A mask over the whole list: the cuts of this share that had their arrays from the start."""
        return self._mask_of(~self._unfinished)

    def _read_stamps(self, mask: np.ndarray) -> np.ndarray:
        stamps = bytearray()
        for index, (_, cut) in enumerate(self._cuts.read(row_or_cut, mask)):
            stamp = stamp_of(cut, self._job.folder, self.began) if _needs_audio(cut) else AS_IT_CAME
            stamps += stamp.to_bytes()
            may_run_commands = stamp.changed == self.began or not isinstance(cut, dict)  # Files have other times.
            if may_run_commands:
                refuse_commands(cut)
            if needs_rendering(cut):
                self._unrendered[index] = not rendered_path(self._job.folder, stamp.base).exists()
        return np.frombuffer(stamps, STAMP)

    def _find_lacking(self) -> dict[str, np.ndarray]:
        """For each wanted field, a mask of the cuts that have no array of it."""
        job, keys = self._job, keys_of(self.stamps)
        return {name: self._has_audio & ~Locations(job.shard_folder(name), keys).found for name in job.wanted}

    def _look_under_bases(self) -> None:
        """What is not stored under a cut's key may be stored under the base of its stamp, as release 0.1 did it."""
        job, missing = self._job, np.logical_or.reduce(list(self._lacking.values()))
        if not missing.any():
            return
        folders = [shard_folder(job.folder, name, provenance) for name, provenance in job.all_fields().items()]
        is_carried, self._undigested[missing] = claim_arrays_under_bases(job.folder, folders, self.stamps[missing])
        if is_carried:
            self._lacking = self._find_lacking()

    def _to_do(self) -> np.ndarray:
        """A mask of the unfinished cuts. Of those that have the same audio, the first is worked on for all."""
        candidates = np.flatnonzero(self._unfinished)
        to_do = np.zeros_like(self._unfinished)
        to_do[candidates[np.unique(keys_of(self.stamps[candidates]), return_index=True)[1]]] = True
        return to_do

    def _seconds_of(self, selected: np.ndarray) -> float:
        return float(self._cuts.durations[self._mask_of(selected)].sum())

    def _items(self, to_do: np.ndarray) -> Iterator[Item]:
        cuts = self._cuts.read(as_cut, self._mask_of(to_do))
        for (_, cut), index in zip(cuts, compress(count(), to_do), strict=True):
            fields = tuple(name for name, lacking in self._lacking.items() if lacking[index])
            undigested = unpack_key(self._undigested[index]) if self._undigested[index] else None
            # Hours may have passed, and an array must never be stored under the key of a file's earlier content.
            stamp = stamp_of(cut, self._job.folder, self.began)
            if stamp.to_bytes() != self.stamps[index].tobytes():
                self.stamps[index] = np.frombuffer(stamp.to_bytes(), STAMP)[0]
                fields, undigested = tuple(self._lacking), None
            yield Item(cut, stamp, fields, undigested)

    def _mask_of(self, selected: np.ndarray) -> np.ndarray:
        """A mask over this share as a mask over the whole list."""
        mask = np.zeros(len(self._cuts), bool)
        mask[self._numbers[selected]] = True
        return mask


def stay_as_they_came(stamps: np.ndarray) -> np.ndarray:
    """A mask of the ``stamps`` that are :data:`AS_IT_CAME`."""
    return stamps["base"] == bytes.fromhex(AS_IT_CAME.base)


def _needs_audio(cut: Cut | Row) -> bool:
    custom = cut.get("custom") if isinstance(cut, dict) else cut.custom
    if not custom or needs_rendering(cut) or sources_of(cut):
        return True
    return not any(f"{name}_info" in custom for name in custom) or (not isinstance(cut, dict) and cut.is_in_memory)
