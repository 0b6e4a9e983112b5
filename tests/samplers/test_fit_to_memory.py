"""The limit that fits, with steps that run out of memory by a model of the cost."""

import json
import logging
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lhotse import CutSet
from torch.nn.parallel import DistributedDataParallel

from lhotse_samplers import CutPairsSampler, Mixture, SingleCutSampler, fit_to_memory
from lhotse_samplers.fitting import worst_batches
from tests.extraction.kit import run
from tests.samplers.kit import make_cut, make_cuts, present, sides_of
from tests.trainers.forking import rank_server, torchrun_variables

MODULE = "tests.samplers.test_fit_to_memory"


def spoken_cuts(count, seed):
    """Texts and tokens follow the durations loosely, and one text in fifty is far too long."""
    rng, cuts = random.Random(seed), []
    for number in range(count):
        seconds = round(min(max(rng.lognormvariate(1.4, 0.6), 0.5), 20), 2)
        letters = round(seconds * rng.uniform(8, 18) * (3 if rng.random() < 0.02 else 1))
        cuts.append(cut := make_cut(f"c{number}", seconds, num_tokens=round(20 * seconds) + letters // 4))
        cut.supervisions[0].text = "a" * letters
    return CutSet(cuts)


def lengths(batch):
    """For each side, the cuts' lengths in three ways, scaled to about seconds."""
    return [
        each
        for cuts in sides_of(batch)
        for each in (
            [cut.duration for cut in cuts],
            [len(cut.supervisions[0].text) / 13 for cut in cuts],
            [cut.num_tokens / 23 for cut in cuts],
        )
    ]


def random_cost(rng, pads):
    """A few terms with random weights, as attention, a transducer's lattice and a state for each cut have."""
    shapes = [lambda x, y: 4 * len(x), lambda x, y: sum(x), lambda x, y: sum(each**2 for each in x) / 8]
    if pads:
        shapes += [lambda x, y: len(x) * max(x), lambda x, y: len(x) * max(x) * max(y) / 8] * 2
    terms = [(rng.uniform(0.1, 1), rng.choice(shapes), rng.randrange(6), rng.randrange(6)) for _ in range(3)]

    def cost(batch):
        found = lengths(batch)
        return sum(weight * shape(found[i % len(found)], found[j % len(found)]) for weight, shape, i, j in terms)

    return cost


class Device:
    """A step that runs out of memory above a cost."""

    def __init__(self, cost, memory):
        self.cost, self.memory, self.fitted, self.trials = cost, memory, [], 0

    def __call__(self, batch):
        self.trials += 1
        assert len(set(sides_of(batch)[0].ids)) == len(sides_of(batch)[0])
        if (cost := self.cost(batch)) > self.memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.fitted.append(cost)


def padded_seconds(cuts):
    return len(cuts) * max(cut.duration for cut in cuts)


FORMS = {
    "duration": lambda a, b, **options: lambda n: SingleCutSampler(a, max_duration=n, **options),
    "tokens": lambda a, b, **options: lambda n: SingleCutSampler(a, max_tokens=n, max_cuts=40, **options),
    "cuts": lambda a, b, **options: lambda n: SingleCutSampler(a, max_cuts=n, **options),
    "sums": lambda a, b, **options: lambda n: SingleCutSampler(a, max_duration=n, strict=False, **options),
    "packed": lambda a, b, **options: lambda n: SingleCutSampler(a, max_tokens=n, pack=True, **options),
    "pairs": lambda a, b, **options: (
        lambda n: CutPairsSampler(a, b, max_source_duration=n, max_target_duration=1.5 * n, **options)
    ),
    "targets": lambda a, b, **options: lambda n: CutPairsSampler(a, b, max_target_tokens=n, **options),
    "packed pairs": lambda a, b, **options: lambda n: CutPairsSampler(a, b, max_target_tokens=n, pack=True, **options),
    "mixture": lambda a, b, **options: (
        lambda n: SingleCutSampler(Mixture({"a": a, "b": b}, weights={"a": 3, "b": 1}), max_duration=n, **options)
    ),
    "stream": lambda a, b, **options: (
        lambda n: SingleCutSampler(present(a, "stream", None), max_duration=n, quadratic_duration=15, **options)
    ),
}


@pytest.fixture(autouse=True)
def no_collecting(monkeypatch):
    """With pytest's objects, collecting garbage after each failed trial would take most of the time."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.mark.filterwarnings("ignore:Cut .* alone exceeds")
@pytest.mark.parametrize("seed", range(2 * len(FORMS)))
def test_no_batch_of_real_epochs_costs_more_than_the_trials_did(seed):
    rng, form = random.Random(seed), list(FORMS)[seed % len(FORMS)]
    options = {"shuffle": True, "group_by_length": rng.random() < 0.6, "seed": seed}
    device = Device(random_cost(rng, pads="packed" not in form), rng.uniform(300, 900))
    sampler = fit_to_memory(FORMS[form](spoken_cuts(300, seed), spoken_cuts(300, -seed - 1), **options), device)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        assert max(map(device.cost, sampler)) <= max(device.fitted)
    assert device.trials <= 54


@pytest.mark.parametrize("memory", [25, 137, 2000])
@pytest.mark.parametrize("margin", [0, 0.2])
def test_the_limit_is_near_the_largest_that_fits_less_the_margin(memory, margin):
    cuts, device = spoken_cuts(1000, 0), Device(padded_seconds, memory)
    sampler = fit_to_memory(lambda limit: SingleCutSampler(cuts, max_duration=limit), device, margin=margin)
    assert 0.93 * memory < sampler.fitted_limit / (1 - margin) < 1.03 * memory and device.trials <= 36
    assert sampler.state_dict()["limits"] == {"max_duration": sampler.fitted_limit}


def test_frames_of_a_field_and_transforms_of_the_sampler(cuts, tmp_path):
    cuts = run(cuts, tmp_path)[0].to_eager().repeat(20).to_eager()

    def new_sampler(limit):
        return SingleCutSampler(cuts, max_frames={"a": limit}).map(lambda batch: batch.pad(duration=1.3))

    def step(batch):
        assert {cut.duration for cut in batch} == {1.3}
        if len(batch) > 20:
            raise MemoryError

    # The twenty shortest cuts have 18 frames each, and the next have 27.
    assert 0.94 * 21 * 27 <= fit_to_memory(new_sampler, step, margin=0).fitted_limit < 21 * 27


def test_the_extremes_of_a_long_or_endless_stream_are_kept(monkeypatch):
    for name, value in {"_CUTS_AT_A_TIME": 300, "_EXTREMES": 20, "MOST_CUTS": 200}.items():
        monkeypatch.setattr(worst_batches, name, value)
    monkeypatch.setattr("lhotse_samplers.fitting.search._MOST_OF_ENDLESS", 2000)
    cuts = spoken_cuts(2000, 1)
    cuts[1234].supervisions[0].text = "a" * 2000
    device = Device(lambda batch: len(batch) * max(len(cut.supervisions[0].text) for cut in batch), 40_000)
    sampler = fit_to_memory(lambda limit: SingleCutSampler(cuts.repeat(), max_duration=limit), device, margin=0)
    assert sampler.fitted_limit // cuts[1234].duration in (19, 20)


def test_it_stops_at_a_ceiling_where_nothing_runs_out(caplog, monkeypatch):
    cuts, sizes = spoken_cuts(200, 0), []

    def fit(**options):
        return fit_to_memory(
            lambda n: SingleCutSampler(cuts, max_duration=n), lambda b: sizes.append(len(b)), **options
        )

    with caplog.at_level(logging.WARNING):
        assert fit(ceiling=100).fitted_limit == 100 and "stopped at the ceiling: max_duration=100" in caplog.text
    assert fit().fitted_limit < 4 * padded_seconds(cuts) and max(sizes) == 200
    monkeypatch.setattr(worst_batches, "MOST_CUTS", 50)
    sizes.clear()
    assert max(map(len, fit())) <= 50 and 45 < max(sizes) <= 50


def test_a_cut_that_does_not_fit_alone_is_named_and_select_settles_it():
    cuts, device = make_cuts([1, 2, 240, 3] + [2] * 50), Device(padded_seconds, 50)
    with pytest.raises(ValueError, match=r"'c2' \(240 s\) does not fit the memory even alone"):
        fit_to_memory(lambda limit: SingleCutSampler(cuts, max_duration=limit), device)
    assert fit_to_memory(lambda limit: SingleCutSampler(cuts, max_duration=limit).select(max_duration=30), device)


def test_other_errors_pass_and_random_numbers_stay():
    cuts = make_cuts([1, 2, 3])
    before = torch.get_rng_state(), random.getstate()
    fit_to_memory(lambda limit: SingleCutSampler(cuts, max_cuts=limit), lambda _: (torch.rand(1), random.random()))
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    with pytest.raises(ZeroDivisionError):
        fit_to_memory(lambda limit: SingleCutSampler(cuts, max_cuts=limit), lambda _: 1 / 0)
    with pytest.raises(ValueError, match="does not use its argument"):
        fit_to_memory(lambda limit: SingleCutSampler(cuts, max_cuts=2), print)


def test_ranks_without_a_process_group_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match="init_process_group"):
        fit_to_memory(lambda limit: SingleCutSampler(make_cuts([1]), max_cuts=limit), print)


def fit_on_this_rank(folder):
    """Rank 1 alone runs out of memory: before the forward pass, or halfway through the backward pass."""
    dist.init_process_group("gloo")
    rank, cuts, found = dist.get_rank(), spoken_cuts(200, 0), {}
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)), torch.nn.BatchNorm1d(64))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.01)

    def use(batch, memory):
        if rank == 1 and padded_seconds(batch) > memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def train(batch, before=1e9, within=1e9):
        model.zero_grad()
        use(batch, before)
        with layers[0].register_forward_hook(lambda *_: _[2].register_hook(lambda _: use(batch, within)) and None):
            loss = model(torch.randn(len(batch) + 1, 64) + rank).square().sum()
        dist.all_reduce(loss.detach())
        loss.backward()

    steps = {
        "plain": lambda batch: use(batch, 100),
        "before": lambda batch: train(batch, before=100),
        "within": lambda batch: train(batch, within=100),
        "alone": lambda batch: train(batch, before=5),
        "bug": lambda batch: (1 / (1 - rank), dist.barrier()),
    }
    for name, step in steps.items():
        try:
            found[name] = fit_to_memory(lambda limit: SingleCutSampler(cuts, max_duration=limit), step).fitted_limit
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            found[name] = type(error).__name__
    own = spoken_cuts(100 + 50 * rank, rank)
    found["own"] = fit_to_memory(
        lambda limit: SingleCutSampler(own, max_duration=limit, world_size=1, rank=0), steps["within"]
    ).fitted_limit
    train(cuts)
    found["gradient"] = layers[0].weight.grad.abs().sum().item()
    Path(folder, f"{rank}.json").write_text(json.dumps(found))


def test_real_ranks_agree_and_none_hangs_when_one_runs_out_inside_a_step_with_collectives(tmp_path):
    with rank_server(MODULE) as start:
        status = start(f"{MODULE}:fit_on_this_rank", str(tmp_path), torchrun_variables(2), tmp_path / "log")
    assert status == 0, (tmp_path / "log").read_text()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (first.pop("bug"), second.pop("bug")) == ("RuntimeError", "ZeroDivisionError")
    assert first == second and first["alone"] == "ValueError"
    assert all(83 < first[name] < 93 for name in ("plain", "before", "within", "own"))
