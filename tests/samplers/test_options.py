import numpy as np
import pytest
from lhotse import CutSet
from lhotse.features.io import NumpyFilesWriter
from lhotse.testing.dummies import dummy_cut

from lhotse_samplers import CutPairsSampler, SingleCutSampler
from tests.samplers.kit import flat, ids, make_cut, make_cuts, most, present, random_cuts, run, sides_of


def sizes(sampler):
    return [len(batch) for batch in run(sampler)]


def test_a_long_cut_moves_to_the_next_batch(kind, tmp_path):
    cuts = present(make_cuts([1, 1, 1, 1, 20]), kind, tmp_path)
    assert run(SingleCutSampler(cuts, max_duration=50)) == [["c0", "c1", "c2", "c3"], ["c4"]]
    assert sizes(SingleCutSampler(cuts, max_duration=50, strict=False)) == [5]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_duration": 4}, [4, 4, 2]),
        ({"max_duration": 4, "quadratic_duration": 1}, [2] * 5),
        ({"max_frames": 300}, [3, 3, 3, 1]),
        ({"max_samples": 80_000}, [5, 5]),
        ({"max_tokens": 42}, [6, 4]),
        ({"max_cuts": 7}, [7, 3]),
        ({"max_cuts": 7, "max_duration": float("inf")}, [7, 3]),
        ({"max_duration": 9, "max_frames": 500, "max_tokens": np.int64(28), "max_cuts": 8}, [4, 4, 2]),
    ],
)
def test_each_limit(limits, expected, kind, tmp_path):
    cuts = present(CutSet.from_cuts(dummy_cut(i).with_custom("num_tokens", 7) for i in range(10)), kind, tmp_path)
    assert sizes(SingleCutSampler(cuts, **limits)) == expected
    for side in ("source", "target"):
        renamed = {
            name.replace("max_", f"max_{side}_").replace(f"{side}_cuts", "cuts"): limits[name] for name in limits
        }
        assert sizes(CutPairsSampler(cuts, cuts, **renamed)) == expected


