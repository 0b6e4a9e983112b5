"""SNAC's 24 kHz encoder on one core and on two: ``python -m benchmarks.snac_encoder``."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import limits, peers
from benchmarks.inputs import speech_clips, untrained_snac
from benchmarks.race import TUNED_MALLOC, Contender, race
from benchmarks.tables import Row, print_speeds
from lhotse_ext import SnacExtractor, SnacExtractorConfig

RATE = 24000
GFLOP = 4.65  # Of the model's matrix products, for a second of audio. Our kernels need 3.99 for the same result.


def ours(model: str, method: str) -> Callable:
    return partial(getattr(SnacExtractor(SnacExtractorConfig(model, "cpu")), method), sampling_rate=RATE)


def one_core(scratch: Path) -> Iterator[Row]:
    clips, model = speech_clips(RATE, 5), untrained_snac(scratch)
    encoders = {
        "ours": Contender(partial(ours, model, "encode")),
        "snac": Contender(partial(peers.snac_package, model)),
        "snac with tuned malloc": Contender(partial(peers.snac_package, model), TUNED_MALLOC),
        "ONNX Runtime": Contender(partial(peers.snac_onnx, model, scratch), TUNED_MALLOC),
    }
    results = race(encoders | {"limits": Contender(limits.all_three)}, clips, rounds=3, warm_up=clips[:3])

    audio = sum(map(len, clips)) / RATE
    speeds = {name: audio / results[name].seconds for name in encoders}
    rates = {name: sum(results[name].outputs) / results[name].seconds for name in ("peak", "numpy", "torch")}
    equal = {
        name: np.concatenate(results[name].outputs) == np.concatenate(results["snac"].outputs) for name in encoders
    }
    if min(map(np.mean, equal.values())) < 0.99:
        raise SystemExit("A contender gives other codes than snac.")
    speed = speeds.pop("ours")
    notes = (
        f"{equal['ours'].sum():,} of {equal['ours'].size:,} codes equal snac's. "
        f"{speed * GFLOP / rates['peak']:.0%} of the core's limit of {rates['peak']:.0f} GFLOP/s "
        f"(a large product reaches {rates['numpy']:.0f} in numpy, {rates['torch']:.0f} in torch)"
    )
    yield Row("SNAC, one core", speed, speeds, notes)


def two_cores(scratch: Path) -> Iterator[Row]:
    clips, model = speech_clips(RATE, 25), untrained_snac(scratch)  # About a batch of `extract`.
    audio = sum(map(len, clips)) / RATE
    loaders = {"ours": partial(ours, model, "encode_batch"), "peak": partial(limits.peak, audio * GFLOP)}
    contenders = {f"{name} {cores}": Contender(loaders[name], cores=cores) for cores in (1, 2) for name in loaders}
    seconds = {name: result.seconds for name, result in race(contenders, [clips], rounds=15).items()}
    notes = f"Bare multiply-adds gain {seconds['peak 1'] / seconds['peak 2']:.2f} from the second core"
    yield Row("SNAC, two cores", audio / seconds["ours 2"], {"one core": audio / seconds["ours 1"]}, notes)


if __name__ == "__main__":
    print_speeds(one_core, two_cores)
