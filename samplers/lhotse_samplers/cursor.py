"""A sampler's position in its plan, and the reading of this rank's batches from there on.

The loader and the framework adapters of this package call the private methods here too.
"""

from __future__ import annotations

import copy
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.dataset.sampling.base import CutSampler, attach_dataloading_info, mark_as_duplicate
from torch.utils.data import get_worker_info

from lhotse_samplers.planning.batches import Budget, whole_number
from lhotse_samplers.planning.settings import Position, Settings
from lhotse_samplers.planning.steps import Step, empty_epoch
from lhotse_samplers.ranks import LateRank, Rank, others_agree
from lhotse_samplers.sources.indexed import IndexedInput
from lhotse_samplers.sources.manifest import row_blocks
from lhotse_samplers.sources.mixture import Cuts, Mixture
from lhotse_samplers.sources.opening import SamplerInput, open_input
from lhotse_samplers.sources.streamed import CHECKSUM_MODULUS, StreamedInput

#: A CutSet, a tuple of two, or whatever a function given to ``map`` makes of them.
Batch = Any


class PlanCursor(CutSampler):
    """A position in the plan of an epoch, which moves as batches are consumed.

    Reading and moving are apart, so that a loader can read ahead: :meth:`_take_reader` gives a :class:`Reader` of
    batches, each with its :class:`Progress`, and :meth:`_advance` takes that progress once the batch is consumed.
    Lhotse's ``_just_restored_state`` is true from the loading of a state until the first such move.
    """

    def __init__(
        self,
        sides: Sequence[Cuts | Mixture | None],
        limits: Mapping[str, Any],
        *,
        shuffle: bool,
        group_by_length: bool | None,
        buffer_size: int | None,
        drop_last: bool,
        seed: int,
        world_size: int | None,
        rank: int | None,
        constant_length: bool,
    ) -> None:
        self._late_rank = LateRank(rank, world_size)
        super().__init__(bool(shuffle), bool(drop_last), 1, 0, whole_number("seed", seed))
        self._budget = Budget.from_options(limits, len(sides))
        self._group_by_length = bool(shuffle if group_by_length is None else group_by_length)
        self._buffer_size = None if buffer_size is None else whole_number("buffer_size", buffer_size, least=1)
        options = Settings(
            self._budget, self.shuffle, self._group_by_length, self._buffer_size, self.drop_last, self.seed
        )
        self._input, self._weighting = open_input(sides, options)
        #: A loaded state's settings, for ``halves_windows`` and ``sorts_files``. Otherwise those follow from the data.
        self._loaded: Settings | None = None
        if constant_length and isinstance(self._input, StreamedInput):
            raise ValueError("A stream has no length to keep constant. Pass an eager CutSet or a manifest file.")
        self._constant_length = bool(constant_length)
        self._position = self._start_of(0)
        #: The loaded position, until the first ``set_epoch`` after the load.
        self._restored: Position | None = None
        #: Reads on from ``_position``. It is made on demand.
        self._reader: Reader | None = None
        #: The batches that were taken since the epoch was chosen.
        self._taken = 0
        #: Under a plain ``DataLoader`` with workers, the position before each batch that its loop has yet to get.
        #: It is None if that cannot be told.
        self._ahead: deque[Position] | None = deque()
        #: Every answer that ``len()`` has given, with the number of ranks that it was for.
        self._lengths_told: set[tuple[int, int]] = set()
        #: The process that chose the rank. A loader's worker has a mere copy, unless it chooses again.
        self._placed_by = os.getpid()
        if known := self._late_rank.peek():
            self._check_shared(known)
        self._input.fingerprint(self._settings, self._position)  # This refuses a cut that lacks a limited length.

    def __getstate__(self) -> Any:
        self._late_rank.peek()  # A loader's worker has no process group to ask.
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self), _reader=None)
        return CutSampler.__getstate__(twin)

    # Ranks

    @property
    def rank(self) -> int:
        """This process's rank. Unless it was given, it is looked up when it is needed."""
        return self._late_rank.find().rank

    @rank.setter
    def rank(self, rank: int) -> None:
        self._late_rank.rank, self._placed_by = rank, os.getpid()

    @property
    def world_size(self) -> int:
        """The number of ranks. Unless it was given, it is looked up when it is needed."""
        return self._late_rank.find().world_size

    @world_size.setter
    def world_size(self, world_size: int) -> None:
        self._late_rank.world_size = world_size

    def _maybe_init_distributed(self, world_size: int | None, rank: int | None) -> None:
        """Keep Lhotse's constructor from settling the rank."""

    def _bind_ranks(self, rank: int, world_size: int) -> None:
        """Take a framework's data-parallel rank and world size, unless the user has given others."""
        self._late_rank.bind(rank, world_size)
        self._check_shared(self._late_rank.find())

    def _check_shared(self, ranks: Rank) -> None:
        if ranks.world_size > 1 and isinstance(self._input, StreamedInput):
            self._input.check_shared()

    def _check_same_plan(self, settings: Settings, position: Position, world_size: int) -> None:
        """Refuse ranks that hold the same cuts and would plan them differently, as each takes a share of its plan."""
        if world_size == 1 or not isinstance(self._input, IndexedInput):
            return
        plan = [self._input.fingerprint(settings, position), settings.seed if settings.shuffle else None]
        if not others_agree(self._input.contents, str(plan), world_size):
            raise ValueError(
                "Another rank has these cuts in another order, with other lengths or with another seed, so some would "
                "be lost and others repeated. Give every rank's sampler the same seed, and leave the shuffling to it: "
                "pass shuffle_iters=False to CutSet.from_files(), and do not shuffle() an eager CutSet."
            )

    def _check_worker(self) -> None:
        worker = get_worker_info()
        if worker is None or worker.num_workers == 1 or self._placed_by == os.getpid():
            return
        if not (isinstance(self._input, StreamedInput) and self._input.differs_by_process):
            raise ValueError(
                f"Each of the loader's {worker.num_workers} workers has a copy of the sampler, so every batch would "
                "come that many times. Use ResumableDataLoader(dataset, sampler=sampler), without "
                "IterableDatasetWrapper, or a stream that splits itself among the workers."
            )

    # The length of an epoch

    @property
    def constant_length(self) -> bool:
        """Whether every epoch that has yet to begin has the same number of steps."""
        return self._constant_length

    @property
    def _varies_in_length(self) -> bool:
        if self._constant_length or isinstance(self._input, StreamedInput):
            return False
        return self._weighting is not None or (self.shuffle and bool(self._budget.limits))

    @property
    def _ends_with_copies(self) -> bool:
        """Whether the epoch's last step repeats cuts. Of a stream that is not known ahead."""
        if not isinstance(self._input, IndexedInput):
            return False
        return len(self._input.ending(self._settings, self._position, self.world_size).kept) % self.world_size > 0

    def _use_constant_length(self) -> None:
        """Turn ``constant_length`` on. An epoch that has begun keeps its plan, and a stream stays as it is."""
        if self._constant_length or isinstance(self._input, StreamedInput):
            return
        self._constant_length = True
        before, self._position = self._position, self._adopt(self._position)
        if self._restored is not None:
            self._restored = self._position if self._restored is before else self._adopt(self._restored)
        self._reader = None

    @property
    def _epoch_length(self) -> int | None:
        """The steps of a whole epoch of constant length, wherever the sampler stands. It is None for a stream."""
        if not isinstance(self._input, IndexedInput):
            return None
        steps, batches_over = divmod(self._input.constant_count(self._settings), self.world_size)
        return steps + 1 if batches_over and not self.drop_last else steps

    def _start_of(self, epoch: int) -> Position:
        return Position(epoch, constant_length=self._constant_length)

    def _adopt(self, position: Position) -> Position:
        """Return the position, with a constant length if the sampler has one and the epoch has not begun."""
        if self._constant_length and not position.steps:
            return replace(position, constant_length=True)
        return position

    # Reading and moving

    @property
    def _settings(self) -> Settings:
        halves = self.shuffle and self._group_by_length and self._input.has_fixed_windows(self._buffer_size)
        return Settings(
            self._budget,
            self.shuffle,
            self._group_by_length,
            self._buffer_size,
            self.drop_last,
            self.seed,
            self._weighting,
            halves_windows=self._loaded.halves_windows if self._loaded else halves,
            sorts_files=self._loaded.sorts_files if self._loaded else self._sorts_files(self.shuffle),
        )

    def _sorts_files(self, shuffle: bool) -> bool:
        """Whether to take chained manifests in the order of their paths. Only one unshuffled rank has no need to."""
        return shuffle or (self._late_rank.peek() or Rank()).world_size > 1

    @property
    def _has_used_epoch(self) -> bool:
        """Whether a loop has gone through the epoch, or further into it than a look at its first batch."""
        return not self._just_restored_state and (self._position.finished or self._taken > 1)

    @property
    def _corpus_names(self) -> tuple[str, ...]:
        """The names of a mixture's corpora. Other inputs have none."""
        corpora = self._input.corpora if isinstance(self._input, IndexedInput) else []
        return tuple(corpus.name for corpus in corpora if corpus.name)

    def _all_cuts(self) -> Iterator[Batch]:
        """Yield this rank's share of the kept cuts, each once and whatever its weight, a corpus at a time."""
        if not isinstance(self._input, IndexedInput):
            yield from self
            return
        for corpus in self._input.corpora:
            rows = corpus.kept_rows(self._settings.sorts_files)[self.rank :: self.world_size]
            for block in row_blocks(len(rows)):
                yield as_batch(corpus.read(rows[block]))

    def _all_batches(self) -> Iterator[Batch]:
        """Yield the epoch's batches of all ranks, from its start. The sampler does not move."""
        for batch, _ in Reader(self._input, self._settings, self._start_of(self.epoch), Rank(), self._transforms):
            yield batch

    def _open(self, settings: Settings, position: Position) -> Reader:
        ranks = self._late_rank.find()
        self._check_shared(ranks)
        self._check_same_plan(settings, position, ranks.world_size)
        return Reader(self._input, settings, position, ranks, self._transforms)

    def _take_reader(self) -> Reader:
        """Return a reader of the batches after the present position. Reading them does not move the sampler."""
        reader, self._reader = self._reader, None
        # A forked child needs a reader of its own, since it shares its parent's open files.
        if reader is None or reader.process != os.getpid() or reader.ranks != self._late_rank.find():
            reader = self._open(self._settings, self._position)
        return reader

    def _advance(self, progress: Progress) -> None:
        """Count one batch as consumed."""
        self._position, self._reader, self._just_restored_state = progress.position, None, False
        self._taken += 1
        stats = self.diagnostics.current_epoch_stats
        stats.kept_batches += 1
        stats.kept_cuts += progress.own_cuts
        stats.discarded_batches += progress.dropped_batches
        stats.discarded_cuts = progress.position.discarded

    def _finish(self) -> None:
        """Note that the epoch has no more batches."""
        self._position, self._just_restored_state = replace(self._position, finished=True), False

    def _move_to(self, position: Position, *, restored: bool = False) -> None:
        self._position, self._reader, self._just_restored_state = position, None, restored
        self.epoch, self._taken, self._ahead = position.epoch, 0, deque()
        self.diagnostics.set_epoch(position.epoch)
        self.diagnostics.reset_current_epoch()
        stats = self.diagnostics.current_epoch_stats
        stats.kept_batches, stats.discarded_cuts = position.steps, position.discarded
        if position.steps:
            stats.kept_cuts = position.cuts_in_epoch // self.world_size  # The state has no figure for one rank.


