"""Whisper's encoder on one core, beside its peers: ``python -m benchmarks.whisper_encoder [SIZE ...]``."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoTokenizer, WhisperForConditionalGeneration
from transformers.utils import logging

from benchmarks import limits, peers
from benchmarks.inputs import speech, speech_clips
from benchmarks.race import TUNED_MALLOC, Contender, Result, race
from benchmarks.tables import Row, print_speeds
from lhotse_ext import WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.models.sources import ModelSource
from lhotse_ext.models.whisper import encoder
from lhotse_ext.models.whisper.windows import FULL, count_frames, divide

RATE = 16000
SMALLER = ("tiny", "base", "small")
LARGE = "openai/whisper-large-v3-turbo"
#: Our entries, with their settings.
WINDOWS: dict[str, dict[str, Any]] = {
    "`full`": {},
    "`thin`": {"window": "thin"},
    "`thin`, spacing 4": {"window": "thin", "spacing": 4},
}
INT16 = {f"{name}, int16": WINDOWS[name] | {"precision": "int16"} for name in ("`full`", "`thin`")}
ENTRIES = WINDOWS | INT16
PEERS = ("openai-whisper", "transformers", "ONNX Runtime", "CTranslate2")
INT8 = "CTranslate2 int8"
#: Holds numba, torch and CTranslate2 to AVX2 without VNNI. ONNX Runtime has no such switch.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    **dict.fromkeys(["MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "CT2_FORCE_CPU_ISA"], "AVX2"),
}


class Plan(NamedTuple):
    """What to race. ``rounds`` is by default 3 for tiny, 2 for base and otherwise 1."""

    peers: Sequence[str] = PEERS
    only_int16: bool = False
    rounds: int | None = None

    def entries(self, *float32: str) -> list[str]:
        return [*INT16] if self.only_int16 else [*float32, *INT16]


WHOLE = Plan()


def ours(model: str, **settings: Any) -> peers.Encode:
    """The extractor, with its kernels loaded and checked."""
    extractor = WhisperExtractor(WhisperExtractorConfig(model, "cpu", **settings))
    extractor.encode_clips([])
    return partial(extractor.encode, sampling_rate=RATE)


def our_windows(model: str, names: list[str]) -> dict[str, peers.Encode]:
    """An encoder for each of the named ``ENTRIES``. Those in float32 share one copy of the weights."""
    with patch.object(encoder, "load_encoder", cache(encoder.load_encoder)):
        return {name: ours(model, **ENTRIES[name]) for name in names}


def ours_and_limit(model: str, names: list[str]) -> dict[str, Callable]:
    limit = limits.peak(10)
    limit(None)  # The first call compiles it.
    return our_windows(model, names) | {"limit": limit}


def contenders(model: str, peer_names: list[str], our_names: list[str], scratch: Path) -> dict[str, Contender]:
    """Models are converted here, so that the memory for it is given back before the race."""
    converted = cache(partial(peers.convert_whisper, model, scratch))
    loaders = {
        "openai-whisper": lambda: partial(peers.openai_whisper, model),
        "transformers": lambda: partial(peers.transformers_whisper, model),
        "ONNX Runtime": lambda: partial(peers.whisper_onnx, model, peers.export_whisper(model, scratch)),
        "CTranslate2": lambda: partial(peers.whisper_ctranslate2, model, converted()),
        INT8: lambda: partial(peers.whisper_ctranslate2, model, converted(), "int8"),
    }
    others = {name: Contender(loaders[name](), TUNED_MALLOC) for name in peer_names}
    return others | {"ours": Contender(partial(ours_and_limit, model, our_names))}


def gflop(model: str, clip: np.ndarray, settings: Mapping[str, Any]) -> float:
    """The multiply-adds, counted as two operations, that our layers need for a clip of at most 30 s."""
    sizes, config = ModelSource(model, "").config(), WhisperExtractorConfig(**settings)
    width, kept = sizes["d_model"], count_frames(len(clip))
    thinned = len(divide(kept, FULL, config.spacing if config.window == "thin" else 1).middles)
    between = [thinned] * (sizes["encoder_layers"] - 1)
    total = kept * 6 * width * (2 * sizes["num_mel_bins"] + width)
    for queries, keys in zip([*between, kept], [FULL, *between], strict=True):
        total += (20 * queries + 4 * keys) * width**2 + 4 * queries * keys * width
    return total / 1e9


def rows(title: str, model: str, clips: list[np.ndarray], results: dict[str, Result]) -> Iterator[Row]:
    """A row for each of our entries, and one for int8. The first row lists every float32 peer."""
    limit = results.pop("limit")
    speeds = {name: sum(map(len, clips)) / RATE / result.seconds for name, result in results.items()}
    states = {name: torch.from_numpy(np.concatenate(result.outputs)) for name, result in results.items()}
    others = {name: speeds[name] for name in PEERS if name in results}
    reference, best = next(iter(others)), max(others, key=speeds.__getitem__)

    def cosines(name: str) -> str:
        cosine = torch.cosine_similarity(states[name], states[reference])
        return f"cosine {cosine.mean():.5f}, first percentile {cosine.quantile(0.01):.3f}"

    if strays := [name for name in others if (states[name] - states[reference]).abs().max() > 0.05]:
        raise SystemExit(f"{strays[0]} gives other values than {reference}.")
    for name in (name for name in ENTRIES if name in results):
        rate = sum(gflop(model, clip, ENTRIES[name]) for clip in clips) / results[name].seconds
        peak = sum(limit.outputs) / limit.seconds
        notes = f"{rate / peak:.0%} of float32's limit of {peak:.0f} GFLOP/s; "
        if ENTRIES[name]:
            notes += cosines(name)
        else:
            notes += f"within {(states[name] - states[reference]).abs().max():.0e} of {reference}"
        yield Row(f"Whisper {title}, {name}", speeds[name], others, notes)
        others = {best: speeds[best]}
    if INT8 in results:
        notes = f"The peer is {speeds[INT8] / speeds[best]:.2f} times as fast as {best}; its {cosines(INT8)}"
        for name in (name for name in ("`thin`", *INT16) if name in results):
            yield Row(f"Whisper {title}, {name} beside int8", speeds[name], {INT8: speeds[INT8]}, notes)
            notes = ""


def smaller(size: str, scratch: Path, plan: Plan = WHOLE) -> Iterator[Row]:
    """Clips of 2 to 10 s and, for tiny, of 14 to 28 s too."""
    model, clips, long_clips = f"openai/whisper-{size}", speech_clips(RATE, 3), []
    if size == "tiny" and not plan.only_int16:
        long_clips = np.split(speech(RATE)[: 63 * RATE], [14 * RATE, 35 * RATE])
    field = contenders(model, [*plan.peers, INT8], plan.entries("`full`", "`thin`"), scratch)
    rounds = plan.rounds or {"tiny": 3, "base": 2, "small": 1}[size]
    results = race(field, clips + long_clips, rounds, warm_up=clips[:1])
    yield from rows(size, model, clips, _part(results, slice(len(clips)), list(results)))
    if long_clips:
        part = _part(results, slice(len(clips), None), [*plan.peers, "`full`", "`full`, int16", "limit"])
        yield from rows(f"{size}, clips of 14-28 s", model, long_clips, part)


def large(scratch: Path, plan: Plan = WHOLE) -> Iterator[Row]:
    """The peers race on the first three layers, and the fastest goes on to the whole encoder.

    A clip takes a peer half a minute and gigabytes, so the final has one round of three clips.
    """
    clips, stub, best = speech_clips(RATE, 3), str(scratch / "stub"), plan.peers[0]
    if len(plan.peers) > 1:
        logging.set_verbosity_error()  # It would list the layers that are left out.
        WhisperForConditionalGeneration.from_pretrained(LARGE, encoder_layers=3, decoder_layers=1).save_pretrained(stub)
        AutoTokenizer.from_pretrained(LARGE).save_pretrained(stub)
        results = race(contenders(stub, list(plan.peers), plan.entries("`full`")[:1], scratch), clips[1:2], rounds=2)
        (heat,) = rows("large's first 3 layers", stub, clips[1:2], results)
        yield heat
        best = max(heat.peers, key=heat.peers.__getitem__)
    field = contenders(LARGE, [best, INT8], plan.entries(*WINDOWS), scratch)
    yield from rows("large", LARGE, clips, race(field, clips, plan.rounds or 1, warm_up=[]))


def _part(results: dict[str, Result], inputs: slice, names: list[str]) -> dict[str, Result]:
    """The named results, as if only some of the inputs had been run."""
    times = {name: results[name].times[:, inputs] for name in names}
    return {
        name: Result(float(np.median(each, axis=0).sum()), results[name].outputs[inputs], each)
        for name, each in times.items()
    }


def main() -> None:
    benchmarks = {size: partial(smaller, size) for size in SMALLER} | {"large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", metavar="SIZE", default=list(benchmarks), help=", ".join(benchmarks))
    parser.add_argument("--peer", action="append", choices=PEERS, help="race only this float32 peer; repeatable")
    parser.add_argument("--only-int16", action="store_true", help="leave our float32 entries and the long clips out")
    parser.add_argument("--rounds", type=int, help="default: 3 for tiny, 2 for base, otherwise 1")
    parser.add_argument("--avx2", action="store_true", help="hold all to AVX2, and so leave ONNX Runtime out")
    options = parser.parse_args()
    if options.avx2 and not AVX2.items() <= os.environ.items():  # The libraries read them when they are imported.
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)
    usual = [name for name in PEERS if not (options.avx2 and name == "ONNX Runtime")]
    plan = Plan(options.peer or usual, options.only_int16, options.rounds)
    print_speeds(*(partial(benchmarks[size], plan=plan) for size in options.sizes))


if __name__ == "__main__":
    main()
