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


def ours(model: str, window: str = "full", backend: str = "auto") -> peers.Encode:
    config = WhisperExtractorConfig(model, "cpu", window=window, backend=backend)
    return partial(WhisperExtractor(config).encode, sampling_rate=RATE)


def against_peers(size: str, clips: list[np.ndarray], scratch: Path, entries: dict[str, dict]) -> Iterator[Row]:
    """A row for each of ``entries``: its name, and our settings. The first lists every peer."""
    model = f"openai/whisper-{size}"
    loaders = {
        "openai-whisper": partial(peers.openai_whisper, model),
        "transformers": partial(peers.transformers_whisper, model),
        "ONNX Runtime": partial(peers.whisper_onnx, model, scratch),
        "CTranslate2": partial(peers.whisper_ctranslate2, model, scratch),
    }
    contenders = {name: Contender(load, TUNED_MALLOC) for name, load in loaders.items()}
    contenders |= {name: Contender(partial(ours, model, **settings)) for name, settings in entries.items()}
    results = race(contenders, clips, rounds=3)

    speeds = {name: sum(map(len, clips)) / RATE / result.seconds for name, result in results.items()}
    states = {name: torch.from_numpy(np.concatenate(result.outputs)) for name, result in results.items()}
    differences = {name: (each - states["openai-whisper"]).abs().max() for name, each in states.items()}
    if max(differences[name] for name in loaders) > 0.05:
        raise SystemExit(f"A peer gives other values than openai-whisper: {differences}")
    others = {name: speeds[name] for name in loaders}
    best = max(others, key=speeds.__getitem__)
    for name, settings in entries.items():
        notes = f"Within {differences[name]:.0e} of openai-whisper (the best peer: {differences[best]:.0e})"
        if "window" in settings:
            notes = f"Mean cosine {torch.cosine_similarity(states[name], states['openai-whisper']).mean():.3f}"
        yield Row(f"Whisper {size}, {name}", speeds[name], others, notes)
        others = {best: speeds[best]}


def short_clips(size: str, scratch: Path) -> Iterator[Row]:
    count = 9 if size == "tiny" else 3  # The peers take seconds for a clip of the larger models.
    return against_peers(size, speech_clips(RATE, count), scratch, {"`full`": {}, "`fit`": {"window": "fit"}})


def long_clips(scratch: Path) -> Iterator[Row]:
    clips = np.split(speech(RATE)[: 63 * RATE], [14 * RATE, 35 * RATE])
    entries = {"`full`, clips of 14-28 s": {}, "the same with `backend: kernels`": {"backend": "kernels"}}
    return against_peers("tiny", clips, scratch, entries)


if __name__ == "__main__":
    print_speeds(*(partial(short_clips, size) for size in sys.argv[1:] or SIZES), long_clips)
