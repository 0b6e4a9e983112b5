"""``extract``, and the story of one rank of a job.

1. List the cuts (:mod:`.cut_list`). Every rank works out the same division of them.
2. See what my share is missing (:mod:`.share`), by looking its keys up in the shards' lists.
3. Compute that (:mod:`.worker`, under one of the :mod:`.launchers`).
4. Write down my keys and failures (:mod:`.reports`).
5. If I am the last, join all the reports into the manifests, in one pass (:mod:`.joining`). The cuts that
   failed are dealt with in :mod:`.left_out`.

:func:`_run_rank` takes these steps. :mod:`.job` guards the folder meanwhile, and :mod:`.progress` tells the user.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lhotse import CutSet, FeatureExtractor

from lhotse_ext.errors import ConfigError, Rejection
from lhotse_ext.extraction.cut_list import CutList, owners
from lhotse_ext.extraction.job import Job
from lhotse_ext.extraction.joining import Join
from lhotse_ext.extraction.launchers import Runner, runner_for
from lhotse_ext.extraction.left_out import with_rejected_parts
from lhotse_ext.extraction.progress import Summary
from lhotse_ext.extraction.reports import JoinedReports, Report, Reports
from lhotse_ext.extraction.share import Share
from lhotse_ext.extraction.taking_over import continuing_carried
from lhotse_ext.extractors import ModelExtractor
from lhotse_ext.extractors.stock import as_model_extractor
from lhotse_ext.files import UNWRITABLE, cannot_write, user_path
from lhotse_ext.store.fields import check_name
from lhotse_ext.store.folder import check_part_name, read_fields
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.terminal import echo
from lhotse_samplers.ranks import Rank, find_rank

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """The keyword arguments of :func:`lhotse_ext.extract`, which describes them."""

    batch_duration: float | None = None
    num_jobs: int = 1
    executor: Any = None
    rank: int | None = None
    world_size: int | None = None
    overwrite: bool = False
    progress: bool = True
    remove_unused: bool = False

    def __post_init__(self) -> None:
        if self.batch_duration is not None and not self.batch_duration > 0:
            raise ConfigError(f"batch_duration must be above 0 seconds, not {self.batch_duration}.")
        if self.num_jobs < 1:
            raise ConfigError(f"num_jobs must be at least 1, not {self.num_jobs}.")

    def find_rank(self) -> Rank:
        try:
            # A program that has made a process group of its own may well extract on its first rank alone.
            return find_rank(self.rank, self.world_size, use_group=False)
        except ValueError as error:
            raise ConfigError(str(error)) from error


def extract(
    cuts: CutSet | Mapping[str, CutSet],
    extractors: Mapping[str, FeatureExtractor],
    output_dir: str | os.PathLike[str],
    *,
    batch_duration: float | None = None,
    num_jobs: int = 1,
    executor: Any = None,
    rank: int | None = None,
    world_size: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    remove_unused: bool = False,
) -> Any:
    """Compute named fields for every cut in one pass, and store them in ``output_dir``.

    Calling it again computes only what is missing. Arrays that the cuts carry from the same model are copied, if
    their audio and span are still the same. A cut whose audio cannot be used is left out and listed in
    ``output_dir/rejected.jsonl``.

    :param cuts: a CutSet, or CutSets by part, such as ``prepare(...).parts``. A lazy one must give the same cuts
        each time it is read. Of the parts ``source`` and ``target``, a pair is kept or left out as a whole.
    :param extractors: by field name: ``{"snac": SnacExtractor()}`` gives ``cut.load_snac()``. Lhotse's own
        extractors, such as ``Fbank()``, work too.
    :param batch_duration: the most seconds of audio in one batch. Batches also stay short enough to take about 5 s.
    :param num_jobs: worker processes, spread over the GPUs. One process already uses all the cores.
    :param executor: a Dask ``Client`` or a ``concurrent.futures.Executor`` to run on instead.
    :param rank: this launch's place among ``world_size`` that share ``output_dir``. Both come from torchrun's or
        Slurm's environment when not given; ``world_size=1`` ignores it.
    :param overwrite: compute a field anew if ``output_dir`` holds it with other weights or settings.
    :param progress: print a progress bar and a closing summary to standard error.
    :param remove_unused: afterwards, delete the shards that no cut uses any more.
    :return: the cuts with their fields, in input order and lazily read: a CutSet, or CutSets by part. None on a
        rank that finishes while others are still at work.
    :raises DataError: most cuts could not be extracted, the corpus changed meanwhile, or ``output_dir`` cannot be
        written to.
    :raises ConfigError: a model cannot be loaded, or differs from the one that ``output_dir`` was made with.
    """
    options = Options(batch_duration, num_jobs, executor, rank, world_size, overwrite, progress, remove_unused)
    summary = launch(dict(cuts) if isinstance(cuts, Mapping) else {"": cuts}, extractors, output_dir, options)
    if progress:
        echo(summary, err=True)
    if not summary.manifests:
        return None
    parts = {part: CutSet.from_jsonl_lazy(path) for part, (path, _) in summary.manifests.items()}
    return parts if isinstance(cuts, Mapping) else parts[""]


def launch(
    parts: Mapping[str, CutSet],
    extractors: Mapping[str, FeatureExtractor],
    output_dir: str | os.PathLike[str],
    options: Options,
    rejected: Sequence[Rejection] = (),
) -> Summary:
    """:func:`extract` for the commands: it takes the corpus's own rejected rows, and returns the summary."""
    _check_call(parts, extractors)
    folder, rank = user_path(output_dir).resolve(), options.find_rank()
    models = {field: as_model_extractor(extractor) for field, extractor in extractors.items()}
    with _explaining_write_errors(folder):
        existing = read_fields(folder)
    for field, entries in existing.items():  # A folder goes on in the precision that it was begun with.
        model, stored = models.get(field), Provenance(entries)
        if isinstance(model, ModelExtractor) and (not options.overwrite or stored.model == model.config.model):
            models[field] = model.continuing(stored)
    for field, model in models.items():
        if isinstance(model, ModelExtractor) and field not in existing:
            models[field] = continuing_carried(model, parts.values())
    with runner_for(models, options.batch_duration, options.num_jobs, options.executor, rank) as runner:
        job = Job(folder, runner.provenance(), rank.world_size)
        for name, provenance in job.wanted.items():
            if Provenance(provenance).untrained:
                _log.warning("The field %r comes from UNTRAINED weights: it does not represent the audio.", name)
        with _explaining_write_errors(folder):
            return _run_rank(job, rank.rank, parts, rejected, runner, options)


