"""How much of each corpus an epoch of a mixture holds."""

from __future__ import annotations

import decimal
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from lhotse_samplers.budget import Length, Measure

By = Literal["duration", "cuts", "tokens", "target_duration", "target_tokens"]
#: Amounts of a corpus are whole numbers, so that they add up exactly. Durations count in microseconds.
_AMOUNT_OF_A_SECOND = 1_000_000


@dataclass(frozen=True)
class Weighting:
    """The options of a :class:`~lhotse_samplers.Mixture`, and the point from which they hold."""

    #: Each corpus's name and weight, in the order of the names. Without weights this is empty.
    weights: tuple[tuple[str, float], ...] = ()
    by: By = "duration"
    temperature: float = 1.0
    epoch_size: float | None = None
    #: When ``since_epoch`` began, each corpus had given this many cuts. It is empty until weights are changed.
    cuts_drawn: tuple[int, ...] = ()
    since_epoch: int = 0

    @property
    def options(self) -> Weighting:
        """The same weighting without its history."""
        return replace(self, cuts_drawn=(), since_epoch=0)

    @property
    def length(self) -> Length | None:
        """The length that the weights count, or None if they count cuts."""
        if self.by == "cuts":
            return None
        return Length(side=1 if self.by.startswith("target_") else 0, unit=self.by.removeprefix("target_"))

    def __str__(self) -> str:
        shares = f"weights={dict(self.weights)}" if self.weights else f"temperature={self.temperature:g}"
        size = "" if self.epoch_size is None else f", epoch_size={self.epoch_size:g}"
        return f"{shares}, by={self.by!r}{size}"

    def amounts(self, items: np.ndarray, measure: Measure) -> np.ndarray:
        """Return what each item counts for, which is at least 1."""
        if self.length is None:
            return np.ones(len(items), dtype=np.int64)
        return np.maximum(np.rint(measure(items, self.length) * self._scale), 1).astype(np.int64)

    def quotas(self, totals: Mapping[str, int]) -> list[int]:
        """Return the amount that an epoch takes from each corpus, given the amount that each holds."""
        if self.weights:
            weights = [Fraction(dict(self.weights)[name]) for name in totals]
        else:
            weights = [self._flatten(Fraction(total, max(totals.values()))) for total in totals.values()]
        size = sum(totals.values()) if self.epoch_size is None else Fraction(self.epoch_size) * self._scale
        ends = [round(size * so_far / sum(weights)) for so_far in accumulate(weights, initial=Fraction(0))]
        quotas = [end - start for start, end in pairwise(ends)]
        return [max(quota, 1) if weight else 0 for quota, weight in zip(quotas, weights, strict=True)]

    @property
    def _scale(self) -> int:
        return _AMOUNT_OF_A_SECOND if self.by.endswith("duration") else 1

    def _flatten(self, size: Fraction) -> Fraction:
        """Return ``size ** (1 / temperature)``. Unlike floats, decimals give the same power on every machine."""
        if self.temperature == 1:
            return size
        digits = decimal.Context(prec=20, Emin=-99, traps=[])
        exponent = digits.divide(1, decimal.Decimal(self.temperature))
        return Fraction(digits.power(digits.divide(size.numerator, size.denominator), exponent))
