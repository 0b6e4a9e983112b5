"""Rows that are packed up to a limit on their sum."""

import random

import pytest
from lhotse import CutSet

from lhotse_samplers import CutPairsSampler, Mixture, SingleCutSampler
from tests.samplers.kit import Scenario, flat, ids, make_cuts, present, run, through_json, timed_cut, timed_cuts

pytestmark = pytest.mark.filterwarnings("ignore:.*(alone exceeds|Too few cuts)")
DURATIONS = {
    "even": lambda rng: rng.uniform(2, 20),
    "mostly short": lambda rng: rng.lognormvariate(1.6, 0.7),
    "mostly long": lambda rng: rng.lognormvariate(2.5, 0.4),
    "much alike": lambda rng: rng.uniform(4, 7),
}


def fill(rows):
    tokens = [sum(cut.num_tokens for cut in row) for row in rows]
    assert max(tokens) <= 4096
    return sum(tokens) / (4096 * len(tokens))


@pytest.mark.parametrize("name", DURATIONS)
def test_rows_are_99_percent_full_and_shuffled(name):
    rng = random.Random(0)
    cuts = CutSet([timed_cut(f"c{i}", min(max(DURATIONS[name](rng), 2), 20)) for i in range(2000)])
    sampler, mates = SingleCutSampler(cuts, max_tokens=4096, pack=True, shuffle=True), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        rows = list(sampler)
        assert fill(rows) >= 0.99
        mates.append({(a, b) for row in rows for a in row.ids for b in row.ids if a < b})
        first_third = [cut.duration for row in rows[: len(rows) // 3] for cut in row]
        assert sum(first_third) / len(first_third) == pytest.approx(sum(c.duration for c in cuts) / 2000, rel=0.08)
    assert len(mates[0] & mates[1]) < 0.03 * len(mates[0])


def like_librispeech(count, seed=0):
    rng = random.Random(seed)
    durations = [rng.gauss(14.5, 1) if rng.random() < 0.75 else rng.uniform(2, 12) for _ in range(count)]
    return CutSet([timed_cut(f"c{i}", duration) for i, duration in enumerate(durations)])


def rows_of_best_fit_decreasing(cuts):
    rooms = []
    for tokens in sorted((cut.num_tokens for cut in cuts), reverse=True):
        if max(rooms, default=0) < tokens:
            rooms.append(4096)
        rooms[rooms.index(min(room for room in rooms if room >= tokens))] -= tokens
    return len(rooms)


def test_long_cuts_of_similar_length_fill_as_well_as_by_best_fit_and_are_still_shuffled():
    cuts = like_librispeech(1000)
    sampler, mates = SingleCutSampler(cuts, max_tokens=4096, pack=True, shuffle=True), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        rows = list(sampler)
        assert len(rows) <= rows_of_best_fit_decreasing(cuts)
        assert fill(rows) >= 0.98
        assert sorted(cut.id for row in rows for cut in row) == sorted(cuts.ids)
        mates.append({(a, b) for row in rows for a in row.ids for b in row.ids if a < b})
    assert len(mates[0] & mates[1]) < 0.15 * len(mates[0])


@pytest.mark.parametrize("options", [{}, {"max_cuts": 4}, {"max_duration": 47.5}, {"buffer_size": 300}])
def test_rows_of_best_fit_keep_every_limit_and_hold_no_id_twice(options):
    mix = Mixture({"a": like_librispeech(600), "b": like_librispeech(40, seed=1)}, {"a": 3, "b": 1}, by="cuts")
    rows = list(SingleCutSampler(mix, max_tokens=4096, pack=True, shuffle=True, **options))
    assert fill(rows) >= 0.96
    assert sum(map(len, rows)) == 640
    assert all(len(set(row.ids)) == len(row) <= options.get("max_cuts", 640) for row in rows)
    assert all(sum(cut.duration for cut in row) <= options.get("max_duration", 50) for row in rows)


def test_a_mixtures_rows_are_full_and_hold_no_id_twice():
    mix = Mixture({"a": timed_cuts(1200, 2, 20), "b": timed_cuts(30, 2, 12)}, {"a": 7, "b": 3}, by="tokens")
    rows = list(SingleCutSampler(mix, max_tokens=4096, pack=True, shuffle=True))
    assert fill(rows) >= 0.99
    assert all(len(set(row.ids)) == len(row) for row in rows)


def test_pairs_fill_the_limit_that_binds():
    source, target = timed_cuts(800, 1, 5), timed_cuts(800, 2, 20)
    sampler = CutPairsSampler(source, target, max_source_duration=60, max_target_tokens=4096, pack=True, shuffle=True)
    assert fill([targets for _, targets in sampler]) >= 0.99


def test_unshuffled_rows_are_the_same_in_every_epoch():
    sampler = SingleCutSampler(timed_cuts(200, 2, 20), max_tokens=4096, pack=True)
    first = run(sampler)
    sampler.set_epoch(1)
    assert run(sampler) == first


def test_a_cut_that_is_longer_than_a_row_stays_whole_and_alone(kind, tmp_path):
    sampler = SingleCutSampler(present(make_cuts([4, 30, 6, 0]), kind, tmp_path), max_duration=10, pack=True)
    with pytest.warns(UserWarning, match="'c1' alone exceeds"):
        assert sorted(map(sorted, run(sampler))) == [["c0", "c2", "c3"], ["c1"]]


@pytest.mark.parametrize("kind", ["eager", "stream"])
@pytest.mark.parametrize("seed", range(20))
def test_the_guarantees_hold_through_resumes(seed, kind, tmp_path):
    scenario = Scenario.draw(seed, kind, tmp_path, pack=True)
    seen, state = [], None
    for steps in [*(scenario.rng.randint(0, 2) for _ in range(8)), 999]:
        if seed % 2:
            scenario.draw_limits()
        scenario.limits.setdefault("tokens", 70)
        scenario.options["strict"] = False
        samplers = scenario.ranks(scenario.rng.randint(1, 3))
        for sampler in samplers if state else []:
            sampler.load_state_dict(state, keep_limits=True)
        ranks = [[batch for _, batch in zip(range(steps), sampler, strict=False)] for sampler in samplers]
        assert len({len(batches) for batches in ranks}) == 1
        assert all(len(ids(batch)) == 1 or scenario.holds_limits(batch) for batch in flat(ranks))
        seen += flat([ids(batch) for batch in flat(ranks)])
        state = through_json(samplers[0].state_dict())
    assert sorted(cut_id for cut_id in seen if "_dup" not in cut_id) == scenario.expected_ids
