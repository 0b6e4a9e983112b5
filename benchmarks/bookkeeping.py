"""What ``extract`` and ``merge`` cost apart from models, on large corpora: ``python -m benchmarks.bookkeeping``.

The corpus's files are empty and the shards have only their lists, since neither is read by this work. For the work
that copies arrays, the corpus has one field, and real shards of one small array for each cut.
"""

import argparse
import json
import math
import multiprocessing
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from lhotse import CutSet

from benchmarks.tables import machine, print_table
from lhotse_ext import SnacExtractor, extract, merge, split
from lhotse_ext.extraction.job import Job
from lhotse_ext.files import writing_jsonl
from lhotse_ext.store.keys import RECORD, pack_keys, record_digests, stamp_of
from lhotse_ext.store.shards import ShardWriter

CUTS_IN_FILE, CUTS_IN_SHARD, RANKS = 10, 1000, 512
WIDTHS = {"whisper": 1280, "snac": 7}
FIELDS = {
    "whisper": {"extractor": "whisper", "model": "openai/whisper-large-v3", "weights": "1" * 16, "frame_shift": 0.02}
    | {"layer": 32, "dtype": "float16", "window": "full"},
    "snac": {"extractor": "snac", "model": "hubertsiuzdak/snac_24khz", "weights": "2" * 16}
    | {"frame_shift": 2048 / 24000, "codebook_size": 4096},
}
CODES = {"snac": FIELDS["snac"]}
Cost = tuple[float, int]  # CPU seconds, and bytes of memory.


def make_row(number: int, audio: Path, words: list[str], seeded: random.Random) -> dict:
    cut_id, name = f"clip-{number:09d}", f"recording-{number // CUTS_IN_FILE:08d}"
    duration, path = round(seeded.uniform(2, 16), 3), audio / f"{name}.flac"
    if number % CUTS_IN_FILE == 0:
        path.touch()
    text = " ".join(seeded.choices(words, k=round(2.5 * duration)))
    supervision = {"id": cut_id, "recording_id": name, "start": 0.0, "duration": duration, "channel": 0, "text": text}
    source = {"type": "file", "channels": [0], "source": str(path)}
    recording = {"id": name, "sources": [source], "sampling_rate": 24000, "num_samples": 3840000, "duration": 160.0}
    return {
        "id": cut_id,
        "start": 16.0 * (number % CUTS_IN_FILE),
        "duration": duration,
        "channel": 0,
        "supervisions": [supervision | {"speaker": f"speaker-{number // 500}"}],
        "recording": recording | {"channel_ids": [0]},
        "type": "MonoCut",
    }


def make_job(scratch: Path, count: int, with_arrays: bool = False) -> tuple[Path, Path]:
    """A manifest of ``count`` cuts, and a folder in which all their arrays are committed."""
    seeded, manifest, audio = random.Random(0), scratch / "cuts.jsonl.gz", scratch / "audio"
    words = ["".join(seeded.choices("etaoinshrdlucmfw", k=seeded.randint(2, 9))) for _ in range(5000)]
    audio.mkdir(parents=True)
    job = Job(scratch / "out", CODES if with_arrays else FIELDS)
    job.begin([""])
    with writing_jsonl(manifest, plain=True) as write:
        for first in range(0, count, CUTS_IN_SHARD):
            durations = {}
            for number in range(first, min(first + CUTS_IN_SHARD, count)):
                write(row := make_row(number, audio, words, seeded))
                durations[stamp_of(row, job.folder, 0).key] = row["duration"]
            record_digests(job.folder, pack_keys(key + key[::-1] for key in durations).view(RECORD))
            for name in job.wanted:
                shift = FIELDS[name]["frame_shift"]
                shapes = {key: [math.ceil(duration / shift), WIDTHS[name]] for key, duration in durations.items()}
                if with_arrays:
                    write_shard(job.shard_folder(name), shapes)
                    continue
                shard = job.shard_folder(name) / f"20260101T000000-{first:012x}.h5"
                shard.touch()
                shard.with_suffix(".json").write_text(json.dumps({"format": 1, "bytes": 0, "arrays": shapes}))
    return manifest, job.folder


