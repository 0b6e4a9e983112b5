"""``extract``: checking the call, and choosing where the work runs."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from lhotse import CutSet, FeatureExtractor

from lhotse_ext.errors import ConfigError, Rejection
from lhotse_ext.extraction.options import Options
from lhotse_ext.extraction.processes import claim_gpu, process_pool
from lhotse_ext.extraction.progress import Summary
from lhotse_ext.extraction.run import run_job
from lhotse_ext.extraction.runners import LocalRunner, Runner, on_executor
from lhotse_ext.extraction.signals import exit_on_sigterm
from lhotse_ext.extractors import as_model_extractor
from lhotse_ext.files import user_path
from lhotse_ext.store.fields import check_name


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

    Calling it again computes only what is missing. A cut whose audio cannot be used is left out and listed in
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
    :param remove_unused: afterwards, delete the shards that no manifest in ``output_dir`` uses.
    :return: the cuts with their fields, in input order and lazily read: a CutSet, or CutSets by part. None on a
        rank that finishes while others are still at work.
    :raises DataError: no cut could be extracted, or ``output_dir`` cannot be written to.
    :raises ConfigError: a model cannot be loaded, or differs from the one that ``output_dir`` was made with.
    """
    options = Options(batch_duration, num_jobs, executor, rank, world_size, overwrite, progress, remove_unused)
    summary = launch(dict(cuts) if isinstance(cuts, Mapping) else {"": cuts}, extractors, output_dir, options)
    if progress:
        print(summary, file=sys.stderr)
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
    uses_gpu = any(model.config.device != "cpu" for model in models.values())
    with exit_on_sigterm(), ExitStack() as stack:
        local, executor = LocalRunner(models, options.batch_duration), options.executor
        if executor is None and options.num_jobs > 1:
            first_gpu = rank.local_rank * options.num_jobs if uses_gpu else None
            executor = stack.enter_context(process_pool(options.num_jobs, first_gpu))
        elif executor is None and rank.world_size > 1 and uses_gpu:
            claim_gpu(rank.local_rank)
        runner: Runner = local if executor is None else on_executor(local, executor, options.num_jobs)
        return run_job(parts, runner, folder, rank, options, rejected)


def _check_call(parts: Mapping[str, Any], extractors: Any) -> None:
    for part, cuts in parts.items():
        if not isinstance(cuts, CutSet):
            raise ConfigError(f"cuts must be a CutSet, not {type(cuts).__name__}. Use prepare() or CutSet.from_file().")
        if not isinstance(part, str) or not re.fullmatch(r"[\w.-]*", part):
            raise ConfigError(f"The part name {part!r} becomes a file name: use letters, digits, '_', '-' and '.'.")
    if not isinstance(extractors, Mapping) or not extractors:
        raise ConfigError('extractors must name at least one field, as in {"snac": SnacExtractor()}.')
    for name in extractors:
        check_name(name)
