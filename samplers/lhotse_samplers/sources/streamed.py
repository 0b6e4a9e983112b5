"""An input that can only be read from its start: it plans window by window, and resumes by replay."""

from __future__ import annotations

import random
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.lazy import (
    LazyInfiniteApproximateMultiplexer,
    LazyIteratorChain,
    LazyManifestIterator,
    LazyRepeater,
    LazyShuffler,
)

from lhotse_samplers.planning.batches import Batches, Length
from lhotse_samplers.planning.hashing import derive_key, permutation
from lhotse_samplers.planning.planner import Planner
from lhotse_samplers.planning.settings import Fingerprint, Position, Settings, other_data
from lhotse_samplers.planning.steps import Step, deal
from lhotse_samplers.sources.corpus import Selection, order_by_path
from lhotse_samplers.sources.lengths import length_of

CHECKSUM_MODULUS = 1 << 48  # Any JSON reader keeps numbers of this size exact.
_DEFAULT_BUFFER_SIZE = {1: 20_000, 2: 40_000}  # By the number of sides.
_IN_ORDER_BUFFER_SIZE = 1_000
_IDS_REMEMBERED = 100_000
# Lazy pad(), mix() and truncate() name their results at random, anew in every pass.
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# The attributes in which a lazy node keeps its inputs, and those in which it counts its passes.
_INPUT = ("cuts", "iterator", "source", "mix_in_cuts")
_INPUTS = ("iterators", "sources")
_PASS_COUNTERS = ("epoch", "num_iters", "num_times_iterated")


class StreamedInput:
    """One lazy CutSet, or two in step. An item is a tuple with one cut for each side."""

    def __init__(self, sides: list[CutSet]) -> None:
        self._sides = sides
        self._rules: list[Selection | Callable[[Cut], bool]] = []
        #: How many items the filters have turned down in the latest pass.
        self.rejected = 0

    def check_shared(self) -> None:
        """Check that every rank sees the same stream, since dealing it out would otherwise lose cuts."""
        alone = "world_size=1 and rank=0, so that each rank batches a stream of its own"
        if any(map(splits_itself, self._sides)):
            raise ValueError(
                "With split_for_dataloading=True the cuts are split among the ranks already, and the sampler "
                f"would split them again and lose most. Turn that off, or give the sampler {alone}."
            )
        if seed := next(filter(None, map(process_seed, self._sides)), None):
            raise ValueError(
                f"With seed={seed!r} the ranks see different streams, and would lose or repeat cuts and take "
                f"unequal numbers of steps. Give the CutSet an integer seed, or the sampler {alone}."
            )

    @property
    def differs_by_process(self) -> bool:
        return any(splits_itself(side) or process_seed(side) for side in self._sides)

    @property
    def is_endless(self) -> bool:
        return is_endless(self._sides[0])

    def has_fixed_windows(self, buffer_size: int | None) -> bool:
        return True  # A stream is shuffled only within its windows.

    def keep(self, rule: Selection | Callable[[Cut], bool], corpus: str | None = None) -> None:
        """Keep only the cuts that pass, as they come."""
        self._rules.append(rule)

    def measure(self, items: np.ndarray, length: Length) -> np.ndarray:
        return np.array([length_of(item[length.side], length) for item in items], dtype=np.float64)

    def read(self, items: np.ndarray) -> list[list[Cut]]:
        """Return the cuts of each side."""
        return [list(cuts) for cuts in zip(*items, strict=True)]

    def checksum(self, items: np.ndarray) -> int:
        """Return a sum over the items' ids and durations, so that it can be taken in pieces."""
        texts = (f"{_RANDOM_ID.sub('', str(cut.id))} {cut.duration:.6f}" for item in items for cut in item)
        return sum(zlib.crc32(text.encode(errors="surrogatepass")) for text in texts)

    def fingerprint(self, settings: Settings, position: Position) -> Fingerprint:
        """The checksum stands for the cuts, but cannot tell in which order the files were taken."""
        if self._sorts_files(settings) and chains_files(self._sides[0]):
            return {"input": "streamed", "chained files": "sorted"}
        return {"input": "streamed"}

    def steps(self, settings: Settings, position: Position, world_size: int) -> Iterator[Step]:
        """Replay the stream up to ``position``, and return the steps after it."""
        size = settings.buffer_size or _DEFAULT_BUFFER_SIZE[len(self._sides)]
        if not (settings.shuffle or settings.group_by_length):
            size = min(size, _IN_ORDER_BUFFER_SIZE)  # Nothing is sorted, so a larger window would only take memory.
        replayed = checksum = 0

        def on_skip(items: np.ndarray) -> None:
            nonlocal replayed, checksum
            replayed += len(items)
            checksum = (checksum + self.checksum(items)) % CHECKSUM_MODULUS

        chunks = self._windows(settings, position.epoch, size)
        cursors = [*(stage.cuts for stage in position.earlier), position.cuts]
        for number, stage in enumerate(position.stage_settings(settings)):
            planner = Planner(stage, position.epoch, number, self.measure)
            runs = _skip(planner.batches(chunks, size), cursors[number], on_skip)
            chunks = (run.items for run in runs)  # The next stage batches what this one left.
        first = list(islice(runs, 1))
        if replayed < position.cuts_in_epoch:
            raise other_data(f"the stream ends after {replayed} cuts, and {position.cuts_in_epoch} were consumed")
        if checksum != position.checksum:
            raise other_data(f"the stream's first {replayed} cuts differ in their ids, durations or order")
        lookahead = max(size, _DEFAULT_BUFFER_SIZE[1])
        return deal(chain(iter(first), runs), self.measure, settings, world_size, lookahead)

    def _sorts_files(self, settings: Settings) -> bool:
        """The paths of two sides may sort differently. Sides that Lhotse has shuffled apart are refused when read."""
        return settings.sorts_files and len(self._sides) == 1

    def _windows(self, settings: Settings, epoch: int, size: int) -> Iterator[np.ndarray]:
        examples = self.examples(settings, epoch)
        number = 0
        while len(window := np.fromiter(islice(examples, size), dtype=object)):
            if settings.shuffle:
                window = window[permutation(len(window), derive_key("cuts", settings.seed, epoch, number))]
            yield window
            number += 1

    def examples(self, settings: Settings, epoch: int) -> Iterator[tuple[Cut, ...]]:
        """Yield the items that pass the filters, in the stream's order."""
        self.rejected = 0
        recent_ids = None if repeats_ids(self._sides[0]) else _RecentIds()
        key = derive_key("stream", settings.seed, epoch)
        streams = [replayable(side, key, epoch, self._sorts_files(settings)) for side in self._sides]
        for number, example in enumerate(zip_longest(*streams), start=1):
            if len(example) == 2:
                _check_pair(number, *example)
            if all(_passes(example, rule) for rule in self._rules):
                if recent_ids:
                    recent_ids.add(example[0].id, number)
                yield example
            else:
                self.rejected += 1


