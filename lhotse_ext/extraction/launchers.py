"""Where a job's worker runs: in this process, in the pool of processes behind ``-j``, or as tasks on Dask."""

import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from lhotse_ext.audio.commands import allow_commands, commands_allowed
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extraction.job import Job
from lhotse_ext.extraction.progress import Progress
from lhotse_ext.extraction.worker import Extractors, Item, Pace, Worker, WorkerOutcome
from lhotse_ext.store.provenance import Provenance
from lhotse_samplers.ranks import Rank

_TASK_SECONDS = 40  # Long enough for a sizeable shard, short enough to move the progress bar.

_log = logging.getLogger(__name__)


@contextmanager
def runner_for(
    extractors: Extractors, batch_duration: float | None, num_jobs: int, executor: Any, rank: Rank
) -> Iterator["Runner"]:
    """The runner that the arguments of :func:`lhotse_ext.extract` ask for. Within the block, SIGTERM saves its work."""
    local = LocalRunner(extractors, batch_duration)
    uses_gpu = any(each.config.device != "cpu" for each in extractors.values())
    with workers_for(local, num_jobs, executor, rank, uses_gpu) as workers:
        yield ExecutorRunner(workers) if workers else local


@contextmanager
def workers_for(
    resident: object, num_jobs: int, executor: Any, rank: Rank, uses_gpu: bool
) -> Iterator["Workers | None"]:
    """The workers that any job's arguments ask for, or None if it is to run in this process.

    Within the block, SIGTERM raises ``SystemExit``, so that the job can save its work.
    """
    with _exit_on_sigterm(), ExitStack() as stack:
        if executor is None and num_jobs > 1:
            executor = stack.enter_context(_process_pool(num_jobs, rank.local_rank * num_jobs if uses_gpu else None))
        elif executor is None and rank.world_size > 1 and uses_gpu:
            _claim_gpu(rank.local_rank)
        yield None if executor is None else Workers(resident, executor, num_jobs)


class Workers:
    """Calls the methods of an object on a Dask client or a ``concurrent.futures`` executor.

    :param resident: each worker gets a copy of it, whose models stay loaded between calls.
    :ivar count: tells how many calls run at once, which may change.
    """

    def __init__(self, resident: object, executor: Any, num_jobs: int) -> None:
        # It is sent as bytes, which a worker can compare with those of the models that it has loaded already.
        self._resident = pickle.dumps((uuid.uuid4(), resident))
        if hasattr(executor, "get_executor"):
            self._executor = executor.get_executor(pure=False)
            self.count: Callable[[], int] = lambda: sum(executor.nthreads().values())
        elif isinstance(executor, Executor):
            self._executor, self.count = executor, lambda: max(num_jobs, getattr(executor, "_max_workers", 1))
        else:
            raise ConfigError(f"executor must be a Dask Client or a concurrent.futures.Executor, not {executor!r}.")

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Queue a call. :func:`result_of` gives its result."""
        return self._executor.submit(_call, self._resident, method, pickle.dumps(arguments), commands_allowed())

    def ask(self, method: str) -> Any:
        """Make a call, and wait for it."""
        if not self.count():
            _log.warning("The cluster has no workers yet. Waiting for one.")
        return result_of(self.submit(method))


class LocalRunner:
    """Runs the worker in this process."""

    def __init__(self, extractors: Extractors, batch_duration: float | None) -> None:
        self._extractors = extractors
        self._batch_duration = batch_duration
        self._worker: Worker | None = None

    def provenance(self) -> dict[str, dict[str, Any]]:
        """Each field's provenance. This loads the models."""
        return {field: extractor.provenance() for field, extractor in self._extractors.items()}

    def run(self, job: Job, items: Iterable[Item], progress: Progress | None = None) -> WorkerOutcome:
        if self._worker is None:
            for field, provenance in self.provenance().items():
                if changes := Provenance(job.wanted[field]).differences(Provenance(provenance)):
                    raise ConfigError(
                        f"The workers disagree about the field {field!r}: {changes}. "
                        "Give every machine the same model files."
                    )
            self._worker = Worker(job, self._extractors, self._batch_duration)
        return self._worker.run(items, progress.advance if progress else lambda seconds: None)

    def timed_run(self, job: Job, items: Iterable[Item]) -> tuple[WorkerOutcome, float]:
        self.provenance()  # Loading the models is not part of a task's pace.
        began = time.monotonic()
        return self.run(job, items), time.monotonic() - began


