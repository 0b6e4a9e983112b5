"""The stock packages on a device, as a careful user would call them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
import whisper

from benchmarks import peers
from lhotse_ext.models.devices import exact_inference, in_precision
from lhotse_ext.models.whisper.checkpoint import load_encoder
from lhotse_ext.models.whisper.windows import count_frames

EncodeAll = Callable[[list[np.ndarray]], list[np.ndarray]]

_BATCH = 16


def snac_package(model: str, device: torch.device, precision: str = "float32") -> EncodeAll:
    """It takes a clip at a time, because padding a batch would change its codes."""
    encode = peers.snac_package(model, str(device))

    def encode_all(clips: list[np.ndarray]) -> list[np.ndarray]:
        with exact_inference(device), in_precision(device, precision):
            return [encode(clip) for clip in clips]

    return encode_all


def openai_whisper(model: str, device: torch.device, precision: str = "float32") -> EncodeAll:
    """It takes batches of 16, and its weights are cast once."""
    encoder, dtype = load_encoder(model).to(device), getattr(torch, precision)
    for module in encoder.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv1d):
            module.to(dtype)
    mel = partial(whisper.log_mel_spectrogram, n_mels=encoder.conv1.in_channels, device=device)

    def encode_all(clips: list[np.ndarray]) -> list[np.ndarray]:
        results = []
        for first in range(0, len(clips), _BATCH):
            batch = clips[first : first + _BATCH]
            with exact_inference(device):
                states = encoder(torch.stack([mel(whisper.pad_or_trim(clip)) for clip in batch]).to(dtype))
            for row, clip in zip(states, batch, strict=True):
                results.append(row[: count_frames(len(clip))].float().cpu().numpy())
        return results

    return encode_all


def plain_script(files: list[Path], whisper_all: EncodeAll, snac_all: EncodeAll, output: Path) -> list[np.ndarray]:
    """Read, resample, encode and save, a batch of files at a time. It returns the codes."""
    output.mkdir()
    all_codes = []
    for first in range(0, len(files), _BATCH):
        batch = files[first : first + _BATCH]
        audio = [soundfile.read(path, dtype="float32") for path in batch]
        states = whisper_all([soxr.resample(samples, rate, 16000) for samples, rate in audio])
        codes = snac_all([soxr.resample(samples, rate, 24000) for samples, rate in audio])
        for path, embedding, frames in zip(batch, states, codes, strict=True):
            np.save(output / f"{path.stem}-whisper.npy", embedding.astype(np.float16))
            np.save(output / f"{path.stem}-snac.npy", frames)
        all_codes += codes
    return all_codes