def _passes(example: tuple[Cut, ...], rule: Selection | Callable[[Cut], bool]) -> bool:
    return rule.accepts(example) if isinstance(rule, Selection) else all(map(rule, example))


def _skip(runs: Iterable[Batches], count: int, on_skip: Callable[[np.ndarray], None]) -> Iterator[Batches]:
    """Leave out the first ``count`` items, and show them to ``on_skip``."""
    for run in runs:
        if count:
            on_skip(run.items[:count])
        if count < len(run.items):
            yield run.after(count)
        count = max(count - len(run.items), 0)


def _check_pair(number: int, source: Cut | None, target: Cut | None) -> None:
    if source is None or target is None or source.id != target.id:
        found = ["has ended" if cut is None else f"has id {cut.id!r}" for cut in (source, target)]
        raise ValueError(
            f"At pair {number} the source {found[0]} but the target {found[1]}. Streamed sides need the same "
            "ids in the same order; eager CutSets and plain manifest files are joined by id in any order."
        )


class _RecentIds:
    """Finds a duplicate among a stream's latest ids, in bounded memory."""

    def __init__(self) -> None:
        self._newer: set[str] = set()
        self._older: set[str] = set()

    def add(self, cut_id: str, number: int) -> None:
        if cut_id in self._newer or cut_id in self._older:
            raise ValueError(
                f"Duplicate cut id {cut_id!r}: cut {number} of the stream and an earlier one. "
                "Remove the copies, or give them ids of their own with CutSet.modify_ids()."
            )
        self._newer.add(cut_id)
        if len(self._newer) == _IDS_REMEMBERED:
            self._older, self._newer = self._newer, set()


# All that this package knows about the insides of Lhotse's lazy CutSets, in 1.x and in 2.x.


def is_jsonl_file(path: Path) -> bool:
    return path.name.endswith((".jsonl", ".jsonl.gz")) and path.is_file()


