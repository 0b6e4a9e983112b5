"""States of format version 2. Checkpoints depend on these values: never update them."""

import json
import zlib
from pathlib import Path

import pytest
from lhotse import CutSet

from lhotse_samplers import CutPairsSampler, Mixture, SingleCutSampler
from tests.samplers.kit import present, sides_of, timed_cut

PINNED = Path(__file__).with_name("pinned_version_2.json")
pytestmark = pytest.mark.filterwarnings("ignore:Resuming with the saved options")


def corpus(count, step):
    return CutSet([timed_cut(f"c{i}", 1 + (i * i * step + i) % 997 / 100) for i in range(count)])


def make(case, folder, weights=None, **options):
    """Return a sampler over the case's data. All other options come from the state."""
    corpora = {"a": corpus(1200, 7), "b": corpus(500, 13), "c": corpus(40, 5)}
    if case == "packed":
        return SingleCutSampler(corpus(9000, 7), **options)
    if case == "best fit":
        durations = [13 + i * i % 307 / 100 if i % 4 else 2 + i * i % 997 / 100 for i in range(600)]
        return SingleCutSampler(CutSet([timed_cut(f"c{i}", each) for i, each in enumerate(durations)]), **options)
    if case == "packed stream":
        return SingleCutSampler(present(corpora["a"], "stream", folder), **options)
    if case == "constant":
        return SingleCutSampler(corpora["a"], **options)
    if case == "mixed pairs":
        pairs = {name: (cuts, corpus(len(cuts), 3)) for name, cuts in corpora.items()}
        return CutPairsSampler(Mixture(pairs, **weights or {}), **options)
    if case == "chance meetings":
        corpora = {"a": corpus(3000, 7), "b": corpus(3000, 11)}
    return SingleCutSampler(Mixture(corpora, **weights or {}), **options)


def digests(sampler):
    """Return a digest of the rest of the sampler's epoch, and one of the next epoch."""
    found = []
    for epoch in (sampler.epoch, sampler.epoch + 1):
        sampler.set_epoch(epoch)
        batches = [[(getattr(cut, "corpus", ""), cut.id) for cut in sides_of(batch)[0]] for batch in sampler]
        found.append(zlib.crc32(json.dumps(batches).encode()))
    return found


@pytest.mark.parametrize(
    "case",
    [
        "packed",
        "best fit",
        "packed stream",
        "constant",
        "reweighted",
        "packed mixture",
        "mixed pairs",
        "chance meetings",
    ],
)
def test_a_saved_state_opens_and_gives_the_same_batches(case, tmp_path):
    pinned = json.loads(PINNED.read_text())[case]
    sampler = make(case, tmp_path, world_size=3, rank=2)
    sampler.load_state_dict(pinned["state"])
    assert sampler.state_dict() == pinned["state"]
    assert digests(sampler) == pinned["digests"]
