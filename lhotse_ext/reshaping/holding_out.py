"""Choosing the cuts to hold out: whole speakers if they give the sizes that were asked for, else whole recordings."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.reshaping.ties import Census, tie_equal
from lhotse_ext.store.parts import paired_parts, side_of, split_of
from lhotse_ext.terminal import length_of_time

By = Literal["speakers", "recordings", "clips"]

#: Speakers are enough if every part comes within this factor of its size.
_MOST_OFF = 1.5
#: Recordings are enough if each new part, and the training data, gets this much of its size.
_LEAST_HELD_OUT, _LEAST_TRAINED = 1 / 2, 2 / 3
#: A draw that is within this factor of its size is kept, so that different seeds give different parts.
_NEAR = 1.1
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(%|h|min|m|s|)")
_SECONDS = {"h": 3600, "min": 60, "m": 60, "s": 1}


@dataclass(frozen=True)
class Size:
    """The size of a part. A ``share`` is one of the seconds, and a ``count`` takes a pair as one."""

    amount: float
    unit: Literal["share", "seconds", "count"]

    @classmethod
    def parse(cls, name: str, given: str | float) -> "Size":
        if (found := _SIZE.fullmatch(str(given).strip().lower())) and (amount := float(found[1])):
            if found[2] in _SECONDS:
                return cls(amount * _SECONDS[found[2]], "seconds")
            if not found[2] and amount.is_integer():
                return cls(amount, "count")
            if (share := amount / 100 if found[2] else amount) < 1:
                return cls(share, "share")
        raise ConfigError(f"--{name} is {given!r}. Give a share below 100% such as 5%, a time such as 2h, or a count.")


class Draw:
    """Deals the cuts that ``drawn`` marks to training, which is part 0, and to the parts of ``sizes``, from 1 on.

    :ivar counted: a mask of the cuts that count as samples, which the targets of pairs do not.
    """

    def __init__(self, census: Census, drawn: np.ndarray, sizes: Mapping[str, Size]) -> None:
        self._census, self._drawn, self._sizes = census, drawn, sizes
        self.counted = drawn.copy()
        for _, target in paired_parts(census.ranges):
            self.counted[census.ranges[target]] = False
        self._totals = {
            "count": float(self.counted.sum()),
            "seconds": float(census.seconds.sum(None, float, where=drawn)),
        }
        self._shares = [
            size.amount if size.unit == "share" else size.amount / (self._totals[size.unit] or 1e-9)
            for size in sizes.values()
        ]
        if sum(self._shares) >= 1:
            raise DataError(
                f"There are only {self._totals['count']:,.0f} samples, of {length_of_time(self._totals['seconds'])}, "
                f"so none would be left to train on. Ask for less with --{' and --'.join(sizes)}."
            )

    def choose(self, by: By | None) -> tuple[str, np.ndarray]:
        """What was kept apart, and the part of each cut. The sizes are only approached if ``by`` is given.

        :raises DataError: the groups of cuts that belong together do not give these sizes.
        """
        tried = None
        for level, name, groups, barred in self._groupings():
            if by in (None, level) and (by or level != "clips"):
                parts, shares = tried = self._deal(groups, barred)
                got = shares / [1 - sum(self._shares), *self._shares]
                if by:
                    is_enough = got.all()
                elif level == "speakers":
                    is_enough = got.min() >= 1 / _MOST_OFF and got.max() <= _MOST_OFF
                else:
                    is_enough = got[0] >= _LEAST_TRAINED and got.min() >= _LEAST_HELD_OUT
                if is_enough:
                    return name, parts
        raise DataError(self._refusal(by, None if tried is None else tried[1]))

    def _groupings(self) -> Iterator[tuple[By, str, np.ndarray, np.ndarray]]:
        """From the strictest on: a level, what it keeps apart, its grouping and the cuts that cannot be held out."""
        census, drawn = self._census, self._drawn
        splits = list(map(split_of, census.ranges))
        pairs = census.ids.copy()
        for part, numbers in census.ranges.items():
            pairs[numbers] += np.uint64(splits.index(split_of(part)))
        clips = census.copies.copy()
        tie_equal(clips, np.flatnonzero(drawn).astype(np.int32), pairs[drawn])
        del pairs

        recordings, chosen = clips.copy(), drawn[census.recordings["cut"]]
        tie_equal(recordings, census.recordings["cut"][chosen], census.recordings["key"][chosen])

        # One voice often gives all the answers, and the questions' speakers can then still be kept apart.
        sides = (
            {"speakers": "", "the questions' speakers": "source"} if paired_parts(census.ranges) else {"speakers": ""}
        )
        for name, side in sides.items():
            heard = drawn.copy()
            for part, numbers in census.ranges.items():
                heard[numbers] &= side in ("", side_of(part))
            chosen, named = heard[census.speakers["cut"]], np.zeros(len(drawn), bool)
            named[clips[census.speakers["cut"][chosen]]] = True
            named = named[clips] & drawn
            if 2 * named.sum() > drawn.sum():  # A cut that names nobody could be anyone's, so it is not held out.
                speakers = recordings.copy()
                tie_equal(speakers, census.speakers["cut"][chosen], census.speakers["key"][chosen])
                is_named = np.zeros(len(drawn), bool)
                is_named[speakers[named]] = True
                yield "speakers", name, speakers, ~(is_named[speakers] & drawn)
        yield "recordings", "recordings", recordings, ~drawn
        yield "clips", "clips", clips, ~drawn

    def _deal(self, groups: np.ndarray, barred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part of each cut, and the share that each part has got."""
        census = self._census
        is_free = groups == np.arange(len(groups), dtype=np.int32)
        is_free[groups[barred]] = False
        # A group's lot is the lowest hash of its ids, so neither the order of the cuts nor their paths play a part.
        lots = census.ids.copy()
        np.minimum.at(lots, groups, census.ids)
        free = np.flatnonzero(is_free).astype(np.int32)
        free = free[np.argsort(lots[free], kind="stable")]
        del lots

        parts, shares = np.zeros(len(groups), np.int8), []
        for number, (size, share) in enumerate(zip(self._sizes.values(), self._shares, strict=True), start=1):
            unit = "count" if size.unit == "count" else "seconds"
            amounts = np.bincount(groups, self.counted if unit == "count" else census.seconds)[free]
            taken = _take(amounts, share * self._totals[unit] if size.unit == "share" else size.amount)
            parts[free[taken]] = number
            shares.append(amounts[taken].sum() / self._totals[unit])
            free = np.delete(free, taken)
        parts = parts[groups]
        rest = max(1 - sum(shares), 1e-9) if (self.counted & (parts == 0)).any() else 0
        return parts, np.array([rest, *shares])

    def _refusal(self, by: By | None, shares: np.ndarray | None) -> str:
        if shares is None:
            return "Most of the cuts name no speaker, so speakers cannot be kept apart. Leave out --by speakers."
        names = ["train", *self._sizes]
        nearest = ", ".join(f"{name} {100 * share:.3g}%" for name, share in zip(names, shares, strict=True))
        remedies = ["add recordings"]
        if shares.all() and not by:
            remedies.append("pass --by recordings to take these sizes")
        if by == "speakers":
            remedies.append("leave out --by to keep only recordings apart")
        elif by != "clips":
            remedies.append(
                "pass --by clips to part the clips of one recording, which `lhotse-ext segment` makes, though held-out "
                "results then look better than they are"
            )
        return (
            f"There are too few separate {by or 'recordings'} for this split: the nearest would give {nearest}. "
            f"Pairs and copies count as one. To go on, {'; or '.join(remedies)}."
        )


