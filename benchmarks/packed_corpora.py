"""``extract`` from tars and Parquet beside the same clips as files: ``python -m benchmarks.packed_corpora``.

Each run is the whole command on an empty output folder, so Parquet's time includes copying its audio out. Imports are
not counted. A second table shows what a segment of a long MP3 file costs.
"""

import contextlib
import io
import json
import logging
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import lhotse
import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile
import torch
import webdataset

from benchmarks.inputs import speech, speech_clips, untrained_snac
from benchmarks.tables import machine, print_table
from lhotse_ext.audio.cut_audio import read_cut
from lhotse_ext.audio.files import read_header
from lhotse_ext.cli import main

RATE = 24000
LAYOUTS = ("files", "tar", "parquet")


def encode(samples: np.ndarray, suffix: str, **options: object) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, format=suffix, **options)
    return file.getvalue()


def write_corpora(folder: Path, suffix: str, count: int) -> None:
    """The same clips of 2 to 10 s in each layout."""
    contents = [encode(clip, suffix) for clip in speech_clips(RATE)]
    clips = {f"clip{number:05d}": contents[number % len(contents)] for number in range(count)}
    for layout in LAYOUTS:
        (folder / layout).mkdir(parents=True)
    for name, content in clips.items():
        (folder / "files" / f"{name}.{suffix}").write_bytes(content)
    (folder / "files/metadata.csv").write_text("".join(f"{name}|Some words.\n" for name in clips))
    with webdataset.TarWriter(str(folder / "tar/shard-000000.tar")) as writer:
        for name, content in clips.items():
            writer.write({"__key__": name, suffix: content, "json": json.dumps({"text": "Some words."}).encode()})
    rows = [
        {"audio": {"bytes": each, "path": f"{name}.{suffix}"}, "text": "Some words."} for name, each in clips.items()
    ]
    table = pyarrow.Table.from_pylist(rows)
    # Without a dictionary, or the repeated clips would be stored only once.
    pyarrow.parquet.write_table(table, folder / "parquet/train.parquet", row_group_size=100, use_dictionary=False)


def extraction_row(work: str, folder: Path, suffix: str, count: int, flags: list[str], rounds: int) -> list[str]:
    """The layouts take turns, and each one's time is its median. A first run loads what all of them need."""
    write_corpora(folder, suffix, count)
    times: dict[str, list[float]] = {layout: [] for layout in LAYOUTS}
    for layout in ("parquet", *LAYOUTS * rounds):
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            main(["extract", str(folder / layout), str(folder / "out"), *flags], standalone_mode=False)
        times[layout].append(time.perf_counter() - began)
        shutil.rmtree(folder / "out")
    files, *packed = (statistics.median(times[layout][-rounds:]) for layout in LAYOUTS)
    shutil.rmtree(folder)
    return [
        f"{work}, {count} {suffix.upper()} clips",
        f"{files:.2f} s",
        *(f"{t:.2f} s ({t / files:.2f})" for t in packed),
    ]


def extraction_rows(scratch: Path) -> Iterator[list[str]]:
    config = scratch / "fbank.yaml"
    config.write_text("fbank: {feature_type: kaldi-fbank}")
    yield extraction_row("SNAC", scratch / "snac-corpus", "flac", 18, ["--snac", untrained_snac(scratch)], rounds=3)
    for suffix in ("flac", "mp3"):
        yield extraction_row("Lhotse's `Fbank`", scratch / suffix, suffix, 300, ["-f", str(config)], rounds=3)


def segment_rows(scratch: Path) -> Iterator[list[str]]:
    content = encode(speech(RATE)[: 60 * RATE], "mp3", bitrate_mode="CONSTANT", compression_level=0.6)
    minute = content[content.index(content[:2], 150) :]  # Without the tag, so that copies can be joined.
    for minutes in (12, 120):
        path = scratch / f"{minutes}.mp3"
        path.write_bytes(minute * minutes)
        length = read_header(str(path)).num_samples
        source = lhotse.AudioSource("file", [0], str(path))
        whole = lhotse.Recording("long", [source], RATE, length, length / RATE).to_cut()
        starts = np.random.default_rng(0).integers(0, 59 * minutes, 21)
        cuts = [whole.truncate(offset=float(start), duration=5) for start in starts]
        first, *ours = (milliseconds(read_cut, cut, [RATE]) for cut in cuts)
        theirs = [milliseconds(cut.load_audio) for cut in cuts[1:]]
        yield [f"{minutes} minutes", f"{first:.0f} ms", f"{np.mean(ours):.1f} ms", f"{np.mean(theirs):.0f} ms"]


def milliseconds(function, *arguments) -> float:
    began = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - began)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        print_table(["`extract`", "Files", "Tar", "Parquet"], extraction_rows(Path(folder)))
        print_table(["5 s of an MP3 file of", "First segment", "Each later one", "Lhotse"], segment_rows(Path(folder)))
