"""The pool behind ``-j``: processes that share the cores and GPUs, and save their work when stopped."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

import torch

from lhotse_ext.errors import DataError
from lhotse_ext.extraction.signals import exit_on_sigterm


def claim_gpu(place: int) -> None:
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
def process_pool(size: int, first_gpu: int | None) -> Iterator[ProcessPoolExecutor]:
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
            "kept: run again, with fewer jobs. A script that passes num_jobs must call extract() under "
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
        claim_gpu(place)


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _run_or_exit(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        with exit_on_sigterm():
            return function(*arguments, **keywords)
    except SystemExit:  # The pool would report this as the task's error and start the next task.
        os._exit(128 + signal.SIGTERM)
