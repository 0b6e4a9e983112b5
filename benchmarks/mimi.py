"""Mimi's encoder beside transformers, with the trained weights: ``python -m benchmarks.mimi``."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.inputs import speech_clips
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
    """Both run in torch, so each row gives them the same allocator."""
    clips = speech_clips(RATE, 5)
    seconds = sum(map(len, clips)) / RATE
    for work, malloc in [("Mimi", {}), ("Mimi, both with tuned malloc", TUNED_MALLOC)]:
        results = race({"ours": Contender(ours, malloc), "theirs": Contender(by_transformers, malloc)}, clips, rounds=3)
        equal = np.concatenate(results["ours"].outputs) == np.concatenate(results["theirs"].outputs)
        peers = {"transformers": seconds / results["theirs"].seconds}
        yield Row(work, seconds / results["ours"].seconds, peers, f"{equal.sum():,} of {equal.size:,} codes equal")


if __name__ == "__main__":
    print_speeds(rows)
