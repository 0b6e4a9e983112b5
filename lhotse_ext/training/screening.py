"""Opening a run's loaders, and naming the unusable cuts before its first step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lhotse_ext.datasets.batching import CutDataset
from lhotse_ext.errors import ConfigError, DataError, Rejection, describe_rejections
from lhotse_ext.files import write_jsonl
from lhotse_ext.training.config import TrainingConfig
from lhotse_ext.training.ranks import Ranks, join_ranks
from lhotse_samplers import CutPairsSampler, ResumableDataLoader, SingleCutSampler

Sampler = SingleCutSampler | CutPairsSampler

_log = logging.getLogger(__name__)


@contextmanager
def checked_loaders(
    dataset: CutDataset,
    sampler: Sampler,
    config: TrainingConfig,
    *,
    validation: tuple[CutDataset, Sampler] | None = None,
) -> Iterator[tuple[ResumableDataLoader, ResumableDataLoader | None]]:
    """Do what :func:`train` does before its first step, for another loop to follow, such as transformers' ``Trainer``.

    It joins the ranks of torchrun or srun for the length of the block, deals with unusable cuts as
    ``config.bad_cuts`` says, and gives the training loader and the validation loader, if any.
    """
    with join_ranks(config.device) as ranks:
        loader = _open(dataset, sampler, config, ranks, "unusable.jsonl")
        held_out = _open(*validation, config, ranks, "unusable_validation.jsonl") if validation else None
        yield loader, held_out


def _open(
    dataset: CutDataset, sampler: Sampler, config: TrainingConfig, ranks: Ranks, report: str
) -> ResumableDataLoader:
    if (sampler.rank, sampler.world_size) != (ranks.rank, ranks.world_size):
        raise ConfigError(
            f"The sampler is for rank {sampler.rank} of {sampler.world_size}, but this process is rank "
            f"{ranks.rank} of {ranks.world_size}. Leave rank and world_size out, and start with torchrun or srun."
        )
    try:
        config.output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot create {config.output_dir}: {error.strerror}. Set another output_dir.") from None
    if config.bad_cuts != "unchecked":
        _screen(dataset, sampler, ranks, config.output_dir / report, skip=config.bad_cuts == "skip")
    on_gpu = ranks.device.type == "cuda"
    return ResumableDataLoader(dataset, sampler, num_workers=config.num_workers, pin_memory=on_gpu)


def _screen(dataset: CutDataset, sampler: Sampler, ranks: Ranks, report: Path, *, skip: bool) -> None:
    """Check every cut's manifest, each rank its own share, and list the unusable cuts in ``report``.

    :param skip: take them out of ``sampler``, instead of raising :class:`DataError`.
    """
    problems = sorted(problem for share in ranks.gather(_own_problems(dataset, sampler)) for problem in share)
    rejected = [Rejection(cut_id, reason) for _, cut_id, reason in problems]
    if ranks.rank == 0 and problems:
        write_jsonl(report, map(Rejection.to_dict, rejected))
    elif ranks.rank == 0:
        report.unlink(missing_ok=True)
    ranks.gather(None)  # torchrun ends every rank once one fails, so the report must be written by then.
    if not problems:
        return
    summary = f"Some cuts cannot be used. {describe_rejections(rejected, report)}"
    if not skip:
        raise DataError(f"{summary}\nMend them, or set bad_cuts=skip to train on the rest.")
    if ranks.rank == 0:
        _log.warning("%s\nTraining goes on without them.", summary)
    for name in {corpus for corpus, _, _ in problems}:
        sampler.select(exclude_ids={cut_id for corpus, cut_id, _ in problems if corpus == name}, corpus=name or None)


def _own_problems(dataset: CutDataset, sampler: Sampler) -> list[tuple[str, str, str]]:
    """The corpus, id and reason of each unusable cut in this rank's share. Only a mixture's corpora have names."""
    problems = []
    for batch in sampler._all_cuts():
        cuts = batch[0] if isinstance(batch, tuple) else batch
        corpus = cuts[0].corpus if sampler._corpus_names else ""
        problems += [(corpus, cut_id, reason) for cut_id, reason in dataset.problems(batch).items()]
    return problems
