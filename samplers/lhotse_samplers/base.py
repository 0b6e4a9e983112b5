"""What the two samplers share: Lhotse's sampler protocol, over a position in a plan."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar

from lhotse.cut import Cut

from lhotse_samplers.budget import whole_number
from lhotse_samplers.cursor import PlanCursor
from lhotse_samplers.frameworks import check_caller
from lhotse_samplers.indexed import IndexedInput
from lhotse_samplers.mixture_input import MixtureInput
from lhotse_samplers.position import Position, Settings
from lhotse_samplers.reader import Batch
from lhotse_samplers.selection import Selection
from lhotse_samplers.state import State, check_data, overridden, read_state, write_state

Self = TypeVar("Self", bound="PlannedSampler")


class PlannedSampler(PlanCursor):
    """The base of :class:`SingleCutSampler` and :class:`CutPairsSampler`, which document the options."""

    # What there is

    @property
    def num_cuts(self) -> int | None:
        """The cuts (or pairs) in this epoch, over all ranks and after :meth:`filter`. None when streaming."""
        return self._input.num_cuts(self._settings, self._position) if isinstance(self._input, IndexedInput) else None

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
        world_size = self.world_size
        return -(-len(self._input.ending(self._settings, self._position, world_size).kept) // world_size)

    @property
    def num_steps(self) -> int | None:
        """The batches for each rank in this epoch, those before a resume included. None when streaming."""
        remaining = self.remaining_steps
        return None if remaining is None else self._position.steps + remaining

    def __len__(self) -> int:
        check_caller(self)
        if (steps := self.num_steps) is None:
            raise TypeError("A sampler over a stream has no length. Pass an eager CutSet or a manifest file.")
        return steps

    def __bool__(self) -> bool:
        return True

    def get_report(self) -> str:
        """Return Lhotse's report of kept and discarded cuts, and how many were repeated in this epoch."""
        repeated = self._position.repeated
        note = f"\n| cuts repeated so that every rank has a last batch: {repeated} |" if repeated else ""
        return super().get_report() + note

    # Steering

    def filter(self: Self, predicate: Callable[[Cut], bool]) -> Self:
        """Keep only the cuts that pass, and start the epoch anew. A pair stays if both of its cuts do.

        The answer must depend on the cut alone. Indexed cuts are all built and asked about now, so prefer
        :meth:`select` where it will do.
        """
        self._keep("filter", predicate)
        return self

    def select(
        self: Self,
        *,
        min_duration: float | None = None,
        max_duration: float | None = None,
        min_tokens: int | None = None,
        max_tokens: int | None = None,
        ids: Iterable[str] | None = None,
        exclude_ids: Iterable[str] | None = None,
        corpus: str | None = None,
        side: Literal["source", "target"] | None = None,
    ) -> Self:
        """Do what :meth:`filter` does from the index alone, without building a cut. The bounds are inclusive.

        :param ids: keep only the cuts with these ids. An id that no cut has is ignored.
        :param exclude_ids: leave out the cuts with these ids.
        :param corpus: select in this corpus of a mixture only, and leave the others as they are.
        :param side: apply the bounds to this side of each pair, rather than to both.
        """
        if corpus is not None and corpus not in self._corpus_names:
            known = ", ".join(map(repr, self._corpus_names)) or "not a Mixture"
            raise ValueError(f"There is no corpus {corpus!r} to select in: the sampler's cuts are {known}.")
        options = {
            "min_duration": min_duration,
            "max_duration": max_duration,
            "min_tokens": min_tokens,
            "max_tokens": max_tokens,
            "ids": ids,
            "exclude_ids": exclude_ids,
            "side": side,
        }
        self._keep("select", Selection.from_options(options, self._budget.sides), corpus)
        return self

    def _keep(self, method: str, rule: Selection | Callable[[Cut], bool], corpus: str | None = None) -> None:
        if self._just_restored_state and self._position.steps and not self._position.finished:
            raise ValueError(f"{method}() would change the epoch being resumed. Call it before load_state_dict().")
        self._input.keep(rule, corpus)
        self._restored = None
        if not (self._just_restored_state and self._position.finished):
            self._move_to(self._start_of(self.epoch))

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
            self._move_to(self._start_of(epoch))

    def __iter__(self: Self) -> Self:
        """Start the epoch anew, unless a position was restored and nothing has been read since."""
        check_caller(self)
        if not self._just_restored_state:
            self._move_to(self._start_of(self.epoch))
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
        """Return the position of all ranks, in plain types. Every rank gives the same, so save any one's."""
        settings, position, constant_batches = self._settings, self._position, None
        if position.constant_length and isinstance(self._input, IndexedInput):
            constant_batches = self._input.constant_count(position.stage_settings(settings)[0])
        return write_state(State(settings, position, self._input.fingerprint(settings, position), constant_batches))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, keep_limits: bool = False, keep_weights: bool = False
    ) -> None:
        """Continue where :meth:`state_dict` was called, on this or any other number of ranks.

        Saved options replace this sampler's, with a warning. ``state_dict`` is not altered.

        :param keep_limits: keep this sampler's ``max_*`` limits, ``strict``, ``quadratic_duration`` and
            ``pack``, and batch the epoch's remaining cuts under them.
        :param keep_weights: keep the options of this sampler's :class:`Mixture`, and draw by them from here on.
            Each corpus goes on from where it is in its pass.
        :raises ValueError: if the state is damaged or was saved over other data. The sampler is unchanged.
        """
        settings, position, data, constant_batches = read_state(state_dict, self._budget.sides)
        check_data(data, self._input.fingerprint(settings, position))
        if constant_batches is not None and isinstance(self._input, IndexedInput):
            self._input.set_constant_count(position.stage_settings(settings)[0], constant_batches)
        settings, position = self._with_kept_options(settings, self._adopt(position), keep_limits, keep_weights)
        if self._just_restored_state and (settings, position) == (self._settings, self._position):
            self._restored = self._position
            return  # StatefulDataLoader loads every state twice, and a replay is slow.
        reader = self._open(settings, position) if position.steps else None  # This checks a stream by replaying it.
        if changes := overridden(self._settings, settings):
            warnings.warn(f"Resuming with the saved options: {'; '.join(changes)}.", stacklevel=2)

        # StatefulDataLoader loads only when it is iterated, which is after set_epoch(the next epoch).
        at_next_epoch = position.finished and self._position == self._start_of(position.epoch + 1)
        self._budget, self._buffer_size, self._weighting = settings.budget, settings.buffer_size, settings.weighting
        self.shuffle, self._group_by_length = settings.shuffle, settings.group_by_length
        self.drop_last, self.seed = settings.drop_last, settings.seed
        self._constant_length = self._constant_length or position.constant_length
        self._restored = position
        if at_next_epoch:
            self._move_to(self._start_of(position.epoch + 1))
        else:
            self._move_to(position, restored=True)
            self._reader = reader

    def _with_kept_options(
        self, saved: Settings, position: Position, keep_limits: bool, keep_weights: bool
    ) -> tuple[Settings, Position]:
        """Return the saved settings with those that the sampler keeps, and the position as seen from them."""
        settings = saved
        if keep_limits and self._budget.has_limit:
            settings = replace(settings, budget=self._budget)
        own, old = self._weighting, saved.weighting
        if keep_weights and isinstance(self._input, MixtureInput) and own and old and own.options != old.options:
            settings = replace(settings, weighting=self._input.reweighted(saved, position, own))
        return settings, position if settings == saved else position.leaving(saved)