class ExecutorRunner:
    """Hands a :class:`LocalRunner` stretches of the corpus as tasks, to whichever worker is free."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def provenance(self) -> dict[str, dict[str, Any]]:
        return self._workers.ask("provenance")

    def run(self, job: Job, items: Iterable[Item], progress: Progress) -> WorkerOutcome:
        outcome = WorkerOutcome()
        running: dict[Future[tuple[WorkerOutcome, float]], float] = {}
        pace = Pace(_TASK_SECONDS, first=60)
        remaining = iter(items)
        try:
            while True:
                workers = max(1, self._workers.count())
                while len(running) <= workers:  # One more than there are workers, so that none waits.
                    # Tasks shrink towards the end, so that the workers finish together.
                    unassigned = progress.seconds_left - sum(running.values())
                    task, seconds = _take(remaining, min(pace.audio_seconds, unassigned / (2 * workers)))
                    if not task:
                        break
                    running[self._workers.submit("timed_run", job, task)] = seconds
                if not running:
                    return outcome
                for future in wait(running, timeout=5, return_when=FIRST_COMPLETED).done:
                    task_outcome, elapsed = result_of(future)
                    outcome.add(task_outcome)
                    pace.record(running[future], elapsed)
                    progress.advance(running.pop(future))
        finally:
            for future in running:
                future.cancel()


Runner = LocalRunner | ExecutorRunner


def result_of(future: Future[Any]) -> Any:
    """What a call on a worker has returned, or its error."""
    try:
        return future.result()
    except Exception as error:
        # Dask is optional, so its KilledWorker is known by name. A task that is lost with its scheduler is cancelled.
        if type(error).__name__ != "KilledWorker" and not isinstance(error, CancelledError):
            raise
        raise DataError(
            f"The cluster gave up a task ({error!r}): its workers kept dying, or it was shut down. "
            "Finished cuts are kept: see the workers' logs, and run again."
        ) from error


def _take(items: Iterator[Item], enough: float) -> tuple[list[Item], float]:
    taken, seconds = [], 0.0
    for item in items:
        taken.append(item)
        seconds += item.cut.duration
        if seconds >= enough:
            break
    return taken, seconds


_resident: dict[bytes, Any] = {}  # The latest job's models, which stay loaded between its tasks.
_resident_lock = threading.Lock()


def _call(pickled: bytes, method: str, arguments: bytes, run_commands: bool) -> Any:
    with _resident_lock:
        if pickled not in _resident:
            _resident.clear()
            _resident[pickled] = pickle.loads(pickled)[1]
        resident = _resident[pickled]
    with allow_commands(run_commands):  # A cluster's workers were not started by the process that allowed them.
        return getattr(resident, method)(*pickle.loads(arguments))


def _claim_gpu(place: int) -> None:
    """Make ``"auto"`` and ``"cuda"`` mean the GPU with the number ``place``, modulo the number of GPUs."""
    if torch.cuda.is_available():
        torch.cuda.set_device(place % torch.cuda.device_count())


class _Pool(ProcessPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return super().submit(_run_or_exit, function, *arguments, **keywords)

    def stop(self) -> None:
        for process in list((self._processes or {}).values()):
            process.terminate()
        self.shutdown(cancel_futures=True)


@contextmanager
def _process_pool(size: int, first_gpu: int | None) -> Iterator[ProcessPoolExecutor]:
    """Start ``size`` processes, which take the GPUs from ``first_gpu`` on, if any, and divide torch's threads."""
    context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork.
    threads = max(1, torch.get_num_threads() // size)
    next_gpu = None if first_gpu is None else context.Value("i", first_gpu)
    pool = _Pool(size, context, _start, (next_gpu, threads))
    try:
        for _ in range(size):  # The pool starts a process for each waiting task: let them all start at once.
            pool.submit(os.getpid)
        yield pool
    except BrokenProcessPool as error:
        raise DataError(
            "A worker process died; the usual cause is too little memory for this many jobs. Finished cuts are "
            "kept: run again, with fewer jobs. A script that passes num_jobs must make that call under "
            '`if __name__ == "__main__":`.'
        ) from error
    finally:
        pool.stop()


def _start(next_gpu: Any, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C, and passes it on as SIGTERM.
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    if next_gpu is not None:
        with next_gpu.get_lock():
            place, next_gpu.value = next_gpu.value, next_gpu.value + 1
        _claim_gpu(place)


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _run_or_exit(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        with _exit_on_sigterm():
            return function(*arguments, **keywords)
    except SystemExit:  # The pool would report this as the task's error and start the next task.
        os._exit(128 + signal.SIGTERM)


def _exit(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # A second signal must not interrupt the saving.
    raise SystemExit(128 + number)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Schedulers send SIGTERM before they kill a job. Here it raises ``SystemExit``, unless the program handles it."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
