"""Cuts, datasets and ways to run samplers, for the tests and for the processes that they spawn."""

import json
import random
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from lhotse import AudioSource, CutSet, MonoCut, Recording, SupervisionSegment
from lhotse.lazy import LazyFilter

from lhotse_samplers import CutPairsSampler, SingleCutSampler

KINDS = ("eager", "gzip", "stream")


def make_cut(cut_id, duration, **custom):
    """A cut of a recording that does not exist, so that reading audio would fail."""
    source = AudioSource("file", [0], f"nowhere/{cut_id}.wav")
    recording = Recording(cut_id, [source], 16000, round(duration * 16000), duration)
    supervision = SupervisionSegment(cut_id, cut_id, 0, duration, text="text")
    return MonoCut(cut_id, 0, duration, 0, [supervision], recording=recording, custom=custom or None)


def make_cuts(durations, prefix="c"):
    return CutSet.from_cuts(make_cut(f"{prefix}{i}", duration) for i, duration in enumerate(durations))


def random_cuts(count, seed=0, prefix="c"):
    rng = random.Random(seed)
    return make_cuts([round(min(max(rng.lognormvariate(1.2, 0.7), 0.5), 15), 2) for _ in range(count)], prefix)


def timed_cut(cut_id, duration):
    """A bare cut with as many tokens as a speech model's row has for it."""
    return MonoCut(cut_id, 0, duration, 0, custom={"num_tokens": 10 + round(85 * duration)})


def timed_cuts(count, shortest, longest):
    rng = random.Random(count * longest)
    return CutSet([timed_cut(f"c{i}", round(rng.uniform(shortest, longest), 2)) for i in range(count)])


def uses(batches):
    """How often each cut of a mixture came, by its corpus and its id."""
    return Counter((cut.corpus, cut.id) for batch in batches for cut in sides_of(batch)[0])


def anything(cut):
    return True


def most(cut):
    return int(cut.id[1:]) % 7 != 3


def present(cuts, kind, folder, name="cuts"):
    """The same cuts in memory, as a manifest file, or as a lazy CutSet that cannot be indexed."""
    if kind == "eager":
        return cuts
    if kind == "stream":
        return CutSet(LazyFilter(list(cuts), anything))
    path = folder / f"{name}.{'jsonl.gz' if kind == 'gzip' else 'jsonl'}"
    cuts.to_file(path)
    return CutSet.from_jsonl_lazy(path)


def sides_of(batch):
    return batch if isinstance(batch, tuple) else (batch,)


def ids(batch):
    return [cut.id for cut in sides_of(batch)[0]]


def run(sampler, steps=None):
    """The ids in each batch of one loop over the sampler."""
    return [ids(batch) for batch in islice(sampler, steps)]


def flat(nested):
    return [item for part in nested for item in (flat(part) if isinstance(part, list) else [part])]


def through_json(state):
    return json.loads(json.dumps(state))


class IdDataset:
    def __getitem__(self, batch):
        return ids(batch)


@dataclass
class Scenario:
    """Random data and options. ``limits`` hold for each side."""

    rng: random.Random
    sides: list
    limits: dict
    options: dict
    filtered: bool
    expected_ids: list

    @classmethod
    def draw(cls, seed, kind, folder, **fixed):
        rng = random.Random(seed)
        count = rng.choice([1, 3, 8, 25, 60, 150])
        sides = [random_cuts(count, seed + 1000 * side) for side in range(rng.choice([1, 2]))]
        for cut in flat([list(cuts) for cuts in sides]):
            cut.num_tokens = rng.randint(1, 30)
        filtered = rng.random() < 0.3
        options = {
            "shuffle": rng.random() < 0.7,
            "group_by_length": rng.choice([None, None, True, False]),
            "buffer_size": rng.choice([None, None, 1, 7, 40]),
            "seed": seed,
            **fixed,
        }
        expected = sorted(cut.id for cut in sides[0] if not filtered or most(cut))
        sides = [present(cuts, kind, folder, f"side{side}") for side, cuts in enumerate(sides)]
        scenario = cls(rng, sides, {}, options, filtered, expected)
        scenario.draw_limits()
        return scenario

    def draw_limits(self):
        choices = {"duration": [2, 12, 40, 90], "samples": [200_000, 900_000], "tokens": [25, 150], "cuts": [1, 2, 9]}
        units = self.rng.sample(sorted(choices), self.rng.choice([1, 1, 2, 3]))
        self.limits = {unit: self.rng.choice(choices[unit]) for unit in units}
        self.options["strict"] = self.rng.random() < 0.7
        self.options["quadratic_duration"] = self.rng.choice([None, None, 15]) if "duration" in units else None

    def ranks(self, world_size):
        prefixes = [""] if len(self.sides) == 1 else ["source_", "target_"]
        limits = {
            f"max_{'' if unit == 'cuts' else prefix}{unit}": limit
            for unit, limit in self.limits.items()
            for prefix in prefixes
        }
        sampler_type = SingleCutSampler if len(self.sides) == 1 else CutPairsSampler
        samplers = [
            sampler_type(*self.sides, **limits, **self.options, world_size=world_size, rank=rank)
            for rank in range(world_size)
        ]
        return [sampler.filter(most) if self.filtered else sampler for sampler in samplers]

    def holds_limits(self, batch):
        """Worked out from the cuts themselves, without the package's arithmetic."""
        quadratic = self.options["quadratic_duration"] or float("inf")
        sizes = {
            "duration": lambda cut: cut.duration + cut.duration**2 / quadratic,
            "samples": lambda cut: cut.num_samples,
            "tokens": lambda cut: cut.num_tokens,
            "cuts": lambda cut: 1,
        }
        for cuts in sides_of(batch):
            for unit, limit in self.limits.items():
                lengths = [sizes[unit](cut) for cut in cuts]
                if (len(lengths) * max(lengths) if self.options["strict"] else sum(lengths)) > limit + 1e-9:
                    return False
        return True
