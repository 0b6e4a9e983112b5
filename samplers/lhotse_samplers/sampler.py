"""The two samplers: Lhotse's sampler protocol, saving and resuming, and the options."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeVar

from lhotse.cut import Cut

from lhotse_samplers.callers import check_caller, find_read_ahead
from lhotse_samplers.cursor import Batch, PlanCursor
from lhotse_samplers.planning.batches import whole_number
from lhotse_samplers.planning.settings import Position, Settings, other_data
from lhotse_samplers.sources.corpus import Selection
from lhotse_samplers.sources.indexed import IndexedInput
from lhotse_samplers.sources.mixture import Cuts, Mixture, MixtureInput
from lhotse_samplers.state import State, differences, overridden, read_state, write_state

Self = TypeVar("Self", bound="PlannedSampler")


class PlannedSampler(PlanCursor):
    """The base of :class:`SingleCutSampler` and :class:`CutPairsSampler`, which document the options."""

    #: The limit that :func:`fit_to_memory` made this sampler with, if it did.
    fitted_limit: float | None = None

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

    @property
    def is_repeating(self) -> bool:
        """Whether the latest batch is a copy that only keeps this rank in step. Leave it out of losses and metrics."""
        return self.rank >= self.world_size - self._received.repeated

    def __len__(self) -> int:
        check_caller(self)
        if (steps := self.num_steps) is None:
            raise TypeError("A sampler over a stream has no length. Pass an eager CutSet or a manifest file.")
        self._lengths_told.add((steps, self.world_size))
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
        restored, self._restored, self._taken = self._restored, None, 0
        if restored is not None and restored.epoch == epoch:
            # An unmoved sampler is there already, unless allow_iter_to_reset_state() gave that up.
            if self._position is not restored:
                self._move_to(restored, restored=True)
        elif epoch != self._position.epoch or (self._position.finished and not self._just_restored_state):
            self._move_to(self._start_of(epoch))

    def __iter__(self: Self) -> Self:
        """Start the epoch anew, unless a position was restored and nothing has been read since.

        An epoch of a mixture holds only some of the cuts, so without :meth:`set_epoch` each loop is the next one.
        """
        check_caller(self)
        self._check_worker()
        if self._weighting is not None and self._has_used_epoch:
            self._move_to(self._start_of(self.epoch + 1))
        elif not self._just_restored_state:
            self._move_to(self._start_of(self.epoch))
        return self

    def __next__(self) -> Batch:
        self._note_read_ahead()
        reader = self._take_reader()
        try:
            batch, progress = next(reader)
        except StopIteration:
            self._finish()
            raise
        self._advance(progress)
        self._reader = reader
        return batch

    @property
    def _received(self) -> Position:
        """The position after the last batch that the loop has received."""
        return self._ahead[0] if self._ahead else self._position

    def _note_read_ahead(self) -> None:
        """Keep ``_ahead`` up to date, if it is a plain ``DataLoader`` with workers that asks for a batch."""
        read_ahead = find_read_ahead(self)
        if read_ahead is None or self._ahead is None:
            return
        if not read_ahead.is_direct:
            self._ahead = None
            return
        self._ahead.append(self._position)
        if len(self._ahead) > read_ahead.batches:
            self._ahead.popleft()

    # Saving and resuming

    def state_dict(self) -> dict[str, Any]:
        """Return the position of all ranks, in plain types. Every rank gives the same, so save any one's.

        Batches that a ``DataLoader`` has drawn ahead of its loop are still to come in it.
        """
        if self._ahead is None:
            raise RuntimeError(
                "A DataLoader's workers have drawn batches ahead of the loop, through another sampler or out of "
                "order, so a resumed run would skip them. Use a ResumableDataLoader, and save its state_dict()."
            )
        settings, position, constant_batches = self._settings, self._received, None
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
        saved = read_state(state_dict, self._budget.sides)
        settings, position = self._match_data(saved), self._adopt(saved.position)
        if saved.constant_batches is not None and isinstance(self._input, IndexedInput):
            self._input.set_constant_count(position.stage_settings(settings)[0], saved.constant_batches)
        settings, position = self._with_kept_options(settings, position, keep_limits, keep_weights)
        if self._just_restored_state and (settings, position) == (self._settings, self._position):
            self._restored = self._position  # StatefulDataLoader loads every state twice, and a replay is slow.
            return
        reader = self._open(settings, position) if position.steps else None  # This checks a stream by replaying it.
        if changes := overridden(self._settings, settings):
            warnings.warn(f"Resuming with the saved options: {'; '.join(changes)}.", stacklevel=2)

        # StatefulDataLoader loads only when it is iterated, which is after set_epoch(the next epoch).
        at_next_epoch = position.finished and self._position == self._start_of(position.epoch + 1)
        self._budget, self._buffer_size, self._weighting = settings.budget, settings.buffer_size, settings.weighting
        self.shuffle, self._group_by_length = settings.shuffle, settings.group_by_length
        self.drop_last, self.seed = settings.drop_last, settings.seed
        self._constant_length = self._constant_length or position.constant_length
        self._loaded, self._restored = settings, position
        if at_next_epoch:
            self._move_to(self._start_of(position.epoch + 1))
        else:
            self._move_to(position, restored=True)
            self._reader = reader

    def _match_data(self, saved: State) -> Settings:
        """Return the saved settings, with the order of chained files that the state was saved over.

        :raises ValueError: if it was saved over other data.
        """
        usual = replace(saved.settings, sorts_files=self._sorts_files(saved.settings.shuffle))
        for settings in (usual, replace(usual, sorts_files=not usual.sorts_files)):
            if self._input.fingerprint(settings, saved.position) == saved.data:
                return settings
        raise other_data(differences(saved.data, self._input.fingerprint(usual, saved.position)))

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


class SingleCutSampler(PlannedSampler):
    """Yields one :class:`~lhotse.CutSet` for each batch of this rank.

    Every cut comes once an epoch, and every rank gets the same number of batches. All limits that are
    given hold. A cut that alone breaks one forms its own batch, with a warning. A sampler without limits
    takes them from the state that it loads, or else yields all cuts as one batch, with a warning.

    Example::

        sampler = SingleCutSampler(cuts, max_duration=600, shuffle=True)
        loader = ResumableDataLoader(dataset, sampler=sampler, num_workers=2)
        for epoch in range(10):
            loader.set_epoch(epoch)
            for batch in loader:
                ...

    :param cuts: a CutSet, the path of a manifest or a :class:`Mixture`. Eager CutSets, JSON Lines files and
        chains of them are indexed; any other lazy CutSet is streamed.
    :param max_duration: the most seconds in a batch.
    :param max_frames: the most frames of ``cut.features`` in a batch, or the most for each named
        field, as in ``{"snac": 7000}``.
    :param max_samples: the most audio samples in a batch.
    :param max_tokens: the most ``cut.num_tokens`` in a batch.
    :param max_cuts: the most cuts in a batch.
    :param strict: limit the padded size, count x longest. If False, limit the plain sum.
    :param quadratic_duration: count a cut of ``d`` seconds as ``d + d**2 / quadratic_duration``.
    :param shuffle: draw a new order for each epoch, from ``seed`` and the epoch.
    :param group_by_length: batch cuts of similar length together. By default as ``shuffle``.
    :param buffer_size: how many cuts are grouped at a time. More gives less padding, fewer gives more
        varied batches. By default chosen from the data, and 20,000 for a stream. Where every epoch would group
        the same cuts, later epochs group them in two random halves.
    :param drop_last: leave out an unfilled last batch, and last batches too few to go round the ranks.
    :param seed: the same on every rank.
    :param world_size: the number of ranks. By default the launcher's, which is looked up when it is needed.
    :param rank: this process's rank. By default the launcher's. Processes that are given the same rank get
        the same batches, as tensor parallelism needs.
    :param pack: make each batch one row, filled as near to ``max_tokens`` (or another limit on length) as can
        be. Limits then hold for the plain sum, and cuts are not grouped by length.
    :param constant_length: give every epoch the same number of steps, by splitting a few batches.
    """

    def __init__(
        self,
        cuts: Cuts | Mixture,
        *,
        max_duration: float | None = None,
        max_frames: int | Mapping[str, int] | None = None,
        max_samples: int | None = None,
        max_tokens: int | None = None,
        max_cuts: int | None = None,
        strict: bool = True,
        quadratic_duration: float | None = None,
        shuffle: bool = False,
        group_by_length: bool | None = None,
        buffer_size: int | None = None,
        drop_last: bool = False,
        seed: int = 0,
        world_size: int | None = None,
        rank: int | None = None,
        pack: bool = False,
        constant_length: bool = False,
    ) -> None:
        limits = {
            "max_duration": max_duration,
            "max_frames": max_frames,
            "max_samples": max_samples,
            "max_tokens": max_tokens,
            "max_cuts": max_cuts,
            "strict": strict,
            "quadratic_duration": quadratic_duration,
            "pack": pack,
        }
        super().__init__(
            [cuts],
            limits,
            shuffle=shuffle,
            group_by_length=group_by_length,
            buffer_size=buffer_size,
            drop_last=drop_last,
            seed=seed,
            world_size=world_size,
            rank=rank,
            constant_length=constant_length,
        )


class CutPairsSampler(PlannedSampler):
    """Yields ``(source, target)``, two CutSets with the same ids in the same order, for each batch.

    The options are those of :class:`SingleCutSampler`, with a limit of each kind for each side.
    ``max_cuts`` counts pairs, grouping keeps both sides' padding low, and a stream's default
    ``buffer_size`` is 40,000.

    :param source_cuts: a CutSet or the path of a manifest. Unshuffled batches follow its order.
        It may also be a :class:`Mixture` whose corpora are ``(source, target)`` tuples, without ``target_cuts``.
    :param target_cuts: cuts with the same ids: in any order if both sides are indexed, else in the same.
        If ``source_cuts`` is a Mixture of sources, this is a Mixture of their targets, with the same names.
    """

    def __init__(
        self,
        source_cuts: Cuts | Mixture,
        target_cuts: Cuts | Mixture | None = None,
        *,
        max_source_duration: float | None = None,
        max_target_duration: float | None = None,
        max_source_frames: int | Mapping[str, int] | None = None,
        max_target_frames: int | Mapping[str, int] | None = None,
        max_source_samples: int | None = None,
        max_target_samples: int | None = None,
        max_source_tokens: int | None = None,
        max_target_tokens: int | None = None,
        max_cuts: int | None = None,
        strict: bool = True,
        quadratic_duration: float | None = None,
        shuffle: bool = False,
        group_by_length: bool | None = None,
        buffer_size: int | None = None,
        drop_last: bool = False,
        seed: int = 0,
        world_size: int | None = None,
        rank: int | None = None,
        pack: bool = False,
        constant_length: bool = False,
    ) -> None:
        limits = {
            "max_source_duration": max_source_duration,
            "max_target_duration": max_target_duration,
            "max_source_frames": max_source_frames,
            "max_target_frames": max_target_frames,
            "max_source_samples": max_source_samples,
            "max_target_samples": max_target_samples,
            "max_source_tokens": max_source_tokens,
            "max_target_tokens": max_target_tokens,
            "max_cuts": max_cuts,
            "strict": strict,
            "quadratic_duration": quadratic_duration,
            "pack": pack,
        }
        super().__init__(
            [source_cuts, target_cuts],
            limits,
            shuffle=shuffle,
            group_by_length=group_by_length,
            buffer_size=buffer_size,
            drop_last=drop_last,
            seed=seed,
            world_size=world_size,
            rank=rank,
            constant_length=constant_length,
        )