def write_shard(folder: Path, shapes: dict[str, list[int]]) -> None:
    writer, codes = ShardWriter(folder), np.random.default_rng(0).integers(4096, size=(200, 7), dtype=np.int16)
    for key, (frames, _) in shapes.items():
        writer.add(key, codes[:frames])
    writer.commit()


class StandIn(SnacExtractor):
    """Has the provenance that the folder expects. It is never asked to compute, since all arrays are there."""

    sampling_rate = 24000

    def __init__(self, provenance: dict) -> None:
        super().__init__()
        self._provenance = provenance

    def provenance(self) -> dict:
        return self._provenance


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def timed(work: Callable[[], object]) -> Cost:
    """The CPU seconds that ``work`` takes, and the bytes by which it raises the peak of memory."""
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of the imports.
    before, began = peak_bytes(), time.process_time()
    work()
    return time.process_time() - began, peak_bytes() - before


def timed_extract(manifest: Path, folder: Path, rank: int, world_size: int, fields: dict = FIELDS) -> Cost:
    extractors = {name: StandIn(provenance) for name, provenance in fields.items()}
    cuts = CutSet.from_jsonl_lazy(manifest)
    return timed(partial(extract, cuts, extractors, folder, rank=rank, world_size=world_size, progress=False))


def measure(timed_work: Callable[..., Cost], *arguments: object) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        seconds, added = fresh.submit(timed_work, *arguments).result()
    print(f"{seconds:.1f} s; {added / 1e6:.1f} MB", file=sys.stderr)  # The table is long in coming.
    return seconds, added


def without_copying(scratch: Path, count: int) -> dict[str, Cost]:
    works = {
        f"One of {RANKS} ranks, with nothing to do": (RANKS // 2, RANKS),
        "`extract` when only the manifest is missing": (0, 1),
        "`extract` again, with nothing to do": (0, 1),
        "The first of two ranks": (0, 2),
        "The second, which checks the other's files and joins": (1, 2),
    }
    manifest, folder = make_job(scratch, count)
    return {work: measure(timed_extract, manifest, folder, *rank) for work, rank in works.items()}


def copying(scratch: Path, count: int) -> dict[str, Cost]:
    manifest, folder = make_job(scratch, count, with_arrays=True)
    timed_extract(manifest, folder, 0, 1, CODES)
    split(folder, scratch / "parts", dev="5%", progress=False)
    merging = partial(merge, scratch / "parts", scratch / "merged", progress=False)
    taking_over = folder / "cuts.jsonl.gz", scratch / "new", 0, 1, CODES
    return {
        "`merge` of a train and a dev part": measure(timed, merging),
        "`extract` into a new folder, which takes over every array": measure(timed_extract, *taking_over),
    }


def row_of(work: str, costs: dict[int, dict[str, Cost]]) -> list[str]:
    """The last cell leaves out the memory that any size needs."""
    cells = [f"{each[work][0]:.1f} s; {each[work][1] / count:,.0f} B" for count, each in costs.items()]
    least, most = min(costs), max(costs)
    growth = costs[most][work][1] - costs[least][work][1]
    return [work, *cells, f"{growth / (most - least):,.0f} B" if most > least else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuts", type=int, nargs="*", default=[200_000, 2_000_000], help="the corpus sizes")
    parser.add_argument(
        "--copied", type=int, nargs="*", default=[20_000, 200_000], help="those for the work that copies"
    )
    options = parser.parse_args()
    print(machine())
    for works, counts in ((without_copying, options.cuts), (copying, options.copied)):
        costs = {}
        for count in sorted(counts):
            with tempfile.TemporaryDirectory() as name:
                costs[count] = works(Path(name).resolve(), count)
        if costs:
            heads = ["Work; added memory a cut", *(f"{count:,} cuts" for count in costs), "Each further cut"]
            print_table(heads, (row_of(work, costs) for work in costs[counts[0]]))


if __name__ == "__main__":
    main()
