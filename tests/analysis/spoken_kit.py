"""The demo corpus as a prepared folder, for faults to be planted in."""

import json
from functools import cache

import numpy as np
import soundfile
from lhotse import CutSet

from lhotse_ext.analysis import analyze
from tests.support import DEMO_CORPUS, write_cut

RATE = 22050


@cache
def _answers():
    rows = map(json.loads, (DEMO_CORPUS / "pairs.jsonl").read_text().splitlines())
    return [(soundfile.read(DEMO_CORPUS / row["answer_audio"], dtype="float32")[0], row["answer"]) for row in rows]


def samples_of(index):
    return _answers()[index][0].copy()


def noise(length, level):
    return level * np.random.default_rng(length).standard_normal(length)


def spoken_cut(folder, name, index, samples=None, rate=RATE, suffix="wav"):
    """A cut with the transcript of answer ``index``, and by default its audio."""
    samples = samples_of(index) if samples is None else samples
    options = {"subtype": "FLOAT"} if suffix == "wav" else {}
    cut = write_cut(folder / "audio" / f"{name}.{suffix}", samples, rate, **options)
    cut.supervisions[0].text = _answers()[index][1]
    return cut


def sound_cuts(folder, count=6):
    return [spoken_cut(folder, f"c{index}", index) for index in range(count)]


def write_parts(folder, **parts):
    for part, cuts in parts.items():
        CutSet.from_cuts(cuts).to_file(folder / f"cuts_{part}.jsonl.gz")
    return folder


def listen(cuts, **options):
    return analyze(CutSet.from_cuts(cuts), audio=True, progress=False, **options)
