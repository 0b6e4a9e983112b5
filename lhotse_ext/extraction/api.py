"""``extract``: checking the call, and choosing where the work runs."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lhotse import CutSet

from lhotse_ext.errors import ConfigError, Rejection
from lhotse_ext.extraction.processes import claim_gpu, process_pool
from lhotse_ext.extraction.progress import Summary
from lhotse_ext.extraction.run import run_job
from lhotse_ext.extraction.runners import ExecutorRunner, LocalRunner, on_executor
from lhotse_ext.extraction.signals import exit_on_sigterm
from lhotse_ext.extractors import ModelExtractor
from lhotse_ext.files import user_path
from lhotse_ext.store.fields import check_name
from lhotse_samplers.ranks import find_rank


def extract(
    cuts: CutSet | Mapping[str, CutSet],
    extractors: Mapping[str, ModelExtractor],
    output_dir: str | os.PathLike[str],
    *,
    batch_duration: float | None = None,
    num_jobs: int = 1,
    executor: Any = None,
    rank: int | None = None,
    world_size: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Any:
    """Compute named fields for every cut in one pass, and store them in ``output_dir``.

    Calling it again computes only what is missing. A cut whose audio cannot be used is left out and listed in
    ``output_dir/rejected.jsonl``.

    :param cuts: a CutSet, or CutSets by part, such as ``prepare(...).parts``. A lazy one must give the same cuts
        each time it is read. Of the parts ``source`` and ``target``, a pair is kept or left out as a whole.
    :param extractors: by field name: ``{"snac": SnacExtractor()}`` gives ``cut.load_snac()``.
    :param batch_duration: the most seconds of audio in one batch. Batches also stay short enough to take about 5 s.
    :param num_jobs: worker processes, spread over the GPUs. One process already uses all the cores.
    :param executor: a Dask ``Client`` or a ``concurrent.futures.Executor`` to run on instead.
    :param rank: this launch's place among ``world_size`` that share ``output_dir``. Both come from torchrun's or
        Slurm's environment when not given; ``world_size=1`` ignores it.
    :param overwrite: compute a field anew if ``output_dir`` holds it with other weights or settings.
    :param progress: print a progress bar and a closing summary to standard error.
    :return: the cuts with their fields, in input order and lazily read: a CutSet, or CutSets by part. None on a
        rank that finishes while others are still at work.
    :raises DataError: no cut could be extracted, or ``output_dir`` cannot be written to.
    :raises ConfigError: a model cannot be loaded, or differs from the one that ``output_dir`` was made with.
    """
    summary = launch(
        dict(cuts) if isinstance(cuts, Mapping) else {"": cuts},
        extractors,
        Path(output_dir),
        batch_duration=batch_duration,
        num_jobs=num_jobs,
        executor=executor,
        rank=rank,
        world_size=world_size,
        overwrite=overwrite,
        progress=progress,
    )
    if progress:
        print(summary, file=sys.stderr)
    if not summary.manifests:
        return None
    parts = {part: CutSet.from_jsonl_lazy(path) for part, (path, _) in summary.manifests.items()}
    return parts if isinstance(cuts, Mapping) else parts[""]


def launch(
    parts: Mapping[str, CutSet],
    extractors: Mapping[str, ModelExtractor],
    folder: Path,
    *,
    batch_duration: float | None = None,
    num_jobs: int = 1,
    executor: Any = None,
    rank: int | None = None,
    world_size: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    rejected: Sequence[Rejection] = (),
) -> Summary:
    """:func:`extract` for the commands: it takes the corpus's own rejected rows, and returns the summary."""
    _check_call(parts, extractors, batch_duration, num_jobs)
    try:
        place = find_rank(rank, world_size)
    except ValueError as error:
        raise ConfigError(str(error)) from error
    uses_gpu = any(extractor.config.device != "cpu" for extractor in extractors.values())
    with exit_on_sigterm(), ExitStack() as stack:
        local = LocalRunner(extractors, batch_duration)
        if executor is None and num_jobs > 1:
            first_gpu = place.local_rank * num_jobs if uses_gpu else None
            executor = stack.enter_context(process_pool(num_jobs, first_gpu))
        elif executor is None and place.world_size > 1 and uses_gpu:
            claim_gpu(place.local_rank)
        runner: LocalRunner | ExecutorRunner = local if executor is None else on_executor(local, executor, num_jobs)
        return run_job(parts, runner, user_path(folder).resolve(), place, overwrite, progress, rejected)


def _check_call(parts: Mapping[str, Any], extractors: Any, batch_duration: float | None, num_jobs: int) -> None:
    for part, cuts in parts.items():
        if not isinstance(cuts, CutSet):
            raise ConfigError(f"cuts must be a CutSet, not {type(cuts).__name__}. Use prepare() or CutSet.from_file().")
        if not isinstance(part, str) or not re.fullmatch(r"[\w.-]*", part):
            raise ConfigError(f"The part name {part!r} becomes a file name: use letters, digits, '_', '-' and '.'.")
    if not isinstance(extractors, Mapping) or not extractors:
        raise ConfigError('extractors must name at least one field, as in {"snac": SnacExtractor()}.')
    for name, extractor in extractors.items():
        check_name(name)
        if not isinstance(extractor, ModelExtractor):
            raise ConfigError(
                f"The field {name!r} needs one of lhotse_ext's extractors, not {type(extractor).__name__}. "
                "For Lhotse's own, use cuts.compute_and_store_features()."
            )
    if batch_duration is not None and not batch_duration > 0:
        raise ConfigError(f"batch_duration must be above 0 seconds, not {batch_duration}.")
    if num_jobs < 1:
        raise ConfigError(f"num_jobs must be at least 1, not {num_jobs}.")
