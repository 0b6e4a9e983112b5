"""Naming the unusable cuts before the first step."""

import logging
from pathlib import Path

from lhotse.dataset.sampling.base import CutSampler

from lhotse_ext.datasets.batching import CutDataset
from lhotse_ext.datasets.checks import describe
from lhotse_ext.errors import DataError, Rejection
from lhotse_ext.files import write_jsonl
from lhotse_ext.training.ranks import Ranks

_log = logging.getLogger(__name__)


def screen(dataset: CutDataset, sampler: CutSampler, ranks: Ranks, report: Path, *, skip: bool) -> None:
    """Check every cut's manifest, each rank its own share, and list the unusable cuts in ``report``.

    :param skip: filter them out of ``sampler``, instead of raising :class:`DataError`.
    """
    own: dict[str, str] = {}
    for cuts in sampler:
        own |= dataset.problems(cuts)
    problems = dict(sorted(item for found in ranks.gather(own) for item in found.items()))
    if ranks.rank == 0 and problems:
        write_jsonl(report, (Rejection(*item).to_dict() for item in problems.items()))
    elif ranks.rank == 0:
        report.unlink(missing_ok=True)
    ranks.gather(None)  # torchrun ends every rank once one fails, so the report must be written by then.
    if not problems:
        return
    summary = f"{len(problems):,} cut(s) cannot be used (all are listed in {report}):\n{describe(problems)}"
    if not skip:
        raise DataError(f"{summary}\nMend them, or set bad_cuts=skip to train on the rest.")
    if ranks.rank == 0:
        _log.warning("%s\nTraining goes on without them.", summary)
    sampler.filter(lambda cut: cut.id not in problems)
