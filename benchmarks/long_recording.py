"""Peak memory of extracting one long recording: ``python -m benchmarks.long_recording``. Linux only."""

import argparse
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
from lhotse import CutSet, Recording

from benchmarks.inputs import speech, untrained_snac
from benchmarks.tables import machine
from lhotse_ext import SnacExtractor, SnacExtractorConfig, WhisperExtractor, WhisperExtractorConfig, extract

RATE = 48000


def gigabytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--whisper", default="openai/whisper-tiny")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        minute = np.resize(speech(RATE), 60 * RATE)
        with soundfile.SoundFile(folder / "long.wav", "w", RATE, channels=2) as file:
            for _ in range(options.minutes):
                file.write(np.stack([minute, minute / 2], axis=1))
        extractors = {
            "whisper": WhisperExtractor(WhisperExtractorConfig(options.whisper, "cpu")),
            "snac": SnacExtractor(SnacExtractorConfig(untrained_snac(folder), "cpu")),
        }
        for extractor in extractors.values():
            extractor.encode(minute[:100], RATE)

        models, began = gigabytes("VmRSS"), time.perf_counter()
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
        cuts = CutSet.from_cuts([Recording.from_file(folder / "long.wav").to_cut()])
        cut = extract(cuts, extractors, folder / "out", progress=False)[0]
        print(f"{options.minutes} min of 48 kHz stereo, {options.whisper} and SNAC 24 kHz ({machine()})")
        print(f"whisper {cut.whisper.shape}, snac {cut.snac.shape}, in {time.perf_counter() - began:.0f} s")
        print(f"{models:.2f} GB with the models loaded; peak {gigabytes('VmHWM') - models:.2f} GB beyond that")


if __name__ == "__main__":
    main()
