"""What ``extract`` costs around a model that takes no time: ``python -m benchmarks.around_the_model``.

The model gives as many bytes as the large Whisper. All times are CPU seconds, of every thread. Each is the least of the
rounds, because a virtual machine can take several times as long to write into memory that it had handed back to its
host. To measure another version, put its ``lhotse_ext`` first on the path.
"""

import argparse
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr
from lhotse import CutSet, Recording, SupervisionSegment

from benchmarks.inputs import speech
from benchmarks.tables import machine, print_table
from lhotse_ext import ModelExtractor, OutputSpec, extract
from lhotse_ext.store.shards import ShardWriter

RATE, FRAME, WIDTH = 16000, 320, 1280
STATES = np.random.default_rng(0).standard_normal((501, WIDTH)).astype(np.float16)
CORPORA = {"WAV at 22,050 Hz": ("wav", 22050), "FLAC at 16,000 Hz": ("flac", 16000)}


class Instant(ModelExtractor):
    name = "instant"

    def load_model(self) -> None:
        return None

    def describe_output(self) -> OutputSpec:
        return OutputSpec(sampling_rate=RATE, frame_length=FRAME, dimension=WIDTH, weights="none")

    def encode_clips(self, clips: list[np.ndarray]) -> list[np.ndarray]:
        return [states_of(len(clip)) for clip in clips]


def states_of(samples: int) -> np.ndarray:
    return STATES[: math.ceil(samples / FRAME)]


def write_corpus(folder: Path, count: int, suffix: str, rate: int) -> tuple[Path, list[float]]:
    """A manifest of clips of 2 to 10 s, each in a file of its own, and their durations."""
    random, samples, cuts = np.random.default_rng(0), speech(rate), []
    for number, length in enumerate(random.integers(2 * rate, 10 * rate, count)):
        path, start = folder / f"{number}.{suffix}", random.integers(len(samples) - length)
        soundfile.write(path, samples[start : start + length], rate)
        cuts.append(cut := Recording.from_file(path).to_cut())
        cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text="A few words. " * 6)]
    CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")
    return folder / "cuts.jsonl.gz", [cut.duration for cut in cuts]


def bare_loop(files: list[Path], out: Path) -> None:
    """Decode, resample, and append the bytes to one file, without a checksum, an index or a manifest."""
    with (out / "states").open("wb") as output:
        for path in files:
            samples, rate = soundfile.read(path, dtype="float32")
            output.write(states_of(len(samples if rate == RATE else soxr.resample(samples, rate, RATE))))
        os.fsync(output.fileno())


def whole_extraction(manifest: Path, out: Path) -> None:
    extract(CutSet.from_file(manifest), {"states": Instant()}, out, progress=False)


def writer_alone(durations: list[float], out: Path) -> None:
    writer = ShardWriter(out)
    for number, duration in enumerate(durations):
        writer.add(f"{number:024x}", states_of(round(duration * RATE)))
    writer.commit()


def cpu_seconds(work: Callable[[Path], None], out: Path) -> float:
    out.mkdir()
    began = time.process_time()
    work(out)
    seconds = time.process_time() - began
    shutil.rmtree(out)
    return seconds


def measure(name: str, count: int, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, (suffix, rate) = Path(scratch), CORPORA[name]
        manifest, durations = write_corpus(folder, count, suffix, rate)
        files = sorted(folder.glob(f"*.{suffix}"))
        works = partial(bare_loop, files), partial(whole_extraction, manifest), partial(writer_alone, durations)
        times = np.array([[cpu_seconds(work, folder / "out") for work in works] for _ in range(rounds)])
    bare, ours, writer = (f"{sum(durations) / least:,.0f}x" for least in times.min(0))
    whole, *halves = (part[:, 1].min() / part[:, 0].min() for part in (times, times[::2], times[1::2]))
    return [name, bare, ours, f"**{whole:.2f}**", " and ".join(f"{half:.2f}" for half in halves), writer]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    print(machine())
    print_table(
        [
            "Clips",
            "A bare loop",
            "`extract`",
            "Its CPU time to the loop's",
            "In odd and even rounds",
            "The writer alone",
        ],
        (measure(name, options.clips, options.rounds) for name in CORPORA),
    )


if __name__ == "__main__":
    main()
