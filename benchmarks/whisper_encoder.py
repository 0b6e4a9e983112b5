"""Whisper's encoder on one core, in float32: ``python -m benchmarks.whisper_encoder [SIZE ...]``."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import peers
from benchmarks.inputs import speech, speech_clips
from benchmarks.race import TUNED_MALLOC, Contender, race
from benchmarks.tables import Row, print_speeds
from lhotse_ext import WhisperExtractor, WhisperExtractorConfig

RATE = 16000
SIZES = ("tiny", "base", "small")


def ours(model: str, window: str) -> peers.Encode:
    return partial(WhisperExtractor(WhisperExtractorConfig(model, "cpu", window=window)).encode, sampling_rate=RATE)


def against_peers(size: str, clips: list[np.ndarray], scratch: Path, label: str = "") -> Iterator[Row]:
    model = f"openai/whisper-{size}"
    loaders = {
        "openai-whisper": partial(peers.openai_whisper, model),
        "transformers": partial(peers.transformers_whisper, model),
        "ONNX Runtime": partial(peers.whisper_onnx, model, scratch),
        "CTranslate2": partial(peers.whisper_ctranslate2, model, scratch),
    }
    contenders = {name: Contender(load, TUNED_MALLOC) for name, load in loaders.items()}
    contenders |= {window: Contender(partial(ours, model, window)) for window in ("full", "fit")}
    results = race(contenders, clips, rounds=3)

    speeds = {name: sum(map(len, clips)) / RATE / result.seconds for name, result in results.items()}
    states = {name: torch.from_numpy(np.concatenate(result.outputs)) for name, result in results.items()}
    differences = {name: (each - states["openai-whisper"]).abs().max() for name, each in states.items()}
    if max(differences[name] for name in loaders) > 0.05:
        raise SystemExit(f"A peer gives other values than openai-whisper: {differences}")
    others = {name: speeds[name] for name in loaders}
    best = max(others, key=speeds.__getitem__)
    cosine = torch.cosine_similarity(states["fit"], states["openai-whisper"]).mean()
    within = f"Within {differences['full']:.0e} of openai-whisper (the best peer: {differences[best]:.0e})"
    yield Row(f"Whisper {size}, `full`{label}", speeds["full"], others, within)
    yield Row(f"Whisper {size}, `fit`{label}", speeds["fit"], {best: speeds[best]}, f"Mean cosine {cosine:.3f}")


def short_clips(size: str, scratch: Path) -> Iterator[Row]:
    count = 9 if size == "tiny" else 3  # The peers take seconds for a clip of the larger models.
    return against_peers(size, speech_clips(RATE, count), scratch)


def long_clips(scratch: Path) -> Iterator[Row]:
    """Beyond 12 s, ``full`` runs in torch."""
    clips = np.split(speech(RATE)[: 63 * RATE], [14 * RATE, 35 * RATE])
    return against_peers("tiny", clips, scratch, ", clips of 14-28 s")


if __name__ == "__main__":
    print_speeds(*(partial(short_clips, size) for size in sys.argv[1:] or SIZES), long_clips)
