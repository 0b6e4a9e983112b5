"""What ``extract`` costs apart from its models, on large corpora: ``python -m benchmarks.bookkeeping``.

The corpus's files are empty and the shards have only their lists, since neither is read by this work.
"""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

from benchmarks.release import RELEASE, ROOT, importing_from, release_checkout
from benchmarks.tables import machine, print_table
from lhotse_ext.files import writing_jsonl
from lhotse_ext.store.digests import record_digests
from lhotse_ext.store.job import open_job
from lhotse_ext.store.keys import audio_key
from lhotse_ext.store.paths import manifest_rows

CUTS_IN_FILE, CUTS_IN_SHARD, RANKS = 10, 1000, 512
WIDTHS = {"whisper": 1280, "snac": 7}
FIELDS = {
    "whisper": {"extractor": "whisper", "model": "openai/whisper-large-v3", "weights": "1" * 16, "frame_shift": 0.02}
    | {"layer": 32, "dtype": "float16", "window": "full"},
    "snac": {"extractor": "snac", "model": "hubertsiuzdak/snac_24khz", "weights": "2" * 16}
    | {"frame_shift": 2048 / 24000, "codebook_size": 4096},
}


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


def make_job(scratch: Path, count: int) -> tuple[Path, Path]:
    """A manifest of ``count`` cuts, and a folder in which all their arrays are committed."""
    seeded, manifest, audio = random.Random(0), scratch / "cuts.jsonl.gz", scratch / "audio"
    words = ["".join(seeded.choices("etaoinshrdlucmfw", k=seeded.randint(2, 9))) for _ in range(5000)]
    audio.mkdir(parents=True)
    job = open_job(scratch / "out", FIELDS, [""], overwrite=False)
    with writing_jsonl(manifest, plain=True) as write:
        for first in range(0, count, CUTS_IN_SHARD):
            durations = {}
            for number in range(first, min(first + CUTS_IN_SHARD, count)):
                write(row := make_row(number, audio, words, seeded))
                durations[audio_key(row, job.folder)] = row["duration"]
            record_digests(job.folder, [(key, key[::-1]) for key in durations])
            for name, width in WIDTHS.items():
                shift = FIELDS[name]["frame_shift"]
                shapes = {key: [math.ceil(duration / shift), width] for key, duration in durations.items()}
                shard = job.shard_folder(name) / f"20260101T000000-{first:012x}.h5"
                shard.touch()
                shard.with_suffix(".json").write_text(json.dumps({"format": 1, "bytes": 0, "arrays": shapes}))
    return manifest, job.folder


def run(checkout: Path, manifest: Path, folder: Path, rank: int = 0, world_size: int = 1) -> dict[str, float]:
    command = [sys.executable, ROOT / "benchmarks/bookkeeping_run.py", manifest, folder, str(rank), str(world_size)]
    printed = subprocess.run(command, env=importing_from(checkout), stdout=subprocess.PIPE, check=True).stdout
    measured = json.loads(printed.splitlines()[-1])
    print(f"{checkout}, rank {rank} of {world_size}: {measured}", file=sys.stderr)  # The table is long in coming.
    return measured


def measure(checkout: Path, manifest: Path, folder: Path, count: int) -> list[str]:
    one_rank = run(checkout, manifest, folder, rank=RANKS // 2, world_size=RANKS)
    first = run(checkout, manifest, folder)
    # The earlier release writes its manifest every time, so its second run would be the same as its first.
    again = run(checkout, manifest, folder) if checkout == ROOT else first
    cells = [f"{each['seconds']:.1f} s; {each['bytes'] / count:,.0f} B" for each in (one_rank, again, first)]
    return [*cells, f"{first['writing']:.1f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuts", type=int, nargs="+", default=[200_000, 2_000_000], help="the corpus sizes")
    parser.add_argument("--release", type=Path, help=f"a checkout of {RELEASE}; by default git makes one")
    parser.add_argument("--alone", action="store_true", help=f"do not run {RELEASE} at the first size")
    options = parser.parse_args()
    columns = {}
    for count in options.cuts:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name).resolve()
            manifest, folder = make_job(scratch, count)
            beside_release = count == options.cuts[0] and not options.alone
            if beside_release:
                release = release_checkout(options.release, scratch)
                columns[f"{RELEASE}, {count:,} cuts"] = measure(release, manifest, folder, count)
                theirs = (folder / "cuts.jsonl.gz").rename(scratch / "theirs.jsonl.gz")
                shutil.rmtree(folder / "ranks")
            columns[f"{count:,} cuts"] = measure(ROOT, manifest, folder, count)
            if beside_release:
                pairs = zip_longest(manifest_rows(theirs), manifest_rows(folder / "cuts.jsonl.gz"))
                if any(old != new for old, new in pairs):
                    raise SystemExit("The two releases wrote different cuts.")
    works = [
        f"One of {RANKS} ranks, with nothing to do",
        "`extract` again, with nothing to do",
        "`extract` when only the manifest is missing",
        "Of that, writing the manifest",
    ]
    print(machine())
    print_table(["Work; added memory a cut", *columns], zip(works, *columns.values(), strict=True))


if __name__ == "__main__":
    main()
