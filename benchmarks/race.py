"""Timing several implementations against each other on the same cores and inputs, in the same run."""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

#: Makes glibc keep freed memory. Without it, page faults take half the time of torch's convolutions.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


class Contender(NamedTuple):
    """``load`` is picklable, and returns the function to time."""

    load: Callable[[], Callable[[Any], Any]]
    environment: Mapping[str, str] = {}
    cores: int = 1


class Result(NamedTuple):
    seconds: float
    outputs: list[Any]


def race(contenders: Mapping[str, Contender], inputs: Sequence[Any], rounds: int) -> dict[str, Result]:
    """Each contender's seconds for all the inputs, and its outputs.

    Each has a process of its own, pinned to the first cores. They take turns input by input, so that a busy moment
    hits all alike, and an input's time is the median of the rounds after a first one for warming up.
    """
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        with patch.dict(os.environ, environment(contender.environment, contender.cores), clear=True):
            context.Process(target=_serve, args=(contender.load, contender.cores, theirs), daemon=True).start()
        theirs.close()
        pipes[name].recv()

    times = {name: np.zeros((rounds + 1, len(inputs))) for name in contenders}
    outputs: dict[str, list] = {name: [None] * len(inputs) for name in contenders}
    for number in range(rounds + 1):
        for i, each in enumerate(inputs):
            for name, pipe in pipes.items():
                pipe.send(each)
                times[name][number, i], outputs[name][i] = pipe.recv()
    for pipe in pipes.values():
        pipe.send(None)
    return {name: Result(float(np.median(times[name][1:], axis=0).sum()), outputs[name]) for name in contenders}


def environment(settings: Mapping[str, str], cores: int) -> dict[str, str]:
    """This process's, with glibc's default malloc and a thread for each core, unless ``settings`` say otherwise."""
    inherited = {key: value for key, value in os.environ.items() if key not in TUNED_MALLOC}
    return {**inherited, "OMP_NUM_THREADS": str(cores), "OPENBLAS_NUM_THREADS": str(cores), **settings}


def pin(cores: int) -> None:
    """Keep this process, and those that it starts, on the first ``cores``."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def _serve(load: Callable[[], Callable[[Any], Any]], cores: int, pipe: Any) -> None:
    pin(cores)
    run = load()
    pipe.send("ready")
    with torch.no_grad():
        while (each := pipe.recv()) is not None:
            began = time.perf_counter()
            output = run(each)
            pipe.send((time.perf_counter() - began, output))
