"""The resume state: its contents, its saved form and its checks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

import msgspec

from lhotse_samplers.budget import Budget
from lhotse_samplers.plan import Settings, Stage, close_stage

FORMAT = "lhotse_samplers"
VERSION = 1

#: What identifies the data, by the words that an error uses for each part.
Fingerprint = dict[str, int | str]
_Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class Position:
    """How far all ranks together have come in an epoch."""

    epoch: int = 0
    #: The parts of this epoch that ran under other limits.
    earlier: tuple[Stage, ...] = ()
    #: Cuts handed out since then: the cursor into the plan.
    cuts: int = 0
    steps: int = 0
    finished: bool = False
    #: Identifies the cuts handed out, where the data as a whole cannot be identified.
    checksum: int = 0
    discarded: int = 0
    repeated: int = 0

    @property
    def cuts_in_epoch(self) -> int:
        return self.cuts + sum(stage.cuts for stage in self.earlier)

    def leaving(self, budget: Budget) -> Position:
        """The same point in the epoch, as the start of a plan under other limits than ``budget``."""
        return replace(self, earlier=close_stage(self.earlier, Stage(budget, self.cuts)), cuts=0)


class _Saved(msgspec.Struct, forbid_unknown_fields=True):
    """Version 1 of the saved form."""

    format: str
    version: int
    sides: int
    data: Fingerprint
    limits: dict[str, Any]
    shuffle: bool
    group_by_length: bool
    buffer_size: Annotated[int, msgspec.Meta(ge=1)] | None
    drop_last: bool
    seed: int
    epoch: int
    earlier: dict[str, list[Any]]
    cuts: _Count
    steps: _Count
    finished: bool
    checksum: _Count
    discarded: _Count
    repeated: _Count


_SETTINGS = [field.name for field in fields(Settings) if field.name != "budget"]
_COUNTERS = [field.name for field in fields(Position) if field.name != "earlier"]


def write_state(settings: Settings, position: Position, data: Fingerprint) -> dict[str, Any]:
    """The state as fresh dicts, lists, strings and numbers."""
    saved = _Saved(
        format=FORMAT,
        version=VERSION,
        sides=settings.budget.sides,
        data=dict(data),
        limits=settings.budget.options(),
        earlier=_write_stages(position.earlier),
        **{name: getattr(settings, name) for name in _SETTINGS},
        **{name: getattr(position, name) for name in _COUNTERS},
    )
    return msgspec.structs.asdict(saved)


def read_state(state: Any, sides: int) -> tuple[Settings, Position, Fingerprint]:
    """The inverse of :func:`write_state`, for a sampler of single cuts (1) or of pairs (2)."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise ValueError(
            f"This is not the state of a lhotse_samplers sampler: got {found}. States of Lhotse's own "
            "samplers cannot be converted; start from an epoch's beginning with set_epoch()."
        )
    if state.get("version") != VERSION:
        raise ValueError(
            f"The sampler state has format version {state.get('version')!r}, and this release reads "
            f"version {VERSION}. Upgrade lhotse-ext."
        )
    try:
        saved = msgspec.convert(dict(state), _Saved)
        budget = Budget.from_options(saved.limits, saved.sides)
        earlier = _read_stages(saved.earlier, saved.sides)
    except (msgspec.ValidationError, KeyError, ValueError) as error:
        raise ValueError(f"The sampler state is damaged ({error}). Load another checkpoint.") from error
    if saved.sides != sides:
        owner = "SingleCutSampler" if saved.sides == 1 else "CutPairsSampler"
        raise ValueError(f"The sampler state was saved by a {owner}. Load it into one.")
    settings = Settings(budget, **{name: getattr(saved, name) for name in _SETTINGS})
    return (settings, Position(earlier=earlier, **{name: getattr(saved, name) for name in _COUNTERS}), saved.data)


def _write_stages(stages: tuple[Stage, ...]) -> dict[str, list[Any]]:
    """A list for each option, so that its name is written once."""
    rows = [{"cuts": stage.cuts, **stage.budget.options()} for stage in stages]
    return {name: [row.get(name) for row in rows] for name in sorted(set().union(*rows))}


def _read_stages(columns: dict[str, list[Any]], sides: int) -> tuple[Stage, ...]:
    stages = []
    for values in zip(*columns.values(), strict=True):
        row = {name: value for name, value in zip(columns, values, strict=True) if value is not None}
        stages.append(Stage(Budget.from_options(row, sides), msgspec.convert(row["cuts"], _Count)))
    return tuple(stages)


def check_data(saved: Fingerprint, present: Fingerprint) -> None:
    """Refuse a state that was saved over other data, naming what differs."""
    names = present if saved.get("input") == present["input"] else ["input"]
    differences = [
        f"{name} (saved: {saved.get(name)}, now: {present[name]})" for name in names if saved.get(name) != present[name]
    ]
    if differences:
        raise other_data("they differ in " + "; ".join(differences))


def other_data(reason: str) -> ValueError:
    return ValueError(
        f"The sampler state was saved over other data: {reason}. Give the sampler the same cuts in the same "
        "order and call filter() as before, ahead of load_state_dict(); or leave the state out and start "
        "from an epoch's beginning with set_epoch()."
    )


def overridden(own: Settings, saved: Settings) -> list[str]:
    """Describe each of a sampler's own settings that the saved ones replace."""
    changes = [
        f"{name}={getattr(saved, name)} instead of {getattr(own, name)}"
        for name in _SETTINGS
        if getattr(own, name) != getattr(saved, name)
    ]
    if own.budget != saved.budget:
        changes.append(
            f"{saved.budget} instead of {own.budget} (pass keep_limits=True to finish the epoch under the new limits)"
        )
    return changes
