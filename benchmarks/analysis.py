"""``analyze``: its codes section against a per-token Python loop, and its peak memory at ten times the data.

python -m benchmarks.analysis
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
from lhotse import AudioSource, MonoCut, Recording, SupervisionSegment
from lhotse.supervision import AlignmentItem

from benchmarks.tables import print_table
from lhotse_ext.analysis.checks.codes import Codes
from lhotse_ext.analysis.clips import Clip, Field
from lhotse_ext.analysis.ledger import Ledger, Place
from lhotse_ext.faults.models import SNAC, SNAC_LEVELS
from lhotse_ext.files import write_jsonl
from lhotse_ext.store import fields
from lhotse_ext.store.shards import store_arrays
from lhotse_ext.text.tokens import ORPHEUS, SNAC_FRAME_RATE

REPEATS = 5
CUTS_PER_SHARD = 250
PROVENANCE = {
    "whisper": {"extractor": "whisper", "model": "openai/whisper-tiny", "frame_shift": 0.02},
    "snac": {"extractor": "snac", "model": "random", "frame_shift": 1 / SNAC_FRAME_RATE},
}
# The peak is read from /proc, since getrusage would carry over the peak of the parent.
MEASURE = """
import json, re, sys
from lhotse_ext.analysis import analyze
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
imported = peak()
report = analyze(sys.argv[1])
print(json.dumps([report.ready, report.samples, imported, peak()]))
"""


def with_a_loop(clips: list[np.ndarray]) -> list[float]:
    """The same checks and counts in tight plain Python, on lists. Gives each level's perplexity."""
    counts = [[0] * 4096 for _ in range(3)]
    slots = [(ORPHEUS.audio_start + 4096 * slot, counts[level]) for slot, level in enumerate(SNAC_LEVELS[7])]
    faulty = set()
    for index, clip in enumerate(clips):
        for position, token in enumerate(clip.tolist()):
            first, level = slots[position % 7]
            if 0 <= (code := token - first) < 4096:
                level[code] += 1
            else:
                faulty.add(index)
    shares = [[count / total for count in level if count] for level in counts if (total := sum(level))]
    return [math.exp(-sum(share * math.log(share) for share in level)) for level in shares]


def with_the_section(samples: list[tuple[Place, Clip, Field]]) -> list[float]:
    with closing(Ledger()) as ledger:
        section = Codes("snac_tokens", ledger)
        for sample in samples:
            section.add(*sample)
        return [level["perplexity"] for level in section.summary()["levels"]]


def snac_speed(count: int) -> list[str]:
    random = np.random.default_rng(0)
    seconds = random.lognormal(math.log(9), 0.7, count).clip(0.5, 30)
    clips = [ORPHEUS.codes_to_ids(random.integers(4096, size=(math.ceil(s * SNAC_FRAME_RATE), 7))) for s in seconds]
    samples = [
        (Place(row, "target", str(row)), Clip(str(row)), Field(SNAC, clip, "int64", 7, 1 / SNAC_FRAME_RATE))
        for row, clip in enumerate(clips)
    ]
    best, results = [math.inf, math.inf], []
    for _ in range(REPEATS):
        for index, run in enumerate((lambda: with_a_loop(clips), lambda: with_the_section(samples))):
            start = time.process_time()
            results.append(run())
            best[index] = min(best[index], time.process_time() - start)
    np.testing.assert_allclose(results[0], results[1])
    tokens = sum(map(len, clips))
    loop, section = (tokens / taken / 1e6 for taken in best)
    return [
        f"Codes section, {count:,} clips of {tokens / 1e6:.1f} M tokens, best of {REPEATS}",
        f"{section:.0f} M tokens/s, {section / loop:.1f} times a per-token Python loop ({loop:.1f} M)",
    ]


def random_cuts(folder: Path) -> Iterator[MonoCut]:
    """Cuts of 1 to 3 s with tiny's embeddings, codes, a text and its words."""
    random = np.random.default_rng(0)
    states = random.standard_normal((1 << 16, 384)).astype(np.float16)
    for shard in range(sys.maxsize):
        arrays, path, cuts = {}, folder / f"{shard}.h5", []
        for name in (f"cut-{shard}-{number}" for number in range(CUTS_PER_SHARD)):
            duration, first = round(random.uniform(1, 3), 2), random.integers(len(states) - 200)
            words = {"word": [AlignmentItem("word", n * duration / 5, duration / 6) for n in range(5)]}
            supervision = SupervisionSegment(name, name, 0, duration, text="word " * 5, alignment=words)
            source = AudioSource("file", [0], f"{name}.wav")
            recording = Recording(name, [source], 16000, round(duration * 16000), duration)
            cut = MonoCut(name, 0, duration, 0, [supervision], recording=recording)
            codes = random.integers(4096, size=(math.ceil(duration * SNAC_FRAME_RATE), 7), dtype=np.int16)
            for field, array in (("whisper", states[first : first + round(duration * 50)]), ("snac", codes)):
                arrays[f"{field}-{name}"] = array
                cut = fields.attach(cut, field, path, f"{field}-{name}", array.shape, PROVENANCE[field])
            cuts.append(cut)
        store_arrays(path, arrays)
        yield from cuts


def peak_memory(count: int) -> list[str]:
    peaks, added = [], []
    for size in (count, 10 * count):
        with tempfile.TemporaryDirectory() as folder:
            cuts = islice(random_cuts(Path(folder)), size)
            write_jsonl(Path(folder, "cuts.jsonl.gz"), (cut.to_dict() for cut in cuts))
            output = subprocess.check_output([sys.executable, "-c", MEASURE, folder])
        ready, samples, imported, peak = json.loads(output)
        if not ready or samples != size:
            raise SystemExit("The benchmark's data was not found ready.")
        peaks.append(peak)
        added.append(peak - imported)
    return [
        f"Peak resident memory, {count:,} and {10 * count:,} cuts of 1 to 3 s",
        f"{peaks[0]:.0f} MB and {peaks[1]:.0f} MB, {peaks[1] / peaks[0] - 1:.1%} more; of that, {added[0]:.0f} MB and "
        f"{added[1]:.0f} MB come after the imports",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=10_000, help="for the codes section")
    parser.add_argument("--cuts", type=int, default=2_000, help="the smaller size; the larger takes 0.8 MB for each")
    arguments = parser.parse_args()
    print_table(["Measurement", "Result"], [snac_speed(arguments.clips), peak_memory(arguments.cuts)])