def _run_rank(
    job: Job, rank: int, parts: Mapping[str, CutSet], rejected: Sequence[Rejection], runner: Runner, options: Options
) -> Summary:
    summary, reports = Summary(job.folder, list(job.wanted)), Reports(job, rank)
    reports.withdraw()
    if options.remove_unused:
        job.refuse_other_jobs()
    with ExitStack() as until_joined:
        cuts = CutList(with_rejected_parts(parts, rejected, job.folder), until_joined)
        job.check(cuts, options.overwrite)
        owner_of_cut = owners(cuts.durations, job.world_size)
        share = Share(job, cuts, owner_of_cut == rank)

        job.begin(cuts.numbers)
        until_joined.enter_context(job.running())
        share.compute(runner, summary, show_progress=options.progress and rank == 0)
        reports.submit(Report.of(share, cuts))

        all_reports = until_joined.enter_context(reports.collecting())
        if all_reports is None:
            summary.waiting_for = reports.missing
            return summary
        join = Join(job, cuts, JoinedReports(job.folder, all_reports, owner_of_cut, rank), share.found_finished())
        join.write(rejected, summary, options.progress)

    if options.overwrite and not job.other_jobs():
        join.remove_overwritten()
    if options.remove_unused:
        job.refuse_other_jobs()
        summary.removed = join.remove_unused()
    job.remove_leftovers()
    return summary


def _check_call(parts: Mapping[str, Any], extractors: Any) -> None:
    for part, cuts in parts.items():
        if not isinstance(cuts, CutSet):
            raise ConfigError(f"cuts must be a CutSet, not {type(cuts).__name__}. Use prepare() or CutSet.from_file().")
        check_part_name(part)
    if not isinstance(extractors, Mapping) or not extractors:
        raise ConfigError('extractors must name at least one field, as in {"snac": SnacExtractor()}.')
    for name in extractors:
        check_name(name)


@contextmanager
def _explaining_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNWRITABLE:  # Such as a lost connection to the workers.
            raise
        raise cannot_write(folder, error, "Finished cuts are kept.") from error
