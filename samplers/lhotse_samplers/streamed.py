"""An input that can only be read from its start: it plans window by window, and resumes by replay."""

from __future__ import annotations

import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, zip_longest

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut

from lhotse_samplers.batches import Batches
from lhotse_samplers.budget import Length
from lhotse_samplers.hashing import derive_key, permutation
from lhotse_samplers.lazy import process_seed, repeats_ids, replayable, splits_itself
from lhotse_samplers.lengths import length_of
from lhotse_samplers.plan import Planner
from lhotse_samplers.position import Fingerprint, Position, Settings, other_data
from lhotse_samplers.selection import Selection
from lhotse_samplers.steps import Step, deal

CHECKSUM_MODULUS = 1 << 48  # Any JSON reader keeps numbers of this size exact.
_DEFAULT_BUFFER_SIZE = {1: 20_000, 2: 40_000}  # By the number of sides.
_IN_ORDER_BUFFER_SIZE = 1_000
_IDS_REMEMBERED = 100_000
# Lazy pad(), mix() and truncate() name their results at random, anew in every pass.
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class StreamedInput:
    """One lazy CutSet, or two in step. An item is a tuple with one cut for each side."""

    def __init__(self, sides: list[CutSet]) -> None:
        self._sides = sides
        self._rules: list[Selection | Callable[[Cut], bool]] = []
        self._has_warned_of_seed = False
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
        seed = next(filter(None, map(process_seed, self._sides)), None)
        if seed and not self._has_warned_of_seed:
            self._has_warned_of_seed = True
            warnings.warn(
                f"With seed={seed!r} the ranks may see different streams, and then lose or repeat cuts and "
                f"take unequal numbers of steps. Give the CutSet an integer seed, or the sampler {alone}.",
                stacklevel=5,
            )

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

    def _windows(self, settings: Settings, epoch: int, size: int) -> Iterator[np.ndarray]:
        examples = self._examples(derive_key("stream", settings.seed, epoch), epoch)
        number = 0
        while len(window := np.fromiter(islice(examples, size), dtype=object)):
            if settings.shuffle:
                window = window[permutation(len(window), derive_key("cuts", settings.seed, epoch, number))]
            yield window
            number += 1

    def _examples(self, key: int, epoch: int) -> Iterator[tuple[Cut, ...]]:
        self.rejected = 0
        recent_ids = None if repeats_ids(self._sides[0]) else _RecentIds()
        streams = [replayable(side, key, epoch) for side in self._sides]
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
