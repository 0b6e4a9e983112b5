"""Rounding error of ``full`` beside that of the references: ``python -m benchmarks.whisper_rounding``."""

import numpy as np
import torch
import whisper
from transformers import WhisperModel

from benchmarks import peers
from benchmarks.inputs import speech
from benchmarks.tables import print_table
from benchmarks.whisper_encoder import RATE, ours

MODEL, CLIPS = "openai/whisper-tiny", 16


def rows(seconds: int) -> list[list[str]]:
    starts = np.linspace(0, len(speech(RATE)) - seconds * RATE, CLIPS).astype(int)
    clips = [speech(RATE)[start:][: seconds * RATE] for start in starts]
    double = WhisperModel.from_pretrained(MODEL, dtype=torch.float64).encoder
    mels = (whisper.log_mel_spectrogram(whisper.pad_or_trim(clip)).double() for clip in clips)
    exact = np.stack([double(mel[None]).last_hidden_state[0, : 50 * seconds] for mel in mels])
    encoders = {
        "openai-whisper": peers.openai_whisper(MODEL),
        "transformers": peers.transformers_whisper(MODEL),
        "lhotse-ext": ours(MODEL, "full"),
    }
    if seconds == 30:  # With no room for a margin, `fit` differs only in using the kernels.
        encoders["lhotse-ext's kernels, unused here"] = ours(MODEL, "fit")
    states = {name: np.stack([encode(clip) for clip in clips]) for name, encode in encoders.items()}
    table = []
    for name, found in states.items():
        error, apart = np.abs(found - exact), np.abs(found - states["openai-whisper"])
        compared = f"{apart.max():.1e}; {(apart > 1e-3).sum()} of {apart.size:,}" if apart.any() else "equal"
        table.append([f"{seconds} s", name, f"{error.mean():.1e}", f"{error.max():.1e}", compared])
    return table


if __name__ == "__main__":
    heads = ["Clips", "", "Mean error", "Largest error", "Largest difference from openai-whisper; values over 1e-3"]
    with torch.no_grad():
        print_table(heads, rows(12) + rows(30))
