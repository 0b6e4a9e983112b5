"""SNAC's 24 kHz encoder on one core, beside the snac package: ``python -m benchmarks.snac_encoder``."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.race import TUNED_MALLOC, machine, race, speech_clips
from lhotse_ext import SnacExtractor, SnacExtractorConfig
from lhotse_ext.models.snac.codec import SNAC
from lhotse_ext.models.snac.layout import to_frames
from lhotse_ext.models.snac.untrained import write_untrained_checkpoint

RATE = 24000


def ours(model: str) -> Callable[[np.ndarray], np.ndarray]:
    return partial(SnacExtractor(SnacExtractorConfig(model, "cpu")).encode, sampling_rate=RATE)


def package(model: str) -> Callable[[np.ndarray], np.ndarray]:
    snac = SNAC.from_pretrained(model)

    def encode(clip: np.ndarray) -> np.ndarray:
        levels = snac.encode(torch.from_numpy(clip)[None, None])
        return to_frames([codes[0].numpy() for codes in levels], snac.vq_strides)

    return encode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: untrained weights, which cost the same to run")
    parser.add_argument("--audio", type=Path, help="a folder of mono speech files; default: the demo corpus")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    clips = speech_clips(RATE, options.audio)
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or str(write_untrained_checkpoint(Path(scratch), clips[2]))
        contenders = {
            "snac": (partial(package, model), {}),
            "snac, tuned malloc": (partial(package, model), TUNED_MALLOC),
            "lhotse-ext": (partial(ours, model), {}),
        }
        results = race(contenders, clips, options.rounds)

    audio = sum(map(len, clips)) / RATE
    best_peer = min(seconds for name, (seconds, _) in results.items() if name.startswith("snac"))
    expected = np.concatenate(results["snac"][1])
    print(f"SNAC 24 kHz, one core, {audio:.0f} s in clips of 2-10 s ({machine()})\n")
    print("| | Real time | Against the best peer | Codes equal to snac's |\n|---|---|---|---|")
    for name, (seconds, codes) in results.items():
        equal = (np.concatenate(codes) == expected).sum()
        print(f"| {name} | {audio / seconds:.1f}x | {best_peer / seconds:.2f}x | {equal:,} of {expected.size:,} |")


if __name__ == "__main__":
    main()
