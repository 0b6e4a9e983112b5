"""One launch of a job, from the first look at the corpus to the summary."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lhotse import CutSet

from lhotse_ext.errors import Rejection
from lhotse_ext.extraction.options import Options
from lhotse_ext.extraction.progress import Summary, writing_bar
from lhotse_ext.extraction.ranks import owners
from lhotse_ext.extraction.runners import Runner
from lhotse_ext.extraction.share import Share
from lhotse_ext.files import UNWRITABLE, cannot_write
from lhotse_ext.store.finishing import Work, write_manifests
from lhotse_ext.store.folder import manifest_path, read_rejections
from lhotse_ext.store.inputs import Input
from lhotse_ext.store.job import Job, open_job
from lhotse_ext.store.keys import KEY
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.store.pruning import remove_unused
from lhotse_ext.store.reports import Receipt, Report, Reports, state_of
from lhotse_samplers.ranks import Rank

_log = logging.getLogger(__name__)


def run_job(
    parts: Mapping[str, CutSet],
    runner: Runner,
    folder: Path,
    rank: Rank,
    options: Options,
    rejected: Sequence[Rejection],
) -> Summary:
    """Do this rank's share, and write the manifests if no other rank is still at work."""
    fields = runner.provenance()
    for name, provenance in fields.items():
        if Provenance(provenance).untrained:
            _log.warning("The field %r comes from UNTRAINED weights: it does not represent the audio.", name)
    with ExitStack() as files, _explaining_write_errors(folder):
        reports = Reports(Job(folder, fields), rank.world_size)
        cuts = Input(parts, files)
        job = open_job(folder, fields, parts, options.overwrite)
        reports.withdraw(rank.rank)
        launch = _Launch(job, cuts, runner, rank, options, rejected, reports, Summary(folder, list(fields)))
        launch.run()
    return launch.summary


@dataclass
class _Launch:
    """A rank does its share and reports it. The one that finds every rank's report writes the manifests."""

    job: Job
    cuts: Input
    runner: Runner
    rank: Rank
    options: Options
    rejected: Sequence[Rejection]
    reports: Reports
    summary: Summary

    def run(self) -> None:
        self._owners = owners(self.cuts.durations, self.rank.world_size)
        self._share = Share(self.job, self.cuts, self._owners == self.rank.rank, self.summary.fields)
        show_progress = self.options.progress and self.rank.rank == 0
        failures = self._share.extract(self.runner, self.summary, show_progress, given_up={})
        self.summary.skipped += self._share.finished
        self.summary.without_audio = self._share.without_audio
        self._report = Report.of(self.cuts.durations, self._share.keys, failures)
        if self.rank.world_size > 1:
            self.reports.submit(self.rank.rank, self._report, self._share.keys)

        # Several ranks may get here at once. One that wrote from reports that are outdated by now writes again.
        used, receipt = None, None
        while (reports := self._collect()) is not None and reports != used:
            used = reports
            if (receipt := self._finish(reports)) is None:
                return
        if receipt is not None:
            self._conclude(receipt, is_last=reports is not None)

    def _collect(self) -> list[Report] | None:
        """Every rank's report, or None while a rank is still at work."""
        if self.rank.world_size > 1:
            self.summary.waiting_for = self.reports.missing()
        if self.summary.waiting_for:
            return None
        ranks = range(self.rank.world_size)
        return [self._report if rank == self.rank.rank else self.reports.read(rank) for rank in ranks]

    def _finish(self, reports: list[Report]) -> Receipt | None:
        """See to it that the manifests are up to date, unless that is a matter for a rank that has yet to run."""
        folder, digests = self.job.folder, [report.digest for report in reports]
        causes = [self.cuts.fingerprint, self.summary.fields, digests, *self.rejected]
        receipt = Receipt.read(folder)
        if receipt.state == state_of(self.job.with_later_fields(), causes) and receipt.files_are_untouched(folder):
            return receipt
        # The present manifest came from such a report, so the corpus has changed since and its rank is yet to come.
        late = [
            rank
            for rank, report in enumerate(reports)
            if report.division != self._report.division and report.digest in receipt.reports
        ]
        if late and receipt.files_exist(folder):
            self.summary.waiting_for = late
            return None

        work = self._gather(reports)
        job = self.job.with_later_fields()
        state = state_of(job, causes)
        with writing_bar(len(self.cuts), self.options.progress) as bar:
            counts, notices = write_manifests(job, self.cuts, work, self.rejected, bar.update)
        receipt = Receipt(state, digests, counts, notices)
        receipt.write(folder)
        self.summary.has_written = True
        return receipt

    def _gather(self, reports: list[Report]) -> Work:
        """Put the ranks' results together, and make up here for whatever they do not cover.

        A rank that finished while this one ran is believed, since it may have read another copy of the corpus. The
        files of any other rank may have changed since, so they are looked at again.
        """
        keys, doubtful = np.zeros(len(self.cuts), KEY), np.zeros(len(self.cuts), bool)
        failures: dict[str, str] = {}
        by_rank = np.argsort(self._owners, kind="stable")
        ends = np.cumsum(np.bincount(self._owners, minlength=len(reports)))
        for rank, (report, numbers) in enumerate(zip(reports, np.split(by_rank, ends[:-1]), strict=True)):
            failures |= report.failures
            known = self._share.keys if rank == self.rank.rank else self._believed_keys(rank, report)
            if known is None:
                doubtful[numbers] = True
            else:
                keys[numbers] = known
        if doubtful.any():
            others = Share(self.job, self.cuts, doubtful, self.summary.fields)
            failures |= others.extract(self.runner, self.summary, self.options.progress, given_up=failures)
            keys[doubtful] = others.keys
        return Work(self.summary.fields, keys, failures, self._share.mask)

    def _believed_keys(self, rank: int, report: Report) -> np.ndarray | None:
        if report.division != self._report.division or not self.reports.is_recent(rank):
            return None
        return self.reports.keys(rank, report)

    def _conclude(self, receipt: Receipt, is_last: bool) -> None:
        folder, summary = self.job.folder, self.summary
        summary.manifests = {part: (manifest_path(folder, part), count) for part, count in receipt.counts.items()}
        summary.rejected = list(read_rejections(folder))
        for notice in receipt.notices:
            _log.warning("%s", notice)
        self.job.tidy()
        if self.options.remove_unused and is_last:
            summary.removed = remove_unused(folder)


@contextmanager
def _explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNWRITABLE:  # Such as a lost connection to the workers.
            raise
        raise cannot_write(folder, error, "Finished cuts are kept.") from error