def indexable_parts(node: Any) -> list[Path | Sequence[Cut]] | None:
    """Return the manifest files and lists of cuts that make up a CutSet, or None if it must be streamed."""
    if isinstance(node, CutSet):
        return indexable_parts(node.data)
    if isinstance(node, (list, tuple, dict)):
        return [list(node.values()) if isinstance(node, dict) else node]
    if type(node) is LazyManifestIterator or _is_plain_indexed_manifest(node):
        path = Path(str(node.path))
        return [path] if is_jsonl_file(path) else None
    if type(node) is not LazyIteratorChain:
        return None
    parts: list[Path | Sequence[Cut]] = []
    for child in _children(node):
        if (child_parts := indexable_parts(child)) is None:
            return None
        parts += child_parts
    if node.shuffle_iters:  # Lhotse reorders such a chain in place, differently in each process.
        parts.sort(key=lambda part: str(part) if isinstance(part, Path) else "")
    return parts or [[]]


def replayable(node: Any, key: int, epoch: int, sorts_files: bool) -> Iterable[Cut]:
    """Return a copy of a lazy CutSet whose order depends on ``key`` and ``epoch`` alone.

    Lhotse's nodes count how often they were read and draw from shared generators. Left to that, ranks
    would disagree about the stream and a new process could not replay it.
    """
    if not _is_node(node):
        return node
    twin = object.__new__(type(node))
    fields = vars(twin)
    fields.update(vars(node))
    for name in fields.keys() & _INPUT:
        fields[name] = replayable(fields[name], derive_key(key, name == "mix_in_cuts"), epoch, sorts_files)
    for name in fields.keys() & _INPUTS:
        children = fields[name]
        if fields.get("shuffle_iters"):  # Any earlier look at the CutSet has reordered them in place.
            children = sorted(children, key=lambda child: str(getattr(child, "path", "")))
        elif sorts_files and type(node) is LazyIteratorChain:
            children = [children[place] for place in order_by_path([getattr(each, "path", None) for each in children])]
        fields[name] = [replayable(child, derive_key(key, i), epoch, sorts_files) for i, child in enumerate(children)]
    for name in fields.keys() & _PASS_COUNTERS:
        fields[name] = epoch
    if isinstance(node, LazyShuffler):
        fields["rng"] = random.Random(key)
        if "_buffer" in fields:
            fields["_buffer"] = type(fields["_buffer"])()
    elif isinstance(fields.get("seed"), random.Random):
        fields["seed"] = random.Random(key)
    elif fields.get("seed", 0) is None:
        fields["seed"] = key % (1 << 31)
    return twin


def chains_files(node: Any) -> bool:
    """Whether a lazy CutSet reads several files in an order that it was given."""
    chains = (each for each in _nodes(node) if type(each) is LazyIteratorChain and not each.shuffle_iters)
    return any(sum(hasattr(child, "path") for child in _children(each)) > 1 for each in chains)


def repeats_ids(node: Any) -> bool:
    """Whether a lazy CutSet was built to give the same ids again and again."""
    return any(
        isinstance(each, LazyInfiniteApproximateMultiplexer) or (isinstance(each, LazyRepeater) and each.preserve_id)
        for each in _nodes(node)
    )


def is_endless(node: Any) -> bool:
    """Whether a lazy CutSet was built to go on for ever."""
    return any(
        isinstance(each, LazyInfiniteApproximateMultiplexer) or (isinstance(each, LazyRepeater) and each.times is None)
        for each in _nodes(node)
    )


def splits_itself(node: Any) -> bool:
    """Whether a lazy CutSet gives each rank only a share of its cuts."""
    return any(vars(each).get("split_for_dataloading") for each in _nodes(node))


def process_seed(node: Any) -> str | None:
    """Return a seed that each process resolves for itself, ``"trng"`` or ``"randomized"``, if the CutSet has one."""
    seeds = (vars(each).get("seed") for each in _nodes(node))
    return next((seed for seed in seeds if isinstance(seed, str)), None)


def _nodes(node: Any) -> Iterator[Any]:
    if _is_node(node):
        yield node
        for child in _children(node):
            yield from _nodes(child)


def _is_node(node: Any) -> bool:
    return type(node).__module__.startswith("lhotse.") and isinstance(node, Iterable)


def _children(node: Any) -> Iterator[Any]:
    for name, value in vars(node).items():
        if name in _INPUTS:
            yield from value
        elif name in _INPUT:
            yield value


def _is_plain_indexed_manifest(node: Any) -> bool:
    """Lhotse 2 opens a manifest this way when its own index lies beside it."""
    return (
        type(node).__name__ == "LazyIndexedManifestIterator"
        and not node.shuffle
        and not node.skip_decode_errors
        and getattr(node._decode, "__name__", None) == "deserialize_item"
    )
