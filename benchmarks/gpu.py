"""Both encoders on a GPU in each precision, beside their packages: ``python -m benchmarks.gpu``."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import peers
from benchmarks.inputs import speech_clips, untrained_snac
from benchmarks.tables import Row, print_speeds
from lhotse_ext import SnacExtractor, SnacExtractorConfig, WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.models.devices import exact_inference, in_precision


def timed(encode: Callable[[], list[np.ndarray]]) -> tuple[float, np.ndarray]:
    """The median seconds after a warm-up, and the result. Arrays on the host mean that the GPU has finished."""
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        arrays = encode()
        seconds.append(time.perf_counter() - began)
    return float(np.median(seconds[1:])), np.concatenate(arrays)


def agreement(found: np.ndarray, expected: np.ndarray) -> str:
    if found.dtype.kind == "i":
        return f"{np.mean(found == expected):.2%} of codes equal those in float32"
    return f"Within {np.abs(found - expected).max():.0e} of float32"


def on_device(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """The packages take a clip at a time, as padding a batch would change SNAC's codes."""
    device, snac = torch.device(options.device), untrained_snac(scratch)
    for kind, config, model, package, load in [
        (SnacExtractor, SnacExtractorConfig, snac, "snac", peers.snac_package),
        (WhisperExtractor, WhisperExtractorConfig, options.whisper, "openai-whisper", peers.openai_whisper),
    ]:
        peer, expected = load(model, options.device), None
        for precision in ("float32", "float16", "bfloat16"):
            ours = kind(config(model, options.device, precision=precision))
            clips = speech_clips(ours.sampling_rate, options.clips)
            audio = sum(map(len, clips)) / ours.sampling_rate
            with exact_inference(device), in_precision(device, precision):
                peer_seconds, theirs = timed(lambda peer=peer, clips=clips: list(map(peer, clips)))
            expected = theirs if expected is None else expected
            seconds, found = timed(partial(ours.encode_batch, clips, ours.sampling_rate))
            work = f"{kind.name} on {device}, {precision}"
            yield Row(work, audio / seconds, {package: audio / peer_seconds}, agreement(found, expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--whisper", default="openai/whisper-small")
    parser.add_argument("--clips", type=int, default=100)
    options = parser.parse_args()
    if options.device.startswith("cuda"):
        if not torch.cuda.is_available():
            print("Not run: torch sees no CUDA device.")
            return
        print(torch.cuda.get_device_name(options.device))
    print_speeds(partial(on_device, options))


if __name__ == "__main__":
    main()
