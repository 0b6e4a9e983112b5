"""Both encoders on a GPU in each precision, beside their packages: ``python -m benchmarks.gpu``."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import whisper

from benchmarks import peers
from benchmarks.inputs import speech_clips, untrained_snac
from benchmarks.tables import Row, print_speeds
from lhotse_ext import SnacExtractor, SnacExtractorConfig, WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.models.devices import exact_inference, in_precision
from lhotse_ext.models.whisper.checkpoint import load_encoder
from lhotse_ext.models.whisper.windows import count_frames

_Encode = Callable[[list[np.ndarray]], list[np.ndarray]]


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
        return f"{np.mean(found == expected):.2%} equal"
    return f"within {np.abs(found - expected).max():.0e}"


def snac_package(model: str, device: torch.device, precision: str) -> _Encode:
    """A clip at a time, as padding a batch would change its codes."""
    encode = peers.snac_package(model, str(device))

    def encode_all(clips: list[np.ndarray]) -> list[np.ndarray]:
        with in_precision(device, precision):
            return list(map(encode, clips))

    return encode_all


def openai_whisper(model: str, device: torch.device, precision: str) -> _Encode:
    """In batches of 16, with the weights cast once."""
    encoder, dtype = load_encoder(model).to(device), getattr(torch, precision)
    for module in encoder.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv1d):
            module.to(dtype)
    mel = partial(whisper.log_mel_spectrogram, n_mels=encoder.conv1.in_channels, device=device)

    def encode_all(clips: list[np.ndarray]) -> list[np.ndarray]:
        results = []
        for batch in (clips[first : first + 16] for first in range(0, len(clips), 16)):
            states = encoder(torch.stack([mel(whisper.pad_or_trim(clip)) for clip in batch]).to(dtype))
            results += [
                row[: count_frames(len(clip))].float().cpu().numpy() for row, clip in zip(states, batch, strict=True)
            ]
        return results

    return encode_all


def on_device(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """Float32 means without TensorFloat-32, for the packages too."""
    device, snac = torch.device(options.device), untrained_snac(scratch)
    for kind, config, model, package, load in [
        (SnacExtractor, SnacExtractorConfig, snac, "snac", snac_package),
        (WhisperExtractor, WhisperExtractorConfig, options.whisper, "openai-whisper", openai_whisper),
    ]:
        expected = None
        for precision in ("float32", "float16", "bfloat16"):
            ours = kind(config(model, options.device, precision=precision))
            clips = speech_clips(ours.sampling_rate, options.clips)
            audio = sum(map(len, clips)) / ours.sampling_rate
            with exact_inference(device):
                peer_seconds, theirs = timed(partial(load(model, device, precision), clips))
            expected = theirs if expected is None else expected
            seconds, found = timed(partial(ours.encode_batch, clips, ours.sampling_rate))
            notes = f"Against float32: ours {agreement(found, expected)}, the peer {agreement(theirs, expected)}"
            yield Row(f"{kind.name} on {device}, {precision}", audio / seconds, {package: audio / peer_seconds}, notes)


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
