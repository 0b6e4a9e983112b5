"""Timing work on a device, with the share of that time in which the GPU was running a kernel."""

import shutil
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

_POLL_SECONDS = 0.2


class Timing(NamedTuple):
    """A multiple of real time, and the GPU's busy share as text."""

    speed: float
    busy: str


def timed(device: torch.device, work: Callable[[], float]) -> Timing:
    """Time ``work``, which returns its seconds of audio. Its results must be on the host by then."""
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(_watch, _gpu_id(device), done)
        began = time.perf_counter()
        try:
            speed = work() / (time.perf_counter() - began)
        finally:
            done.set()
    percentages = watching.result()
    return Timing(speed, f"{np.mean(percentages):.0f}%" if percentages else "unknown")


def _gpu_id(device: torch.device) -> str | None:
    """What nvidia-smi calls the device. Its numbers differ from torch's under ``CUDA_VISIBLE_DEVICES``."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def _watch(gpu: str | None, done: threading.Event) -> list[int]:
    """The driver's readings until ``done``. There are none without nvidia-smi, or on a slice of a GPU."""
    if gpu is None or shutil.which("nvidia-smi") is None:
        return []
    command = ["nvidia-smi", f"--id={gpu}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    readings = []
    while not done.wait(_POLL_SECONDS):
        readings.append(subprocess.run(command, capture_output=True, text=True).stdout.strip())
    return [int(reading) for reading in readings if reading.isdigit()]
