"""Mimi's encoder beside transformers, with the trained weights: ``python -m benchmarks.mimi``."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.inputs import speech, speech_clips
from benchmarks.race import TUNED_MALLOC, Contender, race
from benchmarks.tables import Row, print_speeds
from lhotse_ext import MimiExtractor, MimiExtractorConfig

RATE = 24000
MODEL = "kyutai/mimi"


def ours() -> Callable:
    return partial(MimiExtractor(MimiExtractorConfig(MODEL, "cpu")).encode, sampling_rate=RATE)


def by_transformers() -> Callable:
    from transformers import MimiModel

    model = MimiModel.from_pretrained(MODEL).eval()
    return lambda clip: model.encode(torch.from_numpy(clip)[None, None], num_quantizers=8).audio_codes[0].T.numpy()


def rows(scratch: Path) -> Iterator[Row]:
    contenders = {
        "ours": Contender(ours),
        "transformers": Contender(by_transformers),
        "transformers with tuned malloc": Contender(by_transformers, TUNED_MALLOC),
    }
    cases = [("clips of 2-10 s", speech_clips(RATE), 3), ("one clip of 60 s", [speech(RATE)[: 60 * RATE]], 1)]
    for work, clips, rounds in cases:
        results = race(contenders, clips, rounds)
        speeds = {name: sum(map(len, clips)) / RATE / result.seconds for name, result in results.items()}
        equal = np.concatenate(results["ours"].outputs) == np.concatenate(results["transformers"].outputs)
        yield Row(f"Mimi, {work}", speeds.pop("ours"), speeds, f"{equal.sum():,} of {equal.size:,} codes equal")


if __name__ == "__main__":
    print_speeds(rows)
