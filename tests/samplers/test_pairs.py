import pytest
from lhotse import CutSet

from lhotse_samplers import CutPairsSampler
from tests.samplers.kit import flat, ids, make_cuts, present, random_cuts, run

LIMITS = {"max_source_duration": 40, "max_target_duration": 60}


@pytest.mark.parametrize("kind", ["eager", "gzip"])
def test_indexed_targets_are_joined_by_id(kind, tmp_path):
    source, target = random_cuts(200), random_cuts(200, seed=1)
    backwards = present(CutSet.from_cuts(list(target)[::-1]), kind, tmp_path)
    in_order = CutPairsSampler(source, target, **LIMITS, shuffle=True)
    joined = CutPairsSampler(source, backwards, **LIMITS, shuffle=True)
    assert list(joined) == list(in_order)
    assert joined.state_dict() == in_order.state_dict()


@pytest.mark.parametrize("kind", ["eager", "gzip"])
def test_missing_ids_are_named_up_front(kind, tmp_path):
    full, short = random_cuts(300), present(random_cuts(200), kind, tmp_path)
    with pytest.raises(ValueError, match=r"100 source ids are missing from the target.*'c200'.*95 more"):
        CutPairsSampler(full, short, **LIMITS)
    with pytest.raises(ValueError, match=r"100 target ids are missing from the source.*'c200'"):
        CutPairsSampler(short, full, **LIMITS)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([0, 2, 1], "At pair 2 the source has id 'c1' but the target has id 'c2'"),
        ([0, 1], "At pair 3 the source has id 'c2' but the target has ended"),
        ([0, 1, 2, 3], "At pair 4 the source has ended but the target has id 'c3'"),
    ],
)
def test_streamed_sides_are_checked(order, message, tmp_path):
    cuts = list(random_cuts(4))
    target = present(CutSet.from_cuts(cuts[i] for i in order), "stream", tmp_path)
    with pytest.raises(ValueError, match=message):
        run(CutPairsSampler(CutSet.from_cuts(cuts[:3]), target, **LIMITS))


def test_each_side_has_its_own_limit(kind, tmp_path):
    source = present(make_cuts([20, 20, 1, 1, 1, 1]), kind, tmp_path, "source")
    target = present(make_cuts([1, 1, 20, 20, 20, 20]), kind, tmp_path, "target")
    assert run(CutPairsSampler(source, target, **LIMITS)) == [["c0", "c1"], ["c2", "c3", "c4"], ["c5"]]


def test_filter_sees_both_sides_and_map_the_pair(kind, tmp_path):
    source = present(make_cuts([1, 9, 1, 1]), kind, tmp_path, "source")
    target = present(make_cuts([2, 2, 9, 2]), kind, tmp_path, "target")
    sampler = CutPairsSampler(source, target, **LIMITS).filter(lambda cut: cut.duration < 5)
    ((first, second),) = sampler.map(lambda pair: pair[::-1])
    assert ids(first) == ids(second) == ["c0", "c3"]
    assert (first[0].duration, second[0].duration) == (2, 1)
    assert [cut.dataloading_info["rank"] for cut in flat([list(first), list(second)])] == [0] * 4
