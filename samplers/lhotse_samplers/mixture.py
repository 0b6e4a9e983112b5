"""Several corpora, mixed by weight."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, TypeAlias, get_args

from lhotse import CutSet

from lhotse_samplers.weighting import By, Weighting

Cuts: TypeAlias = CutSet | str | os.PathLike


@dataclass(frozen=True)
class Mixture:
    """Corpora that a sampler draws from by weight. Each cut of a batch names its own as ``cut.corpus``.

    Every epoch meets each corpus's share to within one cut. A corpus is read in shuffled passes that go on
    from epoch to epoch, so all of its cuts are used equally often, give or take one use.

    Example::

        mix = Mixture({"books": "books.jsonl.gz", "calls": calls}, weights={"books": 0.7, "calls": 0.3})
        sampler = SingleCutSampler(mix, max_duration=600, shuffle=True)

    :param corpora: each corpus by name: the path of a manifest, or a CutSet that can be indexed. For
        :class:`CutPairsSampler` each is a tuple of two, ``(source, target)``.
    :param weights: each corpus's share of an epoch. They need not add up to 1, and 0 leaves a corpus out.
        Without weights, the shares follow the sizes of the corpora.
    :param by: what shares and sizes count: ``"duration"``, ``"cuts"`` or ``"tokens"``. Pairs are measured
        by their source, or by their target with ``"target_duration"`` and ``"target_tokens"``.
    :param temperature: without weights, make each share proportional to ``size ** (1 / temperature)``.
        Above 1 this favours the small corpora.
    :param epoch_size: the seconds, cuts or tokens in an epoch. By default as many as the corpora hold together.
    """

    corpora: Mapping[str, Cuts | tuple[Cuts, Cuts]]
    weights: Mapping[str, float] | None = None
    _: KW_ONLY
    by: By = "duration"
    temperature: float = 1.0
    epoch_size: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.corpora, Mapping):
            raise TypeError(
                "A Mixture takes its corpora by name, as in {'books': 'books.jsonl.gz', 'calls': cuts}, "
                f"but got a {type(self.corpora).__name__}."
            )
        if not self.corpora:
            raise ValueError("A Mixture needs at least one corpus.")
        for name in self.corpora:
            if not isinstance(name, str) or not name:
                raise ValueError(f"The name of a corpus must be text, got {name!r}.")
        if self.by not in get_args(By):
            raise ValueError(f"by must be one of {', '.join(map(repr, get_args(By)))}, got {self.by!r}.")
        _check_positive("temperature", self.temperature)
        if self.epoch_size is not None:
            _check_positive("epoch_size", self.epoch_size)
        if self.weights is not None:
            _check_weights(self.weights, list(self.corpora))
            if self.temperature != 1:
                raise ValueError("temperature changes the natural shares, which weights replace. Give one of the two.")


def weighting_of(mixture: Mixture) -> Weighting:
    """Return the mixture's options in the form that a state saves."""
    weights = tuple(sorted((name, float(weight)) for name, weight in (mixture.weights or {}).items()))
    epoch_size = None if mixture.epoch_size is None else float(mixture.epoch_size)
    return Weighting(weights, mixture.by, float(mixture.temperature), epoch_size)


def _check_weights(weights: Any, names: list[str]) -> None:
    if not isinstance(weights, Mapping):
        example = dict.fromkeys(names, 1)
        raise TypeError(f"weights must give a number for each corpus by name, as in {example}, got {weights!r}.")
    for name, weight in weights.items():
        if name not in names:
            raise ValueError(f"There is a weight for {name!r}, but the corpora are {', '.join(map(repr, names))}.")
        if not _is_finite(weight) or weight < 0:
            raise ValueError(f"The weight of {name!r} must be a number of 0 or more, got {weight!r}.")
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"There is no weight for {', '.join(map(repr, missing))}. Give every corpus one, or none.")
    if not any(weights.values()):
        raise ValueError("Every weight is 0. Give at least one corpus a positive weight.")


def _check_positive(name: str, value: Any) -> None:
    if not _is_finite(value) or value <= 0:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
