"""The measurements. Each runs in a process of its own: ``cases NAME SAMPLER MANIFEST...`` prints JSON."""

from __future__ import annotations

import json
import sys
import time
import tracemalloc
import warnings
from collections import Counter
from itertools import islice

from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler
from lhotse.serialization import open_best

from lhotse_samplers import CutPairsSampler, SingleCutSampler

LIMITS = (600, 900)


def stopwatch():
    wall, cpu = time.perf_counter(), time.process_time()
    return lambda: {"seconds": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def make(kind: str, paths: list[str], **options):
    """A shuffling sampler: ``ours``, Lhotse's, or Lhotse's over its own index (2.0 only)."""
    opening = {"indexed": True} if kind == "lhotse-indexed" else {}
    cuts = [CutSet.from_file(path, **opening) for path in paths]
    if kind != "ours":
        return DynamicBucketingSampler(*cuts, max_duration=LIMITS[0], num_buckets=30, shuffle=True, **options)
    if len(cuts) == 1:
        return SingleCutSampler(*cuts, max_duration=LIMITS[0], shuffle=True, **options)
    limits = {"max_source_duration": LIMITS[0], "max_target_duration": LIMITS[1]}
    return CutPairsSampler(*cuts, **limits, shuffle=True, **options)


def quality(kind: str, paths: list[str]) -> dict:
    """Padding and broken limits in epoch 0, and the share of its batch mates that meet again in epoch 1."""
    sampler = make(kind, paths)
    real, padded, broken = [0.0] * len(paths), [0.0] * len(paths), 0
    batch_of: list[dict[str, int]] = [{}, {}]
    for epoch in (0, 1):
        sampler.set_epoch(epoch)
        for number, batch in enumerate(sampler):
            sides = batch if isinstance(batch, tuple) else (batch,)
            batch_of[epoch].update((cut.id, number) for cut in sides[0])
            if epoch == 0:
                sizes = [len(cuts) * max(cut.duration for cut in cuts) for cuts in sides]
                broken += any(size > limit for size, limit in zip(sizes, LIMITS, strict=False))
                for side, cuts in enumerate(sides):
                    real[side] += sum(cut.duration for cut in cuts)
                    padded[side] += sizes[side]
    mates = Counter(batch_of[0].values())
    mates_twice = Counter((number, batch_of[1][cut_id]) for cut_id, number in batch_of[0].items())
    return {
        "padding": [1 - used / size for used, size in zip(real, padded, strict=True)],
        "broken": broken / len(mates),
        "again": sum(n * (n - 1) for n in mates_twice.values()) / sum(n * (n - 1) for n in mates.values()),
    }


def first_read(kind: str, paths: list[str]) -> dict:
    """Building our index in an empty cache, or Lhotse reading every cut once."""
    elapsed = stopwatch()
    if kind == "ours":
        make(kind, paths)
    else:
        sum(1 for _ in CutSet.from_file(paths[0]))
    return elapsed()


def epoch(kind: str, paths: list[str]) -> dict:
    """From opening the manifest to the last batch of one rank of 64."""
    elapsed = stopwatch()
    steps = sum(1 for _ in make(kind, paths, world_size=64, rank=0))
    return {**elapsed(), "steps": steps}


def resume(kind: str, paths: list[str]) -> dict:
    """From opening the manifest to the first batch, with a state saved after 90% of the cuts."""
    with open_best(paths[0]) as lines:
        left = 0.9 * sum(1 for _ in lines)
    sampler = iter(make(kind, paths))
    while left > 0:
        left -= len(next(sampler))
    state = sampler.state_dict()
    size = len(json.dumps(state))
    expected = list(next(sampler).ids)
    del sampler

    elapsed = stopwatch()
    resumed = make(kind, paths)
    resumed.load_state_dict(state)
    (batch,) = islice(resumed, 1)
    return {**elapsed(), "exact": list(batch.ids) == expected, "state_bytes": size}


def memory(kind: str, paths: list[str]) -> dict:
    """The most that one rank of 64 has allocated at any time in an epoch. Mapped files are shared."""
    tracemalloc.start()
    for _ in make(kind, paths, world_size=64, rank=0):
        pass
    return {"bytes": tracemalloc.get_traced_memory()[1]}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, kind, *paths = sys.argv[1:]
    case = {case.__name__: case for case in (quality, first_read, epoch, resume, memory)}[name]
    print(json.dumps(case(kind, paths)))