@pytest.mark.parametrize("change", [lambda c: c, lambda c: c.truncate(offset=0.5, duration=1), lambda c: c.pad(3)])
def test_frames_of_a_named_field_are_those_that_load(change, kind, tmp_path):
    cuts = []
    with NumpyFilesWriter(tmp_path / "arrays") as writer:
        for i in range(6):
            codes = writer.store_array(f"c{i}", np.zeros((24, 7), np.int16), frame_shift=2 / 24, temporal_dim=0)
            cuts.append(change(make_cut(f"c{i}", 2, snac=codes)))
    frames = len(cuts[0].load_snac())
    cuts = present(CutSet.from_cuts(cuts), kind, tmp_path)
    assert sizes(SingleCutSampler(cuts, max_frames={"snac": 3 * frames})) == [3, 3]
    assert sizes(SingleCutSampler(cuts, max_frames={"snac": 3 * frames - 1})) == [2, 2, 2]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_frames": 9}, "'c0' has no usable num_frames"),
        ({"max_frames": {"snac": 9}}, "'c0' has no temporal array 'snac'"),
        ({"max_tokens": 9}, "'c0' has no usable num_tokens"),
    ],
)
def test_a_cut_without_the_limited_length_is_named(limits, message, kind, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(SingleCutSampler(present(make_cuts([1]), kind, tmp_path), **limits))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_duration": 0}, "max_duration must be a positive number, got 0"),
        ({"max_duration": float("nan")}, "max_duration must be a positive"),
        ({"max_duration": "600"}, "max_duration must be a positive"),
        ({"max_frames": {"snac": -1}}, "max_frames must be a positive"),
        ({"max_cuts": 2.5}, "max_cuts must be a positive integer"),
        ({"max_cuts": 0}, "max_cuts must be a positive integer"),
        ({"max_cuts": 2, "pack": True}, "pack=True needs the size of a row"),
        ({"max_cuts": 2, "quadratic_duration": 9}, "only changes a limit on duration"),
        ({"max_cuts": 2, "buffer_size": 0}, "buffer_size must be a positive integer"),
        ({"max_cuts": 2, "seed": "trng"}, "seed must be an integer"),
        ({"max_cuts": 2, "world_size": 0}, "world_size must be a positive integer"),
        ({"max_cuts": 2, "world_size": 2, "rank": 2}, "rank must be below world_size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        SingleCutSampler(make_cuts([1]), **options)


def test_a_cut_over_the_limit_is_alone_and_named(kind, tmp_path):
    sampler = SingleCutSampler(present(make_cuts([1, 30, 1, 1]), kind, tmp_path), max_duration=10, strict=False)
    with pytest.warns(UserWarning, match="'c1' alone exceeds the limits .max_duration=10"):
        assert run(sampler) == [["c0"], ["c1"], ["c2", "c3"]]


def test_duplicate_ids_are_refused(kind, tmp_path):
    cuts = present(CutSet.from_cuts(make_cut(name, 1) for name in "abcb"), kind, tmp_path)
    with pytest.raises(ValueError, match="Duplicate cut id 'b'"):
        run(SingleCutSampler(cuts, max_cuts=2))


def test_manifest_order_is_kept_whatever_the_buffer(kind, tmp_path):
    cuts = random_cuts(200)
    source = present(cuts, kind, tmp_path)
    batches = run(SingleCutSampler(source, max_duration=40))
    assert flat(batches) == ids(cuts)
    assert run(SingleCutSampler(source, max_duration=40, buffer_size=3)) == batches


def test_order_depends_on_seed_and_epoch_alone(kind, tmp_path):
    cuts = present(random_cuts(200), kind, tmp_path)

    def order(seed, epoch):
        sampler = SingleCutSampler(cuts, max_duration=40, shuffle=True, seed=seed)
        sampler.set_epoch(epoch)
        first = run(sampler)
        assert run(sampler) == first
        return str(first)

    assert order(0, 1) == order(0, 1)
    assert len({order(0, 0), order(0, 1), order(1, 0)}) == 3


def padding(batches, side=0):
    durations = [[cut.duration for cut in sides_of(batch)[side]] for batch in batches]
    return 1 - sum(flat(durations)) / sum(len(batch) * max(batch) for batch in durations)


def test_grouping_pads_little_and_still_mixes():
    source, target = random_cuts(8000), random_cuts(8000, seed=1)
    assert padding(SingleCutSampler(source, max_duration=60, shuffle=True, group_by_length=False)) > 0.4
    assert padding(SingleCutSampler(source, max_duration=60, group_by_length=True)) < 0.01
    pairs = list(CutPairsSampler(source, target, max_source_duration=60, max_target_duration=60, shuffle=True))
    assert max(padding(pairs, 0), padding(pairs, 1)) < 0.08

    sampler = SingleCutSampler(source, max_duration=60, shuffle=True)
    assert padding(sampler) < 0.025
    mates = []
    for epoch in (0, 1):
        sampler.set_epoch(epoch)
        mates.append({(a, b) for batch in run(sampler) for a in batch for b in batch if a < b})
    assert len(mates[0] & mates[1]) < 0.2 * len(mates[0])


def test_only_the_last_shuffled_batch_is_short(kind, tmp_path):
    cuts = present(random_cuts(100), kind, tmp_path)
    assert sizes(SingleCutSampler(cuts, max_cuts=7, shuffle=True, buffer_size=30)) == [7] * 14 + [2]


def test_rank_and_world_size_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "1")
    (batch,) = SingleCutSampler(make_cuts([1] * 3), max_cuts=1)
    assert ids(batch) == ["c1"]
    assert batch[0].dataloading_info == {"rank": 1, "world_size": 3, "worker_id": None}


def test_filters_combine_and_maps_apply_in_order(kind, tmp_path):
    sampler = SingleCutSampler(present(make_cuts([1, 2, 9, 1, 1]), kind, tmp_path), max_cuts=2)
    sampler.filter(most).filter(lambda cut: cut.duration < 5)
    sampler.map(lambda cuts: cuts.modify_ids(str.upper)).map(lambda cuts: cuts.modify_ids("{}x".format))
    assert run(sampler) == [["C0x", "C1x"], ["C4x"]]
    assert "cuts kept 3/5" in sampler.get_report()
    assert sampler.diagnostics.kept_batches == 2


def test_progress_counts_all_ranks():
    sampler = SingleCutSampler(make_cuts([1, 2, 3, 4, 5, 6, 7, 8]), max_cuts=2, world_size=2, rank=1)
    progress = []
    for _ in range(3):
        progress.append((sampler.remaining_cuts, sampler.remaining_duration, sampler.remaining_steps))
        assert (sampler.num_cuts, sampler.num_steps, len(sampler)) == (8, 2, 2)
        next(sampler, None)
    assert progress == [(8, 36, 2), (4, 26, 1), (0, 0, 0)]


def test_a_stream_has_no_totals(tmp_path):
    sampler = SingleCutSampler(present(make_cuts([1]), "stream", tmp_path), max_cuts=2)
    totals = ("num_cuts", "num_steps", "remaining_cuts", "remaining_duration", "remaining_steps")
    assert {getattr(sampler, name) for name in totals} == {None}
    assert sampler
    with pytest.raises(TypeError, match="has no length"):
        len(sampler)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"group_by_length": True, "buffer_size": 7}])
def test_without_a_limit_all_cuts_form_one_batch(options, kind, tmp_path):
    sampler = SingleCutSampler(present(random_cuts(30), kind, tmp_path), **options)
    sampler.load_state_dict(sampler.state_dict())
    with pytest.warns(UserWarning, match="Nothing limits the size of a batch"):
        assert sizes(sampler) == [30]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("keep_limits", [False, True])
def test_without_a_limit_those_of_a_loaded_state_hold(keep_limits, kind, tmp_path):
    cuts = present(random_cuts(30), kind, tmp_path)
    sampler, resumed = CutPairsSampler(cuts, cuts, max_source_duration=20), CutPairsSampler(cuts, cuts)
    expected = run(sampler)
    run(sampler, 2)
    resumed.load_state_dict(sampler.state_dict(), keep_limits=keep_limits)
    assert resumed.state_dict() == sampler.state_dict()
    assert run(resumed) == expected[2:]
    assert run(resumed) == expected
