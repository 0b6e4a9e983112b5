"""One launch of a job, from the first look at the corpus to the summary."""

import array
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
from lhotse import CutSet

from lhotse_ext.errors import DataError, Rejection
from lhotse_ext.extraction.manifests import UnfinishedError, write_manifests
from lhotse_ext.extraction.progress import Progress, Summary
from lhotse_ext.extraction.ranks import Reports, share_of
from lhotse_ext.extraction.reading import Item, needs_rendering
from lhotse_ext.extraction.runners import ExecutorRunner, LocalRunner
from lhotse_ext.extraction.worker import Failures
from lhotse_ext.files import UNWRITABLE, cannot_write
from lhotse_ext.store.job import Job, open_job
from lhotse_ext.store.keys import audio_key, rendered_path
from lhotse_ext.store.manifests import checked_cuts
from lhotse_ext.store.shards import committed, shard_lists
from lhotse_samplers.ranks import Rank

_log = logging.getLogger(__name__)


def run_job(
    parts: Mapping[str, CutSet],
    runner: LocalRunner | ExecutorRunner,
    folder: Path,
    rank: Rank,
    overwrite: bool,
    show_progress: bool,
    rejected: Sequence[Rejection],
) -> Summary:
    """Do this rank's share, and write the manifests if no other rank is still at work.

    The corpus is streamed three times: for its durations, for the work, and for the manifests.
    """
    provenance = runner.provenance()
    durations = _durations(parts)
    for name, described in provenance.items():
        if described.get("untrained"):
            _log.warning("The field %r comes from UNTRAINED weights: it does not represent the audio.", name)
    with _explaining_write_errors(folder):
        job = open_job(folder, provenance, parts, overwrite)
        summary = Summary(folder, list(provenance))
        reports = Reports(job, summary.fields, durations, rank)
        reports.withdraw()

        owned = share_of(rank, durations)
        began = time.monotonic()
        with closing(Progress(float(durations[owned].sum()), show_progress and rank.rank == 0)) as progress:
            started: dict[str, float] = {}
            failures = runner.run(job, _unfinished(job, parts, owned, summary, progress, started), progress)
        summary.elapsed = time.monotonic() - began
        summary.computed = len(started) - len(failures)
        summary.computed_seconds = sum(seconds for key, seconds in started.items() if key not in failures)

        if rank.world_size == 1:
            _finish(job, parts, failures, rejected, summary)
        else:
            reports.submit(failures)
            _finish_if_last(job, parts, reports, rejected, summary)
    return summary


def _durations(parts: Mapping[str, CutSet]) -> np.ndarray:
    durations = array.array("d")
    for part, cuts in parts.items():
        ids = set()
        for cut in checked_cuts(cuts):
            if cut.id in ids:
                where = f" of the part {part!r}" if part else ""
                raise DataError(f"Two cuts{where} have the id {cut.id!r}. Make ids unique with cuts.modify_ids().")
            ids.add(cut.id)
            durations.append(cut.duration)
    if not durations:
        raise DataError("There are no cuts to extract.")
    return np.nan_to_num(np.array(durations), posinf=0).clip(min=0)


def _unfinished(
    job: Job,
    parts: Mapping[str, CutSet],
    owned: np.ndarray,
    summary: Summary,
    progress: Progress,
    started: dict[str, float],
) -> Iterator[Item]:
    """This rank's cuts that lack a field. Cuts that share their audio come once."""
    done = {name: set(committed(job.shard_folder(name), forget_damaged=True)) for name in summary.fields}
    rows = 0
    for rows, cut in enumerate(chain.from_iterable(parts.values()), start=1):
        if rows > len(owned) or not owned[rows - 1]:
            continue
        key = audio_key(cut, job.folder)
        lacking = tuple(name for name in summary.fields if key not in done[name])
        if key not in started and (lacking or (needs_rendering(cut) and not rendered_path(job.folder, key).exists())):
            started[key] = cut.duration
            yield Item(cut, key, lacking)
        else:
            summary.skipped += 1
            progress.skip(cut.duration)
    if rows != len(owned):
        raise DataError(
            f"The input gave {len(owned)} cuts and then {rows}, but it must be the same each time it is read. "
            "Pass a manifest file or cuts.to_eager()."
        )


def _finish(
    job: Job, parts: Mapping[str, CutSet], failures: Failures, rejected: Sequence[Rejection], summary: Summary
) -> None:
    summary.manifests, summary.rejected = write_manifests(
        job.with_later_fields(), parts, summary.fields, failures, rejected
    )
    job.tidy()


def _finish_if_last(
    job: Job, parts: Mapping[str, CutSet], reports: Reports, rejected: Sequence[Rejection], summary: Summary
) -> None:
    """Several ranks may get here at once. Whoever wrote from an outdated view of the folder writes again."""
    written = None
    while (failures := reports.collect()) is not None:
        view = failures, [shard_lists(job.shard_folder(name)) for name in summary.fields]
        if view == written:
            return
        try:
            _finish(job, parts, failures, rejected, summary)
        except UnfinishedError as error:
            if reports.are_fresh():
                raise
            # The reports of an earlier run can still stand for ranks that have not yet begun this one.
            _log.warning("Leaving the manifest to a rank that is still at work. If there is none: %s", error)
            return
        written = view


@contextmanager
def _explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNWRITABLE:  # Such as a lost connection to the workers.
            raise
        raise cannot_write(folder, error, "Finished cuts are kept.") from error
