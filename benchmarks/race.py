"""Timing several implementations against each other on one core, on the same clips, in the same run."""

import multiprocessing
import os
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch

import lhotse_ext

#: Makes glibc keep freed memory. Without it, page faults take half the time of torch's convolutions.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}

#: A picklable function that loads a model and returns its encode function, and the environment to run it in.
Contender = tuple[Callable[[], Callable[[np.ndarray], Any]], Mapping[str, str]]


def speech_clips(rate: int, folder: Path | None = None) -> list[np.ndarray]:
    """Nine clips of about 2, 3, ... 10 s, cut from the audio in ``folder`` or else from the demo corpus."""
    folder = folder or Path(lhotse_ext.__file__).parent / "demo_corpus" / "audio"
    files = [soundfile.read(path, dtype="float32") for path in sorted(folder.iterdir())]
    speech = np.concatenate([soxr.resample(samples, own_rate, rate) for samples, own_rate in files])
    ends = np.cumsum(np.linspace(2.01, 9.99, 9) * rate).astype(int)
    return np.split(np.resize(speech, ends[-1]), ends[:-1])


def race(contenders: Mapping[str, Contender], clips: list[np.ndarray], rounds: int) -> dict[str, tuple[float, list]]:
    """Each contender's seconds for all the clips, and its outputs.

    Each has a process of its own, pinned to the same core. They take turns clip by clip, so that a busy moment
    hits all alike, and a clip's time is the median of the rounds after a first one for warming up.
    """
    context, pipes, inherited = multiprocessing.get_context("spawn"), {}, dict(os.environ)
    for name, (load, environment) in contenders.items():
        for key in TUNED_MALLOC:
            os.environ.pop(key, None)
        os.environ.update(environment)
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(load, theirs), daemon=True).start()
        theirs.close()
        pipes[name].recv()
    os.environ.clear()
    os.environ.update(inherited)

    times = {name: np.zeros((rounds + 1, len(clips))) for name in contenders}
    outputs: dict[str, list] = {name: [None] * len(clips) for name in contenders}
    for number in range(rounds + 1):
        for i, clip in enumerate(clips):
            for name, pipe in pipes.items():
                pipe.send(clip)
                times[name][number, i], outputs[name][i] = pipe.recv()
    for pipe in pipes.values():
        pipe.send(None)
    return {name: (float(np.median(times[name][1:], axis=0).sum()), outputs[name]) for name in contenders}


def machine() -> str:
    """The processor and the versions that the figures depend on."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    return f"{processor}, Python {platform.python_version()}, torch {torch.__version__}"


def _serve(load: Callable[[], Callable[[np.ndarray], Any]], pipe: Any) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    encode = load()
    pipe.send("ready")
    with torch.inference_mode():
        while (clip := pipe.recv()) is not None:
            began = time.perf_counter()
            output = encode(clip)
            pipe.send((time.perf_counter() - began, output))
