"""The speech and the SNAC weights that the benchmarks run on."""

from functools import cache
from pathlib import Path

import numpy as np
import soundfile
import soxr

import lhotse_ext
from lhotse_ext.models.snac.untrained import write_untrained_checkpoint

DEMO_CORPUS = Path(lhotse_ext.__file__).parent / "demo_corpus"


@cache
def speech(rate: int) -> np.ndarray:
    """The demo corpus's two minutes, joined."""
    files = [soundfile.read(path, dtype="float32") for path in sorted(DEMO_CORPUS.glob("audio/*"))]
    return np.concatenate([soxr.resample(samples, own_rate, rate) for samples, own_rate in files])


def speech_clips(rate: int, count: int = 9) -> list[np.ndarray]:
    """Clips whose lengths are spread evenly from 2 to 10 s."""
    ends = np.cumsum(np.linspace(2.01, 9.99, count) * rate).astype(int)
    return np.split(np.resize(speech(rate), ends[-1]), ends[:-1])


def untrained_snac(scratch: Path) -> str:
    """The 24 kHz architecture with untrained weights, which cost the same to run."""
    return str(write_untrained_checkpoint(scratch / "snac", speech_clips(24000)[2]))
