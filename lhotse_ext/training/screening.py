"""Naming the unusable cuts before the first step."""

import logging
from pathlib import Path

from lhotse.dataset.sampling.base import CutSampler

from lhotse_ext.datasets.batching import CutDataset
from lhotse_ext.errors import DataError, Rejection, describe_rejections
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
    rejected = [Rejection(*item) for item in problems.items()]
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
    sampler.filter(lambda cut: cut.id not in problems)
