"""Whisper's encoder on one core, beside openai-whisper: ``python -m benchmarks.whisper_encoder``."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import whisper

from benchmarks.race import TUNED_MALLOC, machine, race, speech_clips
from lhotse_ext import WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.models.whisper.checkpoint import load_encoder

RATE = 16000


def ours(model: str, window: str) -> Callable[[np.ndarray], np.ndarray]:
    return partial(WhisperExtractor(WhisperExtractorConfig(model, "cpu", window=window)).encode, sampling_rate=RATE)


def package(model: str) -> Callable[[np.ndarray], np.ndarray]:
    encoder = load_encoder(model)  # openai-whisper's own module, with the hub's weights.

    def encode(clip: np.ndarray) -> np.ndarray:
        mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(clip), encoder.conv1.in_channels)
        return encoder(mel[None])[0, : -(-len(clip) // 320)].numpy()

    return encode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--audio", type=Path, help="a folder of mono speech files; default: the demo corpus")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    clips = speech_clips(RATE, options.audio)
    contenders = {
        "openai-whisper": (partial(package, options.model), {}),
        "openai-whisper, tuned malloc": (partial(package, options.model), TUNED_MALLOC),
        "lhotse-ext `full`": (partial(ours, options.model, "full"), {}),
        "lhotse-ext `fit`": (partial(ours, options.model, "fit"), {}),
    }
    results = race(contenders, clips, options.rounds)

    audio = sum(map(len, clips)) / RATE
    best_peer = min(seconds for name, (seconds, _) in results.items() if name.startswith("openai"))
    expected = torch.from_numpy(np.concatenate(results["openai-whisper"][1]))
    print(f"{options.model}, float32, one core, {audio:.0f} s in clips of 2-10 s ({machine()})\n")
    print("| | Real time | Against the best peer | Largest difference | Mean cosine |\n|---|---|---|---|---|")
    for name, (seconds, outputs) in results.items():
        found = torch.from_numpy(np.concatenate(outputs))
        difference, cosine = (found - expected).abs().max(), torch.cosine_similarity(found, expected).mean()
        print(f"| {name} | {audio / seconds:.1f}x | {best_peer / seconds:.2f}x | {difference:.1g} | {cosine:.3f} |")


if __name__ == "__main__":
    main()
