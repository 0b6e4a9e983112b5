"""What a sampler's batches depend on, and how far it has come through them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from lhotse_samplers.budget import Budget, Length
from lhotse_samplers.weighting import Weighting

#: Regrouping an epoch under new limits leaves the old ones in the state. To keep that small, the
#: remaining cuts are only batched again, in the order they have, from this many changes in one epoch on.
MAX_REGROUPINGS = 6

#: What identifies the data, by the words that an error uses for each part.
Fingerprint = dict[str, int | str]


@dataclass(frozen=True)
class Settings:
    """Everything but the data and the epoch that decides which batches there are."""

    budget: Budget
    shuffle: bool
    group_by_length: bool
    buffer_size: int | None
    drop_last: bool
    seed: int
    #: None unless the input is a mixture.
    weighting: Weighting | None = None

    def lengths(self) -> set[Length]:
        """Return the lengths that the batches depend on. They always include the durations."""
        lengths = {Length(side) for side in range(self.budget.sides)}
        lengths.update(length for length, _ in self.budget.limits)
        if self.weighting and self.weighting.length:
            lengths.add(self.weighting.length)
        return lengths


class Stage(NamedTuple):
    """A part of the epoch that ran under other limits or weights, and how many items it handed out."""

    budget: Budget
    cuts: int
    weighting: Weighting | None = None


@dataclass(frozen=True)
class Position:
    """How far all ranks together have come in an epoch."""

    epoch: int = 0
    earlier: tuple[Stage, ...] = ()
    #: The cuts handed out since the earlier stages. This is the cursor into the plan.
    cuts: int = 0
    steps: int = 0
    finished: bool = False
    #: Identifies the cuts handed out, where the data as a whole cannot be identified.
    checksum: int = 0
    discarded: int = 0
    repeated: int = 0
    #: Whether the epoch was planned with a constant length. That cannot change once it has begun.
    constant_length: bool = False

    @property
    def cuts_in_epoch(self) -> int:
        return self.cuts + sum(stage.cuts for stage in self.earlier)

    def stage_settings(self, present: Settings) -> list[Settings]:
        """Return the settings of each stage of the epoch, the present one last."""
        return [*(replace(present, budget=stage.budget, weighting=stage.weighting) for stage in self.earlier), present]

    def leaving(self, settings: Settings) -> Position:
        """Return the same point in the epoch as the start of a new stage, after one under ``settings``."""
        if self.cuts == 0:
            return self
        if len(self.earlier) < MAX_REGROUPINGS or self.earlier[-1].weighting != settings.weighting:
            return replace(self, earlier=(*self.earlier, Stage(settings.budget, self.cuts, settings.weighting)), cuts=0)
        # This stage kept the order of the one before it, so their cursors add up.
        *others, last = self.earlier
        return replace(self, earlier=(*others, last._replace(cuts=last.cuts + self.cuts)), cuts=0)


def other_data(reason: str) -> ValueError:
    """Return the error for a position that does not belong to the sampler's data."""
    return ValueError(
        f"The sampler state was saved over other data: {reason}. Give the sampler the same cuts in the same "
        "order and call filter() as before, and select() too, ahead of load_state_dict(); or leave the state out "
        "and start from an epoch's beginning with set_epoch()."
    )
