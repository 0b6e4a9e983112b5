"""A sampler's inner workings: its input, its settings, its rank and its position.

The loader and the framework adapters of this package call the private methods here too.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from lhotse.dataset.sampling.base import CutSampler

from lhotse_samplers.budget import Budget, whole_number
from lhotse_samplers.index import row_blocks
from lhotse_samplers.indexed import IndexedInput
from lhotse_samplers.inputs import open_input
from lhotse_samplers.late_rank import LateRank
from lhotse_samplers.mixture import Cuts, Mixture
from lhotse_samplers.position import Position, Settings
from lhotse_samplers.ranks import Rank
from lhotse_samplers.reader import Batch, Progress, Reader, as_batch
from lhotse_samplers.streamed import StreamedInput


class PlanCursor(CutSampler):
    """A position in the plan of an epoch, which moves as batches are consumed."""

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
        self._weighting = None
        self._input, self._weighting = open_input(sides, self._settings)
        if constant_length and isinstance(self._input, StreamedInput):
            raise ValueError("A stream has no length to keep constant. Pass an eager CutSet or a manifest file.")
        self._constant_length = bool(constant_length)
        self._position = self._start_of(0)
        #: The loaded position, until the first ``set_epoch`` after the load.
        self._restored: Position | None = None
        #: Reads on from ``_position``. It is made on demand.
        self._reader: Reader | None = None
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
        self._late_rank.rank = rank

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

    # The length of an epoch

    @property
    def constant_length(self) -> bool:
        """Whether every epoch that has yet to begin has the same number of steps."""
        return self._constant_length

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
        grouping = self._group_by_length, self._buffer_size
        return Settings(self._budget, self.shuffle, *grouping, self.drop_last, self.seed, self._weighting)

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
            rows = np.flatnonzero(corpus.kept)[self.rank :: self.world_size]
            for block in row_blocks(len(rows)):
                yield as_batch(corpus.read(rows[block]))

    def _open(self, settings: Settings, position: Position) -> Reader:
        ranks = self._late_rank.find()
        self._check_shared(ranks)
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
        self.epoch = position.epoch
        self.diagnostics.set_epoch(position.epoch)
        self.diagnostics.reset_current_epoch()
        stats = self.diagnostics.current_epoch_stats
        stats.kept_batches, stats.discarded_cuts = position.steps, position.discarded
        if position.steps:
            stats.kept_cuts = position.cuts_in_epoch // self.world_size  # The state has no figure for one rank.