class Progress(NamedTuple):
    """What changes once a batch is consumed."""

    position: Position
    own_cuts: int
    dropped_batches: int


class Reader(Iterator[tuple[Batch, Progress]]):
    """One pass from a position to the end of its epoch, which turns the planned steps into one rank's batches."""

    def __init__(
        self,
        cuts: SamplerInput,
        settings: Settings,
        position: Position,
        ranks: Rank,
        transforms: Sequence[Callable[[Batch], Batch]],
    ) -> None:
        self.process, self.ranks = os.getpid(), ranks
        self._input, self._settings, self._position = cuts, settings, position
        self._world_size, self._rank, self._transforms = ranks.world_size, ranks.rank, transforms
        if not settings.budget.has_limit and not position.finished:
            warnings.warn(
                "Nothing limits the size of a batch, so all cuts form one. Pass max_cuts or another max_* limit, "
                "or load a state that has limits.",
                stacklevel=5,
            )
        self._steps = iter(()) if position.finished else cuts.steps(settings, position, ranks.world_size)
        self._warned_of_long_cut = False

    def __next__(self) -> tuple[Batch, Progress]:
        step = next(self._steps, None)
        if step is None:
            if not self._position.steps and not self._position.finished:
                self._explain_empty_epoch()
            raise StopIteration
        items, earlier_copies = step.share(self._rank)
        self._position = self._after(step)  # This comes first, since the user's functions may change the cuts.
        batch = self._build(items, earlier_copies)
        dropped_batches = int(np.count_nonzero(step.dropped.sizes)) if step.dropped else 0
        return batch, Progress(self._position, len(items), dropped_batches)

    def _after(self, step: Step) -> Position:
        repeated = self._world_size - len(step.batches)
        if repeated:
            warnings.warn(
                f"Too few cuts are left to give each of {self._world_size} ranks a last batch: {repeated} "
                "repeated, with '_dup' in their ids. drop_last=True leaves that step out instead.",
                stacklevel=4,
            )
        return replace(
            self._position,
            cuts=self._position.cuts + len(step.batches.items),
            steps=self._position.steps + 1,
            finished=step.last,
            checksum=(self._position.checksum + self._input.checksum(step.batches.items)) % CHECKSUM_MODULUS,
            discarded=self._input.rejected + (len(step.dropped.items) if step.dropped else 0),
            repeated=repeated,
        )

    def _build(self, items: np.ndarray, earlier_copies: int) -> Batch:
        sides = self._input.read(items)
        if len(items) == 1:
            self._warn_if_too_long(items, sides[0][0])
        if earlier_copies:
            sides = [[duplicate(cut, earlier_copies - 1) for cut in cuts] for cuts in sides]
        return build_batch(sides, self._transforms, self.ranks)

    def _warn_if_too_long(self, items: np.ndarray, cut: Cut) -> None:
        budget = self._settings.budget
        if not self._warned_of_long_cut and budget.fill(items, self._input.measure) > 1:
            self._warned_of_long_cut = True
            warnings.warn(
                f"Cut {cut.id!r} alone exceeds the limits ({budget}), so it forms a batch of its own, as "
                "will any other such cut. Raise the limits, or remove long cuts with select().",
                stacklevel=5,
            )

    def _explain_empty_epoch(self) -> None:
        message = empty_epoch(self._settings, self._world_size, self._input.rejected)
        if self._settings.drop_last:
            raise ValueError(message)
        warnings.warn(message, stacklevel=4)


def as_batch(sides: list[list[Cut]]) -> Batch:
    """Return a CutSet, or a tuple of two for pairs."""
    return CutSet(sides[0]) if len(sides) == 1 else tuple(map(CutSet, sides))


def build_batch(sides: list[list[Cut]], transforms: Sequence[Callable[[Batch], Batch]], ranks: Rank) -> Batch:
    """Return the cuts as a sampler yields them."""
    batch = as_batch(sides)
    for transform in transforms:
        batch = transform(batch)
    for cuts in batch if isinstance(batch, tuple) else (batch,):
        if isinstance(cuts, CutSet):
            # The CutSet gets the info too: that is where IterableDatasetWrapper looks for a pair's.
            attach_dataloading_info([cuts, *cuts], ranks.rank, ranks.world_size)
    return batch


def duplicate(cut: Cut, number: int) -> Cut:
    """Return a copy with ``_dup`` and the number after its id."""
    return copy.deepcopy(cut).with_id(mark_as_duplicate(number)(cut.id))