def _take(amounts: np.ndarray, wanted: float) -> np.ndarray:
    """The places of some ``amounts`` that add up to about ``wanted``. The first that fit are taken."""
    taken, room = np.zeros(len(amounts), bool), wanted
    usable = np.flatnonzero(amounts > 0).astype(np.int32)
    fitting = usable
    while len(fitting := fitting[amounts[fitting] <= room]):
        count = np.searchsorted(amounts[fitting].cumsum(), room, "right")
        taken[fitting[:count]] = True
        room, fitting = room - amounts[fitting[:count]].sum(), fitting[count:]
    draws: list[np.ndarray] = [np.flatnonzero(taken)]
    if room * _NEAR < wanted * (_NEAR - 1) or not len(left := usable[~taken[usable]]):
        return draws[0]

    # The groups are large for this size. One more may come nearer, or a single one.
    draws.append(np.append(draws[0], left[amounts[left].argmin()]))
    draws.append(usable[[np.abs(np.log(amounts[usable] / wanted)).argmin()]])

    def how_far_off(draw: np.ndarray) -> tuple[bool, float]:
        got = amounts[draw].sum()
        is_usable = _LEAST_HELD_OUT * wanted <= got <= wanted + (1 - _LEAST_TRAINED) * (amounts.sum() - wanted)
        return not is_usable, abs(np.log(got / wanted))

    return min(filter(len, draws), key=how_far_off)
