import subprocess
import sys

import pytest
from lhotse import CutSet, Fbank, NumpyFilesWriter
from lhotse.dataset import (
    BucketingSampler,
    IterableDatasetWrapper,
    K2SpeechRecognitionDataset,
    RoundRobinSampler,
    ZipSampler,
    find_pessimistic_batches,
)
from lhotse.testing.dummies import dummy_cut, dummy_supervision
from torch.utils.data import DataLoader

from lhotse_samplers import CutPairsSampler, ResumableDataLoader, SingleCutSampler
from tests.samplers.kit import IdDataset, flat, ids, make_cuts, most, present, random_cuts, run

FIRST, SECOND = random_cuts(60), random_cuts(60, seed=1, prefix="d")
BOTH = CutSet.from_cuts([*FIRST, *SECOND])


def singles(**options):
    return [SingleCutSampler(cuts, max_cuts=4, shuffle=True, **options) for cuts in (FIRST, SECOND)]


def pairs(**options):
    return [CutPairsSampler(cuts, cuts, max_cuts=4, shuffle=True, **options) for cuts in (FIRST, SECOND)]


WRAPPERS = {
    "zip": lambda **options: ZipSampler(*singles(**options)),
    "zip of pairs": lambda **options: ZipSampler(*pairs(**options)),
    "round robin": lambda **options: RoundRobinSampler(*singles(**options)),
    "round robin of pairs": lambda **options: RoundRobinSampler(*pairs(**options)),
    "bucketing": lambda **options: BucketingSampler(
        BOTH, sampler_type=SingleCutSampler, num_buckets=3, max_duration=30, shuffle=True, **options
    ),
    "bucketing of pairs": lambda **options: BucketingSampler(
        BOTH, BOTH, sampler_type=CutPairsSampler, num_buckets=3, max_source_duration=30, **options
    ),
}


@pytest.fixture(params=WRAPPERS)
def wrapped(request):
    return WRAPPERS[request.param]


def test_wrappers_give_every_cut_once_in_equal_steps(wrapped):
    samplers = [wrapped(world_size=2, rank=rank) for rank in (0, 1)]
    for epoch in range(2):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        first, second = map(run, samplers)
        assert len(first) == len(second)
        assert sorted(flat(first + second)) == sorted(ids(BOTH))
    assert sum(sampler.diagnostics.kept_cuts for sampler in samplers) == 240


def test_wrappers_resume_exactly(wrapped):
    sampler, resumed = wrapped(), wrapped()
    sampler.set_epoch(1)
    expected = run(sampler)
    run(sampler, 5)
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(1)
    assert run(resumed) == expected[5:]
    assert run(resumed) == expected


@pytest.mark.filterwarnings("ignore:Resuming with the saved options")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda **limits: ZipSampler(*(CutPairsSampler(cuts, cuts, **limits) for cuts in (FIRST, SECOND))),
        lambda **limits: BucketingSampler(BOTH, BOTH, sampler_type=CutPairsSampler, num_buckets=2, **limits),
    ],
)
def test_wrapped_samplers_without_limits_take_the_saved_ones(wrap):
    sampler, resumed = wrap(max_source_duration=20, shuffle=True, drop_last=True), wrap()
    sampler.set_epoch(3)
    expected = run(sampler)
    run(sampler, 4)
    resumed.load_state_dict(sampler.state_dict())
    assert run(resumed) == expected[4:]
    assert run(resumed) == expected


@pytest.mark.filterwarnings("ignore:Nothing limits")
def test_buckets_without_limits_are_one_batch_each():
    batches = run(BucketingSampler(BOTH, sampler_type=SingleCutSampler, num_buckets=4))
    assert len(batches) == 4 and sorted(flat(batches)) == sorted(ids(BOTH))


def test_wrappers_in_icefall_order_give_the_remaining_cuts(wrapped):
    sampler, resumed = wrapped(), wrapped()
    done = run(sampler, 5)
    resumed.load_state_dict(sampler.state_dict())
    find_pessimistic_batches(resumed)
    resumed.set_epoch(0)
    assert sorted(flat(done + run(resumed))) == sorted(ids(BOTH))


def test_wrappers_pass_filters_on(wrapped):
    sampler = wrapped()
    sampler.filter(most)
    assert sorted(flat(run(sampler))) == sorted(cut.id for cut in BOTH if most(cut))


def test_find_pessimistic_batches(kind, tmp_path):
    cuts = present(make_cuts([1, 1, 1, 9, 5, 5]), kind, tmp_path)
    for sampler in (SingleCutSampler(cuts, max_duration=10), CutPairsSampler(cuts, cuts, max_target_duration=10)):
        batches, _ = find_pessimistic_batches(sampler)
        assert ids(batches["single_longest_cut"]) == ["c3"]
        assert ids(batches["largest_batch_cuts_duration"]) == ["c4", "c5"]


def test_iterable_dataset_wrapper():
    for sampler, twin in zip([singles()[0], pairs()[0]], [singles()[0], pairs()[0]], strict=True):
        dataset = IterableDatasetWrapper(IdDataset(), sampler, auto_increment_epoch=True)
        for epoch in range(2):
            twin.set_epoch(epoch)
            assert list(dataset) == run(twin)


@pytest.mark.parametrize(("kind", "start"), [("gzip", "spawn"), ("gzip", "fork"), ("stream", "fork")])
def test_a_restored_sampler_goes_on_inside_a_worker(kind, start, tmp_path):
    sampler = SingleCutSampler(present(FIRST, kind, tmp_path), max_cuts=4, shuffle=True).filter(most)
    expected = run(sampler)
    run(sampler, 3)
    sampler.load_state_dict(sampler.state_dict())
    dataset = IterableDatasetWrapper(IdDataset(), sampler)
    assert list(DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=start)) == expected[3:]


def test_k2_dataset_with_a_spawned_worker(tmp_path):
    cuts = CutSet.from_cuts(dummy_cut(i, with_data=True, supervisions=[dummy_supervision(i)]) for i in range(10))
    cuts = cuts.compute_and_store_features(Fbank(), tmp_path / "features", storage_type=NumpyFilesWriter)
    sampler = SingleCutSampler(cuts, max_frames=400, shuffle=True)
    dataset = K2SpeechRecognitionDataset(return_cuts=True)
    batches = list(ResumableDataLoader(dataset, sampler=sampler, num_workers=1, multiprocessing_context="spawn"))
    assert [batch["inputs"].shape[:2] for batch in batches] == [(4, 100), (4, 100), (2, 100)]
    assert sorted(cut.id for batch in batches for cut in batch["supervisions"]["cut"]) == sorted(cuts.ids)


def test_the_package_stands_alone():
    code = "import sys, lhotse_samplers; sys.exit('lhotse_ext' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
