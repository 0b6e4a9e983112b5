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

_Function = Callable[[Any], Any]


class Contender(NamedTuple):
    """``load`` is picklable, and returns the function to time.

    It may also return several functions by name, which then share the process and count as contenders of their own.
    """

    load: Callable[[], _Function | Mapping[str, _Function]]
    environment: Mapping[str, str] = {}
    cores: int = 1


class Result(NamedTuple):
    """``times`` has the seconds of each round and input, and ``seconds`` is the sum of each input's median."""

    seconds: float
    outputs: list[Any]
    times: np.ndarray


def race(
    contenders: Mapping[str, Contender], inputs: Sequence[Any], rounds: int, warm_up: Sequence[Any] | None = None
) -> dict[str, Result]:
    """Each contender's seconds for all the inputs, and its outputs.

    Each has a process of its own, pinned to the first cores. They take turns input by input, so that a busy moment
    hits all alike.

    :param warm_up: what each runs first, untimed. By default that is all the inputs.
    """
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name, contender in contenders.items():
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(name, contender.load, contender.cores, theirs)))
        processes[-1].daemon = True
        with patch.dict(os.environ, environment(contender.environment, contender.cores), clear=True):
            processes[-1].start()
        theirs.close()
        pipes |= dict.fromkeys(ours.recv(), ours)

    def turn(name: str, each: Any) -> tuple[float, Any]:
        pipes[name].send((name, each))
        return pipes[name].recv()

    for each in inputs if warm_up is None else warm_up:
        for name in pipes:
            turn(name, each)
    times = {name: np.zeros((rounds, len(inputs))) for name in pipes}
    outputs: dict[str, list] = {name: [None] * len(inputs) for name in pipes}
    for number in range(rounds):
        for i, each in enumerate(inputs):
            for name in pipes:
                times[name][number, i], outputs[name][i] = turn(name, each)
    for pipe in set(pipes.values()):
        pipe.send(None)
    for process in processes:
        process.join()  # The next race must not share the cores or the memory with this one's end.
    return {name: Result(float(np.median(times[name], axis=0).sum()), outputs[name], times[name]) for name in pipes}


def environment(settings: Mapping[str, str], cores: int) -> dict[str, str]:
    """This process's, with glibc's default malloc and a thread for each core, unless ``settings`` say otherwise."""
    inherited = {key: value for key, value in os.environ.items() if key not in TUNED_MALLOC}
    return {**inherited, "OMP_NUM_THREADS": str(cores), "OPENBLAS_NUM_THREADS": str(cores), **settings}


def pin(cores: int) -> None:
    """Keep this process, and those that it starts, on the first ``cores``."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def _serve(own_name: str, load: Callable[[], Any], cores: int, pipe: Any) -> None:
    pin(cores)
    loaded = load()
    functions = loaded if isinstance(loaded, Mapping) else {own_name: loaded}
    pipe.send(list(functions))
    with torch.no_grad():
        for name, each in iter(pipe.recv, None):
            began = time.perf_counter()
            output = functions[name](each)
            pipe.send((time.perf_counter() - began, output))
