import pytest
from lhotse import CutSet

from lhotse_samplers import CutPairsSampler, SingleCutSampler
from tests.samplers.kit import flat, ids, make_cuts, present, random_cuts, run


def ranks(cuts, world_size, **options):
    return [SingleCutSampler(cuts, **options, world_size=world_size, rank=rank) for rank in range(world_size)]


@pytest.mark.parametrize(("world_size", "steps"), [(2, 3), (3, 2), (4, 2), (8, 1)])
def test_five_one_pair_batches(world_size, steps, kind, tmp_path):
    source = present(make_cuts([1, 2, 3, 4, 5]), kind, tmp_path, "source")
    target = present(make_cuts([11, 12, 13, 14, 15]), kind, tmp_path, "target")
    seen = []
    for rank in range(world_size):
        sampler = CutPairsSampler(source, target, max_cuts=1, world_size=world_size, rank=rank)
        with pytest.warns(UserWarning, match=f"{world_size * steps - 5} repeated"):
            batches = list(sampler)
        assert len(batches) == steps
        assert all(s[0].id == t[0].id and s[0].duration + 10 == t[0].duration for s, t in batches)
        assert f"has a last batch: {world_size * steps - 5}" in sampler.get_report()
        seen += flat([ids(batch) for batch in batches])
    assert sorted(cut_id for cut_id in seen if "_dup" not in cut_id) == ["c0", "c1", "c2", "c3", "c4"]
    assert len(set(seen)) == world_size * steps


def test_repeats_are_marked_as_lhotse_marks_them():
    with pytest.warns(UserWarning, match="3 repeated"):
        batches = flat([run(sampler) for sampler in ranks(make_cuts([1, 1]), 5, max_cuts=9)])
    assert batches == ["c0", "c1", "c0_dup0", "c1_dup0", "c0_dup1"]


def test_last_batches_are_split_evenly(kind, tmp_path):
    samplers = ranks(present(make_cuts([1] * 60), kind, tmp_path), 4, max_cuts=10)
    assert [[len(batch) for batch in run(sampler)] for sampler in samplers] == [[10, 5]] * 4


def test_an_early_batch_is_split_rather_than_a_cut_repeated(kind, tmp_path):
    cuts = present(make_cuts([1] * 4 + [10] * 20), kind, tmp_path)
    batches = [run(sampler) for sampler in ranks(cuts, 4, max_duration=10, buffer_size=5)]
    assert sorted(flat(batches)) == sorted(ids(cuts))
    assert {len(rank) for rank in batches} == {6}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("last", "kept"), [([3, 3, 3], 6), ([3, 3], 3), ([6], 4)])
def test_drop_last_keeps_a_batch_that_is_as_good_as_full(last, kept, strict, kind, tmp_path):
    cuts = present(make_cuts([3, 3, 3, *last]), kind, tmp_path)
    sampler = SingleCutSampler(cuts, max_duration=10, drop_last=True, strict=strict)
    assert len(flat(run(sampler))) == kept
    assert sampler.diagnostics.discarded_cuts == 3 + len(last) - kept


def test_drop_last_leaves_out_a_partial_step(kind, tmp_path):
    samplers = ranks(present(make_cuts([1] * 11), kind, tmp_path), 2, max_cuts=2, drop_last=True)
    assert [run(s) for s in samplers] == [[["c0", "c1"], ["c4", "c5"]], [["c2", "c3"], ["c6", "c7"]]]
    assert (samplers[0].diagnostics.discarded_cuts, samplers[0].diagnostics.discarded_batches) == (3, 2)


def test_drop_last_does_not_always_drop_the_same_cuts():
    cuts = random_cuts(103)
    sampler = SingleCutSampler(cuts, max_cuts=10, shuffle=True, drop_last=True, buffer_size=1000)
    dropped = []
    for epoch in range(10):
        sampler.set_epoch(epoch)
        dropped.append(set(ids(cuts)) - set(flat(run(sampler))))
    assert {len(epoch) for epoch in dropped} == {3}
    assert not set.intersection(*dropped)


def test_drop_last_with_fewer_batches_than_ranks(kind, tmp_path):
    for sampler in ranks(present(make_cuts([1] * 6), kind, tmp_path), 4, max_cuts=2, drop_last=True):
        with pytest.raises(ValueError, match=r"drop_last leaves the epoch empty.*ranks \(4\)"):
            run(sampler)


def test_an_empty_epoch_says_why(kind, tmp_path):
    with pytest.warns(UserWarning, match="there are no cuts"):
        assert run(SingleCutSampler(present(CutSet(), kind, tmp_path), max_cuts=2, shuffle=True)) == []
    sampler = SingleCutSampler(present(make_cuts([1]), kind, tmp_path), max_cuts=2).filter(lambda cut: False)
    with pytest.warns(UserWarning, match="rejects every cut"):
        assert run(sampler) == []
