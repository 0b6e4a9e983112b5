"""Opening a run's loaders, and what becomes of the cuts that are unusable before its first step or prove so later."""

import copy
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lhotse import CutSet

from lhotse_ext.datasets.batching import Batch, CutDataset, corpus_of
from lhotse_ext.errors import ConfigError, DataError, Rejection, describe_rejections, read_rejection_list
from lhotse_ext.faults.leaks import HeldOut
from lhotse_ext.files import refuse_to_replace, write_jsonl
from lhotse_ext.models.sources import read_torch_file
from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.data import read_held_out
from lhotse_ext.training.ranks import Ranks, join_ranks
from lhotse_samplers import CutPairsSampler, ResumableDataLoader, SingleCutSampler

Sampler = SingleCutSampler | CutPairsSampler

#: A run that loses more cuts than it uses stops once they are this many, or half of a smaller corpus.
_MOST_LOST = 100

#: In a report, the ``part`` of a cut that proved unusable only on a resume.
_STILL_SAMPLED = "found on resuming"

_log = logging.getLogger(__name__)


class LostCuts:
    """Stops a run whose cuts prove unusable when they are read, as when their storage is offline.

    :param total: how many cuts an epoch brings, if that is known.
    """

    def __init__(self, config: TrainingConfig, total: float | None) -> None:
        self._stops_at_once = config.bad_cuts == "stop"
        self._limit = min(_MOST_LOST, total / 2) if total else _MOST_LOST
        self._used = self._lost = 0

    def count(self, used: int, dropped: Sequence[Rejection]) -> None:
        """Take note of a step, and raise :class:`DataError` if the run must not go on."""
        self._used += used
        self._lost += len(dropped)
        if dropped and self._stops_at_once:
            raise DataError(
                f"Some cuts proved unusable. {describe_rejections(dropped)}\n"
                "Mend them, or set bad_cuts=skip to train on the rest. The last checkpoint is intact."
            )
        if dropped and self._lost > max(self._used, self._limit):
            raise _mostly_lost(dropped, self._lost, self._used)

    def begin_epoch(self) -> None:
        """Forget a sound epoch, so that it cannot outweigh the losses of the next."""
        if self._used >= self._lost:
            self._used = self._lost = 0


def _mostly_lost(examples: Sequence[Rejection], lost: int, used: int) -> DataError:
    return DataError(
        f"Most cuts are lost: {lost:,} of the {lost + used:,} that were tried. {describe_rejections(examples)}\n"
        "Check that their storage is online, or begin again without them. The last checkpoint is intact."
    )


class Loaders(NamedTuple):
    """A run's loaders, and the count that its loop must keep."""

    training: ResumableDataLoader
    validation: ResumableDataLoader | None
    lost: LostCuts


class _Problem(NamedTuple):
    corpus: str  # Only a mixture's corpora have names.
    id: str
    reason: str


@contextmanager
def checked_loaders(
    dataset: CutDataset,
    sampler: Sampler,
    config: TrainingConfig,
    *,
    validation: tuple[CutDataset, Sampler] | None = None,
) -> Iterator[tuple[ResumableDataLoader, ResumableDataLoader | None]]:
    """Do what :func:`train` does before its first step, for another loop to follow, such as transformers' ``Trainer``.

    It joins the ranks of torchrun or srun for the length of the block, and gives the training loader and the
    validation loader, if any. They deal with unusable cuts as ``config.bad_cuts`` says.
    """
    with join_ranks(config.device) as ranks:
        yield open_loaders(dataset, sampler, config, ranks, validation, loaders_count=True)[:2]


def open_loaders(
    dataset: CutDataset,
    sampler: Sampler,
    config: TrainingConfig,
    ranks: Ranks,
    validation: tuple[CutDataset, Sampler] | None,
    *,
    loaders_count: bool = False,
) -> Loaders:
    """Check every cut's manifest, and open the loaders.

    :param loaders_count: each loader counts its own lost cuts, since the loop will not.
    """
    try:
        config.output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot create {config.output_dir}: {error.strerror}. Set another output_dir.") from None
    checks = config.bad_cuts != "unchecked"

    def open_one(
        dataset: CutDataset, sampler: Sampler, report: str, held_out: HeldOut | None
    ) -> tuple[ResumableDataLoader, int]:
        if (sampler.rank, sampler.world_size) != (ranks.rank, ranks.world_size):
            raise ConfigError(
                f"The sampler is for rank {sampler.rank} of {sampler.world_size}, but this process is rank "
                f"{ranks.rank} of {ranks.world_size}. Leave rank and world_size out, and start with torchrun or srun."
            )
        problems, total = _find_problems(dataset, sampler, ranks, held_out) if checks else ([], 0)
        still_sampled = _leave_out(problems, sampler, config, ranks, config.output_dir / report) if checks else []
        usable = total - len(problems)
        if len(still_sampled) > usable:
            raise _mostly_lost([Rejection(each.id, each.reason) for each in still_sampled], len(still_sampled), usable)
        share = total / ranks.world_size / max(config.num_workers, 1)
        guarded = _Guarded(
            dataset,
            set(problems) - set(still_sampled),
            still_sampled,
            LostCuts(config, share) if loaders_count else None,
        )
        on_gpu = ranks.device.type == "cuda"
        loader = ResumableDataLoader(guarded, sampler, num_workers=config.num_workers, pin_memory=on_gpu)
        return loader, usable

    corpora = (getattr(config, name, None) for name in ("data_dir", "part", "mixture"))
    loader, total = open_one(dataset, sampler, "unusable.jsonl", read_held_out(*corpora) if checks else None)
    dev_loader = None
    if validation:
        validation[0].models.merge(dataset.models)
        dev_loader, _ = open_one(*validation, "unusable_validation.jsonl", None)
    return Loaders(loader, dev_loader, LostCuts(config, total))


