"""``lhotse-ext extract`` on two cores, from start to exit: ``python -m benchmarks.whole_command``."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch
from lhotse import CutSet
from whisper import ModelDimensions

from benchmarks.inputs import speech_clips, untrained_snac
from benchmarks.race import TUNED_MALLOC, environment, pin
from benchmarks.tables import Row, print_speeds
from lhotse_ext.models.snac.layout import to_levels
from lhotse_ext.models.whisper.checkpoint import load_decoder, load_encoder

RATE, CLIPS, CORES, WHISPER = 22050, 100, 2, "openai/whisper-tiny"


def write_corpus(folder: Path) -> float:
    """Ten minutes in LJSpeech's layout. Gives the seconds."""
    clips = speech_clips(RATE, CLIPS)
    (folder / "wavs").mkdir(parents=True)
    for name, i in enumerate(np.random.default_rng(0).permutation(CLIPS)):
        soundfile.write(folder / "wavs" / f"clip{name}.wav", clips[i], RATE)
    (folder / "metadata.csv").write_text("".join(f"clip{i}|Some words.|Some words.\n" for i in range(CLIPS)))
    return sum(map(len, clips)) / RATE


def write_openai_file(path: Path) -> Path:
    """The hub's weights as openai-whisper publishes them."""
    halves = torch.nn.ModuleDict({"encoder": load_encoder(WHISPER), "decoder": load_decoder(WHISPER)}).half()
    sizes = ModelDimensions(80, 1500, 384, 6, 4, 51865, 448, 384, 6, 4)
    torch.save({"dims": vars(sizes), "model_state_dict": halves.state_dict()}, path)
    return path


def python(output: Path, *arguments: object, settings: Mapping[str, str] = {}) -> tuple[float, str]:
    """The seconds that a new process takes to write ``output`` anew, and what it printed."""
    shutil.rmtree(output, ignore_errors=True)
    command, began = [sys.executable, *map(str, arguments)], time.perf_counter()
    options = {"env": environment(settings, CORES), "preexec_fn": partial(pin, CORES)}
    outcome = subprocess.run(command, capture_output=True, text=True, **options)
    if outcome.returncode:
        raise SystemExit(outcome.stderr)
    return time.perf_counter() - began, outcome.stdout


def equal_codes(ours: Path, theirs: Path) -> np.ndarray:
    cuts = CutSet.from_file(ours / "cuts.jsonl.gz")
    found = [level for cut in cuts for level in to_levels(cut.load_snac(), [4, 2, 1])]
    return np.concatenate(found) == np.concatenate([np.load(theirs / f"{cut.id}-snac.npy") for cut in cuts])


def two_cores(scratch: Path) -> Iterator[Row]:
    corpus, ours, theirs, snac = scratch / "corpus", scratch / "ours", scratch / "theirs", untrained_snac(scratch)
    audio, runs, peers = write_corpus(corpus), [], {}
    weights = write_openai_file(scratch / "whisper.pt")
    command = ["-m", "benchmarks.timed_command", "extract", corpus, ours, "--whisper", WHISPER, "--snac", snac]
    runs.append(python(ours, *command, "-d", "cpu"))
    for name, settings in {"a plain script": {}, "with tuned malloc": TUNED_MALLOC}.items():
        seconds, _ = python(theirs, "-m", "benchmarks.plain_script", corpus, theirs, weights, snac, settings=settings)
        peers[name] = audio / seconds
        runs.append(python(ours, *command, "-d", "cpu"))

    seconds, printed = sorted(runs)[1]
    spent, equal = json.loads(printed.splitlines()[-1]), equal_codes(ours, theirs)
    bare = np.median([python(scratch / "nothing", "-c", "import lhotse")[0] for _ in range(3)])
    notes = (
        f"Of {seconds:.1f} s, the models compute for {spent['computing'] / seconds:.0%} and load for "
        f"{spent['loading'] / seconds:.0%}; the rest is {seconds - sum(spent.values()):.1f} s, where a bare "
        f"`import lhotse` takes {bare:.1f} s. {equal.sum():,} of {equal.size:,} codes equal"
    )
    yield Row("The whole command, two cores", audio / seconds, peers, notes)


if __name__ == "__main__":
    print_speeds(two_cores)
