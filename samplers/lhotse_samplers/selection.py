"""Choosing cuts by what the index knows of them: their lengths and their ids."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from lhotse.cut import Cut

from lhotse_samplers.budget import Length, Measure
from lhotse_samplers.hashing import hash_ids
from lhotse_samplers.lengths import length_of

_SIDES = {"source": 0, "target": 1}


@dataclass(frozen=True)
class Selection:
    """The arguments of a sampler's ``select``."""

    #: For each length that matters, the least and the most that a kept cut may have.
    ranges: tuple[tuple[Length, float, float], ...]
    ids: frozenset[str] | None
    exclude_ids: frozenset[str] | None

    @classmethod
    def from_options(cls, options: Mapping[str, Any], sides: int) -> Selection:
        """Check and gather keyword arguments such as ``{"max_duration": 20}``, for single cuts (1) or pairs (2)."""
        side = options["side"]
        if side is not None and (sides == 1 or side not in _SIDES):
            raise ValueError(f"side is for pairs, and must be 'source' or 'target', got {side!r}.")
        chosen_sides = range(sides) if side is None else [_SIDES[side]]
        ranges = []
        for unit in ("duration", "tokens"):
            least = _bound(options, f"min_{unit}", -math.inf)
            most = _bound(options, f"max_{unit}", math.inf)
            if least > most:
                raise ValueError(f"min_{unit} is above max_{unit} ({least:g} and {most:g}), so no cut would pass.")
            if (least, most) != (-math.inf, math.inf):
                ranges += [(Length(each, unit), least, most) for each in chosen_sides]
        return cls(tuple(ranges), _id_set(options, "ids"), _id_set(options, "exclude_ids"))

    def accepts(self, example: tuple[Cut, ...]) -> bool:
        """Whether a cut or a pair passes. This is for streams, which have no index."""
        cut_id = example[0].id
        if (self.ids is not None and cut_id not in self.ids) or cut_id in (self.exclude_ids or ()):
            return False
        return all(least <= length_of(example[length.side], length) <= most for length, least, most in self.ranges)

    def mask(self, id_hashes: np.ndarray, measure: Measure) -> np.ndarray:
        """Return whether each row of an index passes."""
        passes = np.ones(len(id_hashes), dtype=bool)
        for length, least, most in self.ranges:
            lengths = measure(np.arange(len(id_hashes)), length)
            passes &= (least <= lengths) & (lengths <= most)
        if self.ids is not None:
            passes &= _are_among(id_hashes, self.ids)
        if self.exclude_ids is not None:
            passes &= ~_are_among(id_hashes, self.exclude_ids)
        return passes


def _are_among(id_hashes: np.ndarray, ids: frozenset[str]) -> np.ndarray:
    is_among = np.zeros(len(id_hashes), dtype=bool)
    if ids:
        wanted = np.sort(hash_ids(list(ids)))
        by_hash = np.argsort(id_hashes)  # Looking up in order is several times as fast.
        hashes = id_hashes[by_hash]
        is_among[by_hash] = wanted.take(wanted.searchsorted(hashes), mode="clip") == hashes
    return is_among


def _bound(options: Mapping[str, Any], name: str, default: float) -> float:
    value = options[name]
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"{name} must be a number, got {value!r}.")
    return float(value)


def _id_set(options: Mapping[str, Any], name: str) -> frozenset[str] | None:
    given = options[name]
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a set or a list of cut ids, got {given!r}.")
    given = given if isinstance(given, (frozenset, set, list)) else list(given)
    for kind in set(map(type, given)):
        if not issubclass(kind, str):
            raise TypeError(f"{name} must hold cut ids, which are text, but holds a value of type {kind.__name__}.")
    return frozenset(given)
