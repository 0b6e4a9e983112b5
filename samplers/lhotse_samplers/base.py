"""What the two samplers share: Lhotse's sampler protocol, over a position in a plan."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from lhotse.cut import Cut
from lhotse.dataset.sampling.base import CutSampler

from lhotse_samplers.budget import Budget, whole_number
from lhotse_samplers.indexed import IndexedInput
from lhotse_samplers.inputs import Cuts, open_input
from lhotse_samplers.plan import Settings
from lhotse_samplers.ranks import find_rank
from lhotse_samplers.reader import Batch, Progress, Reader
from lhotse_samplers.state import Fingerprint, Position, check_data, overridden, read_state, write_state

Self = TypeVar("Self", bound="PlannedSampler")


class PlannedSampler(CutSampler):
    """The base of :class:`SingleCutSampler` and :class:`CutPairsSampler`, which document the options."""

    def __init__(
        self,
        sides: Sequence[Cuts],
        limits: Mapping[str, Any],
        *,
        shuffle: bool,
        group_by_length: bool | None,
        buffer_size: int | None,
        drop_last: bool,
        seed: int,
        world_size: int | None,
        rank: int | None,
    ) -> None:
        found = find_rank(rank, world_size)
        rank, world_size = found.rank, found.world_size
        super().__init__(bool(shuffle), bool(drop_last), world_size, rank, whole_number("seed", seed))
        self._budget = Budget.from_options(limits, len(sides))
        self._group_by_length = bool(shuffle if group_by_length is None else group_by_length)
        self._buffer_size = None if buffer_size is None else whole_number("buffer_size", buffer_size, least=1)
        self._input = open_input(*sides)
        if world_size > 1 and not isinstance(self._input, IndexedInput):
            self._input.check_shared()
        self._position = Position()
        #: The loaded position, until the first ``set_epoch`` after the load.
        self._restored: Position | None = None
        #: Stands at ``_position``; made on demand.
        self._reader: Reader | None = None
        self._fingerprint(self._settings, self._position)  # a cut without a limited length is refused now

    # What there is

    @property
    def num_cuts(self) -> int | None:
        """The cuts (or pairs) in an epoch, over all ranks and after :meth:`filter`. None when streaming."""
        return self._input.num_cuts if isinstance(self._input, IndexedInput) else None

    @property
    def remaining_cuts(self) -> int | None:
        """The cuts (or pairs) that no rank has had yet in this epoch. None when streaming."""
        if self.num_cuts is None:
            return None
        return 0 if self._position.finished else self.num_cuts - self._position.cuts_in_epoch

    @property
    def remaining_duration(self) -> float | None:
        """The seconds in :attr:`remaining_cuts`; of the source side for pairs. None when streaming."""
        if not isinstance(self._input, IndexedInput):
            return None
        return 0.0 if self._position.finished else self._input.remaining_duration(self._settings, self._position)

    @property
    def remaining_steps(self) -> int | None:
        """The batches that each rank has yet to get in this epoch. None when streaming."""
        if not isinstance(self._input, IndexedInput):
            return None
        if self._position.finished:
            return 0
        return self._input.remaining_steps(self._settings, self._position, self.world_size)

    @property
    def num_steps(self) -> int | None:
        """The batches for each rank in this epoch, those before a resume included. None when streaming."""
        remaining = self.remaining_steps
        return None if remaining is None else self._position.steps + remaining

    def __len__(self) -> int:
        if (steps := self.num_steps) is None:
            raise TypeError("A sampler over a stream has no length. Pass an eager CutSet or a manifest file.")
        return steps

    def __bool__(self) -> bool:
        return True

    def get_report(self) -> str:
        """Lhotse's report of kept and discarded cuts, and how many were repeated in this epoch."""
        repeated = self._position.repeated
        note = f"\n| cuts repeated so that every rank has a last batch: {repeated} |" if repeated else ""
        return super().get_report() + note

    # Steering

    def filter(self: Self, predicate: Callable[[Cut], bool]) -> Self:
        """Keep only the cuts that pass; a pair stays if both of its cuts do. Starts the epoch anew.

        The answer must depend on the cut alone. Indexed cuts are all read and asked about now.
        """
        if self._just_restored_state and self._position.steps and not self._position.finished:
            raise ValueError("filter() would change the epoch being resumed. Call it before load_state_dict().")
        self._input.filter(predicate)
        self._restored = None
        if not (self._just_restored_state and self._position.finished):
            self._move_to(Position(self.epoch))
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the shuffled order.

        The first call after :meth:`load_state_dict`, if it names the saved epoch, returns to the saved
        position, whatever was read in between.
        """
        epoch = whole_number("epoch", epoch)
        restored, self._restored = self._restored, None
        if restored is not None and restored.epoch == epoch:
            # An unmoved sampler is there already, unless allow_iter_to_reset_state() gave that up.
            if self._position is not restored:
                self._move_to(restored, restored=True)
        elif epoch != self._position.epoch or (self._position.finished and not self._just_restored_state):
            self._move_to(Position(epoch))

    def __iter__(self: Self) -> Self:
        """Start the epoch anew, unless a position was restored and nothing has been read since."""
        if not self._just_restored_state:
            self._move_to(Position(self.epoch))
        return self

    def __next__(self) -> Batch:
        reader = self._take_reader()
        try:
            batch, progress = next(reader)
        except StopIteration:
            self._finish()
            raise
        self._advance(progress)
        self._reader = reader
        return batch

    # Saving and resuming

    def state_dict(self) -> dict[str, Any]:
        """The position of all ranks, in plain types. Every rank gives the same, so save any one's."""
        return write_state(self._settings, self._position, self._fingerprint(self._settings, self._position))

    def load_state_dict(self, state_dict: Mapping[str, Any], *, keep_limits: bool = False) -> None:
        """Continue where :meth:`state_dict` was called, on this or any other number of ranks.

        Saved options replace this sampler's, with a warning. ``state_dict`` is not altered.

        :param keep_limits: keep this sampler's ``max_*`` limits, ``strict`` and ``quadratic_duration``,
            and batch the epoch's remaining cuts under them.
        :raises ValueError: if the state is damaged or was saved over other data. The sampler is unchanged.
        """
        settings, position, data = read_state(state_dict, self._budget.sides)
        check_data(data, self._fingerprint(settings, position))
        if keep_limits and settings.budget != self._budget:
            settings, position = replace(settings, budget=self._budget), position.leaving(settings.budget)
        if self._just_restored_state and (settings, position) == (self._settings, self._position):
            self._restored = self._position
            return  # StatefulDataLoader loads every state twice, and a replay is slow
        reader = self._open(settings, position) if position.steps else None  # a stream is checked by replay
        if changes := overridden(self._settings, settings):
            warnings.warn(f"Resuming with the saved options: {'; '.join(changes)}.", stacklevel=2)

        # StatefulDataLoader loads only when it is iterated, which is after set_epoch(the next epoch).
        at_next_epoch = position.finished and self._position == Position(position.epoch + 1)
        self._budget, self._buffer_size = settings.budget, settings.buffer_size
        self.shuffle, self._group_by_length = settings.shuffle, settings.group_by_length
        self.drop_last, self.seed = settings.drop_last, settings.seed
        self._restored = position
        if at_next_epoch:
            self._move_to(self._position)
        else:
            self._move_to(position, restored=True)
            self._reader = reader

    def __getstate__(self) -> Any:
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self), _reader=None)
        return CutSampler.__getstate__(twin)

    # Shared with ResumableDataLoader, which reads ahead and advances later

    @property
    def _settings(self) -> Settings:
        return Settings(self._budget, self.shuffle, self._group_by_length, self._buffer_size, self.drop_last, self.seed)

    def _fingerprint(self, settings: Settings, position: Position) -> Fingerprint:
        return self._input.fingerprint([settings.budget, *(stage.budget for stage in position.earlier)])

    def _open(self, settings: Settings, position: Position) -> Reader:
        return Reader(self._input, settings, position, self.world_size, self.rank, self._transforms)

    def _take_reader(self) -> Reader:
        """The batches after the present position. Reading them does not move the sampler."""
        reader, self._reader = self._reader, None
        if reader is None or reader.process != os.getpid():  # a forked child shares its parent's open files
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
        stats.kept_cuts = position.cuts_in_epoch // self.world_size  # the state has no figure for one rank