def with_sampler(loader: ResumableDataLoader, sampler: Sampler) -> ResumableDataLoader:
    """One of :func:`open_loaders`' loaders with another sampler of the same cuts, less the same unusable ones."""
    guarded: Any = loader.dataset
    sampler = _exclude(guarded.excluded, sampler)
    return ResumableDataLoader(guarded, sampler, num_workers=loader.num_workers, pin_memory=loader.pin_memory)


def _find_problems(
    dataset: CutDataset, sampler: Sampler, ranks: Ranks, held_out: HeldOut | None
) -> tuple[list[_Problem], int]:
    """The unusable cuts, and the number of all cuts. Each rank checks its own share."""
    own, count, refusal = [], 0, None
    try:
        for batch in sampler._all_cuts():
            cuts = batch[0] if isinstance(batch, tuple) else batch
            corpus = cuts[0].corpus if sampler._corpus_names else ""
            own += [_Problem(corpus, *each) for each in dataset.problems(batch, held_out).items()]
            count += len(cuts)
    except ConfigError as error:  # The other ranks must hear of it, or they would wait for this one.
        refusal = error
    problems, counts, refusals, models = zip(*ranks.gather((own, count, refusal, dataset.models)), strict=True)
    for each in filter(None, refusals):
        raise each
    for each in models:
        dataset.models.merge(each)
    return sorted(problem for share in problems for problem in share), sum(counts)


def _leave_out(
    problems: list[_Problem], sampler: Sampler, config: TrainingConfig, ranks: Ranks, report: Path
) -> list[_Problem]:
    """List the unusable cuts in ``report``, and stop the run or take them out of ``sampler``.

    :return: those that the sampler must keep, since a checkpoint goes on only over the cuts that it was made with.
    """
    refuse_to_replace([report], lambda path: read_rejection_list(path) is not None, config.overwrite)
    kept = set(problems) - _left_out_before(problems, report) if config.resumes() else set()
    if kept and _was_made_without(problems, sampler, config.output_dir / "checkpoint.pt"):  # Its report is gone.
        kept = set()
    ranks.gather(None)  # Every rank has read the earlier report.
    rejected = [Rejection(each.id, each.reason, _STILL_SAMPLED if each in kept else None) for each in problems]
    if ranks.rank == 0 and problems:
        write_jsonl(report, map(Rejection.to_dict, rejected))
    elif ranks.rank == 0:
        report.unlink(missing_ok=True)
    ranks.gather(None)  # torchrun ends every rank once one fails, so the report must be written by then.
    if not problems:
        return []
    summary = f"Some cuts cannot be used. {describe_rejections(rejected, report)}"
    if config.bad_cuts == "stop":
        raise DataError(f"{summary}\nMend them, or set bad_cuts=skip to train on the rest.")
    if ranks.rank == 0:
        _log.warning("%s\nTraining goes on without them.", summary)
    _exclude(set(problems) - kept, sampler)
    return sorted(kept)


def _exclude(problems: Collection[_Problem], sampler: Sampler) -> Sampler:
    for name in sorted({each.corpus for each in problems}):
        sampler.select(exclude_ids={each.id for each in problems if each.corpus == name}, corpus=name or None)
    return sampler


def _was_made_without(problems: list[_Problem], sampler: Sampler, checkpoint: Path) -> bool:
    try:
        _exclude(problems, copy.deepcopy(sampler)).load_state_dict(read_torch_file(checkpoint)["sampler"])
    except (OSError, LookupError, ValueError):  # Resuming will say what is wrong with it, if anything.
        return False
    return True


def _left_out_before(problems: list[_Problem], report: Path) -> set[_Problem]:
    """Those of ``problems`` that the run has left out of its sampler from the start."""
    reasons: dict[str, str] = {}
    for each in read_rejection_list(report) or ():
        if each.part != _STILL_SAMPLED:
            reasons[each.id] = reasons.get(each.id, "") + each.reason
    # A reason names its corpus, as ids are unique only within one.
    return {
        each for each in problems if each.id in reasons and (not each.corpus or repr(each.corpus) in reasons[each.id])
    }


class _Guarded:
    """A dataset that is never given the cuts of ``unusable``, and that reports the cuts which it drops to ``lost``.

    :ivar excluded: the other unusable cuts, which were taken out of the sampler.
    """

    def __init__(
        self, dataset: CutDataset, excluded: set[_Problem], unusable: list[_Problem], lost: LostCuts | None
    ) -> None:
        self._dataset, self.excluded, self._lost = dataset, excluded, lost
        self._reasons = {(each.corpus, each.id): each.reason for each in unusable}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks for these before there is a dataset.
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def set_epoch(self, epoch: int) -> None:
        self._dataset.set_epoch(epoch)
        if self._lost:
            self._lost.begin_epoch()

    def __getitem__(self, cuts: Any) -> Batch:
        sides = cuts if isinstance(cuts, tuple) else (cuts,)
        reasons = [self._reason(cut) for cut in sides[0]] if self._reasons else []
        if any(reasons):
            usable = [CutSet([cut for cut, reason in zip(side, reasons, strict=True) if not reason]) for side in sides]
            cuts = tuple(usable) if isinstance(cuts, tuple) else usable[0]
        batch = self._dataset[cuts]
        if self._lost:
            self._lost.count(len(batch.cut_ids), [Rejection(*each) for each in batch.dropped.items()])
        return batch

    def _reason(self, cut: Any) -> str | None:
        return self._reasons.get((corpus_of(cut) or "", cut.id)) or self._reasons.get(("", cut.id))
