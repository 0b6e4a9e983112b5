"""The encoders and the whole of ``extract`` beside the stock packages, on clips that the warm-up has not seen."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from lhotse import CutSet

from benchmarks.gpu import corpus, stock
from benchmarks.gpu.checks import compare
from benchmarks.gpu.timing import Timing, timed
from benchmarks.gpu.trial import Trial
from benchmarks.tables import Row
from lhotse_ext import extract


def steps(trial: Trial) -> dict[str, Callable[[str], Iterator[Row]]]:
    """The steps that matter most come first, because a slow GPU will not reach the last."""
    return {
        "Whisper large, float16": partial(_whisper, trial, "float16"),
        "SNAC, float32": partial(_snac, trial, "float32"),
        "`extract` with both": partial(_extract, trial),
        "Whisper large, float32": partial(_whisper, trial, "float32"),
        "SNAC, float16": partial(_snac, trial, "float16"),
    }


def _whisper(trial: Trial, precision: str, name: str) -> Iterator[Row]:
    theirs = _time_encoder(trial, stock.openai_whisper(trial.whisper_file, trial.device, precision), 16000)
    for window in ("full", "thin"):
        ours = _time_encoder(trial, trial.whisper(window=window, precision=precision).encode_clips, 16000)
        yield Row(f"{name}, `{window}`", ours.speed, {"openai-whisper": theirs.speed}, _busy(ours, theirs))


def _snac(trial: Trial, precision: str, name: str) -> Iterator[Row]:
    theirs = _time_encoder(trial, stock.snac_package(trial.snac_folder(24000), trial.device, precision), 24000)
    ours = _time_encoder(trial, trial.snac(precision=precision).encode_clips, 24000)
    yield Row(name, ours.speed, {"snac": theirs.speed}, _busy(ours, theirs))


def _time_encoder(trial: Trial, encode_all: stock.EncodeAll, rate: int) -> Timing:
    def batches() -> float:
        samples, end = 0, time.perf_counter() + trial.sizes.timing_seconds
        while not samples or time.perf_counter() < end:
            clips = trial.clips(rate, trial.sizes.batch_clips)
            encode_all(clips)
            samples += sum(map(len, clips))
        return samples / rate

    encode_all(trial.clips(rate, trial.sizes.batch_clips + 1))  # One more, so that a part of a batch is seen too.
    return timed(trial.device, batches)


def _extract(trial: Trial, name: str) -> Iterator[Row]:
    """From files to stored fields, with the models loaded: Whisper's ``full`` in float16, and SNAC in float32."""
    extractors = {"whisper": trial.whisper(precision="float16"), "snac": trial.snac()}
    whisper_all = stock.openai_whisper(trial.whisper_file, trial.device, "float16")
    snac_all = stock.snac_package(trial.snac_folder(24000), trial.device)

    def race(cuts: CutSet, label: str) -> tuple[Timing, Timing, str]:
        results = {}

        def ours() -> float:
            results["ours"] = extract(cuts, extractors, corpus.new_path(trial), world_size=1, progress=False)
            return sum(cut.duration for cut in cuts)

        def theirs() -> float:
            files = [Path(cut.recording.sources[0].source) for cut in cuts]
            results["theirs"] = stock.plain_script(files, whisper_all, snac_all, corpus.new_path(trial))
            return sum(cut.duration for cut in cuts)

        timings = timed(trial.device, ours), timed(trial.device, theirs)
        codes = [cut.load_snac() for cut in results["ours"]]
        return *timings, compare(trial, label, codes, results["theirs"], "float32")

    _, warm_up, _ = race(corpus.write_corpus(trial, trial.sizes.batch_clips + 1), f"{name}, warming up")
    # Enough files for the plain script to take about five times as long as an encoder is timed.
    files = 5 * trial.sizes.timing_seconds * warm_up.speed / np.mean(trial.sizes.clip_seconds)
    count = int(np.clip(files, trial.sizes.batch_clips, trial.sizes.most_files))
    for audio_format in corpus.FORMATS:
        label = f"{name}, {count} {audio_format} files"
        ours, theirs, agreement = race(corpus.write_corpus(trial, count, audio_format), label)
        yield Row(label, ours.speed, {"a plain script": theirs.speed}, f"{_busy(ours, theirs)}; {agreement}")


def _busy(ours: Timing, theirs: Timing) -> str:
    return f"GPU busy: {ours.busy}, and with the peer {theirs.busy}"
