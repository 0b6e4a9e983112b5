"""Examining recordings on several threads. Decoders and kernels run without the GIL, so no process is needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from lhotse_ext.analysis.clips import Clip, UnreadablePart

_Result = TypeVar("_Result")

# A task holds enough work to repay handing it over, and few enough clips that their arrays take little memory.
_TASK_SECONDS, _TASK_CLIPS = 60, 32


def map_clips(
    function: Callable[[Clip], _Result], clips: Iterable[Clip], threads: int
) -> Iterator[tuple[Clip, _Result]]:
    """Give each clip with its result, in order. Only a few tasks are read ahead."""

    def run(task: list[Clip]) -> list[tuple[Clip, _Result]]:
        return [(clip, function(clip)) for clip in task]

    if threads == 1:
        for task in _tasks(clips):
            yield from run(task)
        return
    pool = ThreadPoolExecutor(threads, "lhotse-ext-analysis")
    running: deque[Future[list[tuple[Clip, _Result]]]] = deque()
    broken = None
    try:
        try:
            for task in _tasks(clips):
                running.append(pool.submit(run, task))
                if len(running) > 2 * threads:
                    yield from running.popleft().result()
        except UnreadablePart as error:  # The clips before the break still count.
            broken = error
        while running:
            yield from running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
    if broken:
        raise broken


def _tasks(clips: Iterable[Clip]) -> Iterator[list[Clip]]:
    task: list[Clip] = []
    seconds = 0.0
    try:
        for clip in clips:
            task.append(clip)
            seconds += clip.duration or 0
            if seconds >= _TASK_SECONDS or len(task) == _TASK_CLIPS:
                yield task
                task, seconds = [], 0.0
    except UnreadablePart:
        yield task
        raise
    yield task
