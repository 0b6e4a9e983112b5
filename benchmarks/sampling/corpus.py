"""Synthetic manifests: log-normal durations, one recording and one transcript for each cut."""

from __future__ import annotations

import gzip
import json
import math
from pathlib import Path

import numpy as np

RATE = 16_000
SNAC_FRAME_SHIFT = 2048 / 24_000
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]


def write_manifest(path: Path, count: int, median: float, seed: int, *, extracted: bool = False) -> Path:
    """Write ``count`` cuts of 0.5 to 30 s (sigma 0.7) unless ``path`` exists; gzip if its name says so.

    :param extracted: give the cuts SNAC codes and ``num_tokens``, and keep them within 2 to 20 s.
    """
    if path.exists():
        return path
    rng = np.random.default_rng(seed)
    shortest, longest = (2, 20) if extracted else (0.5, 30)
    samples = (np.clip(rng.lognormal(np.log(median), 0.7, count), shortest, longest) * RATE).astype(int).tolist()
    words = ["".join(rng.choice(SYLLABLES, rng.integers(1, 4))) for _ in range(100_000)]
    starts = rng.integers(len(words) - 100, size=count).tolist()
    partial = path.with_suffix(".partial")
    with gzip.open(partial, "wt", compresslevel=6) if path.suffix == ".gz" else partial.open("w") as file:
        for number, (size, start) in enumerate(zip(samples, starts, strict=True)):
            text = " ".join(words[start : start + 1 + size * 5 // (2 * RATE)])
            cut = _cut(f"utt-{number:08d}", size, text, f"speaker-{number % 997}")
            if extracted:
                cut["custom"] = _codes(number, cut["duration"], text)
            print(json.dumps(cut), file=file)
    return partial.rename(path)


def _codes(number: int, duration: float, text: str) -> dict:
    frames = math.ceil(duration / SNAC_FRAME_SHIFT)
    array = {"storage_type": "numpy_hdf5", "storage_path": "snac.h5", "storage_key": str(number), "shape": [frames, 7]}
    return {
        "snac": {"array": array, "temporal_dim": 0, "frame_shift": duration / frames, "start": 0},
        "snac_info": {"extractor": "snac", "frame_shift": SNAC_FRAME_SHIFT},
        "num_tokens": 7 * frames + len(text.split()) + 8,
    }


def _cut(cut_id: str, samples: int, text: str, speaker: str) -> dict:
    span = {"id": cut_id, "start": 0, "duration": samples / RATE, "channel": 0}
    return {
        **span,
        "supervisions": [{**span, "recording_id": cut_id, "text": text, "language": "en", "speaker": speaker}],
        "recording": {
            "id": cut_id,
            "sources": [{"type": "file", "channels": [0], "source": f"corpus/{speaker}/{cut_id}.flac"}],
            "sampling_rate": RATE,
            "num_samples": samples,
            "duration": samples / RATE,
            "channel_ids": [0],
        },
        "type": "MonoCut",
    }
