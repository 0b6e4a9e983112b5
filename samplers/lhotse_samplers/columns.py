"""The lengths of many cuts at once, from the few numbers in their lines that the lengths depend on.

This is the fast twin of :mod:`lhotse_samplers.lengths`, and is tested against it. Where a line does not
settle a length, as a mixed cut's does not, the result is NaN and the caller builds the cut.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from lhotse_samplers.budget import Length


class Row(msgspec.Struct, gc=False):
    """What the index needs of every line. The parser skips the rest without building it."""

    id: str
    duration: Annotated[float, msgspec.Meta(ge=0)]
    type: Literal["MonoCut", "MultiCut", "PaddingCut"] | None


class _Rates(msgspec.Struct, frozen=True, gc=False):
    """A recording, stored features or a field's provenance."""

    sampling_rate: float | None = None
    frame_shift: float | None = None


class _Array(msgspec.Struct, frozen=True, gc=False):
    shape: tuple[int, ...] = ()


class _TemporalArray(msgspec.Struct, frozen=True, gc=False):
    array: _Array = _Array()
    temporal_dim: int = 0
    frame_shift: float | None = None
    start: float | None = None


def row_type(lengths: Sequence[Length]) -> Any:
    """Extend :class:`Row` with what ``lengths`` depend on. Whatever a line lacks stays None."""
    fields: dict[str, tuple[Any, Any]] = {}
    custom: list[Any] = []
    for number, length in enumerate(lengths):
        if length.unit == "tokens":
            custom.append(("num_tokens", float | None, None))
        elif length.field == "features":
            fields.update(features=(_Rates, _Rates()), recording=(_Rates, _Rates()))
        else:
            fields["start"] = (float | None, None)
            custom.append(
                (f"array{number}", _TemporalArray, msgspec.field(default=_TemporalArray(), name=length.field))
            )
            custom.append((f"info{number}", _Rates, msgspec.field(default=_Rates(), name=f"{length.field}_info")))
    if custom:
        custom_type = msgspec.defstruct("Custom", custom, frozen=True, gc=False)
        fields["custom"] = (custom_type, custom_type())
    return msgspec.defstruct("Row", [(name, *field) for name, field in fields.items()], bases=(Row,), gc=False)


def read_lengths(rows: Sequence[Row], durations: np.ndarray, lengths: Sequence[Length]) -> list[np.ndarray]:
    """Return a column for each of ``lengths``, from rows of ``row_type(lengths)``."""
    columns = []
    for number, length in enumerate(lengths):
        with np.errstate(all="ignore"):
            if length.unit == "tokens":
                column = _numbers(rows, "custom.num_tokens")
            elif length.unit == "samples":
                column = _samples(rows, durations)
            elif length.field == "features":
                column = _feature_frames(rows, durations)
            else:
                column = _field_frames(rows, durations, number)
        columns.append(np.where(np.isfinite(column) & (column >= 0), column, math.nan))
    kinds = list(map(attrgetter("type"), rows))
    if "PaddingCut" in kinds:
        for column in columns:
            column[np.array(kinds) == "PaddingCut"] = math.nan
    return columns


def _samples(rows: Sequence[Row], durations: np.ndarray) -> np.ndarray:
    of_recording, of_features = _numbers(rows, "recording.sampling_rate"), _numbers(rows, "features.sampling_rate")
    rates = np.where(np.isnan(of_features), of_recording, of_features)
    return np.where(np.isnan(of_recording), math.nan, _round_half_up(durations * rates))


def _feature_frames(rows: Sequence[Row], durations: np.ndarray) -> np.ndarray:
    rates = _numbers(rows, "features.sampling_rate")
    hops = np.rint(_numbers(rows, "features.frame_shift") * rates)
    return np.floor((np.rint(durations * rates) + np.floor(hops / 2)) / hops)


def _field_frames(rows: Sequence[Row], durations: np.ndarray, number: int) -> np.ndarray:
    arrays = list(map(attrgetter(f"custom.array{number}"), rows))
    try:
        stored = np.array([each.array.shape[each.temporal_dim] for each in arrays], dtype=np.float64)
    except IndexError:  # Some line has no such array.
        return np.full(len(rows), math.nan)
    shifts = _numbers(arrays, "frame_shift")
    offsets = np.maximum(_numbers(rows, "start") - _numbers(arrays, "start"), 0.0)
    frames = np.minimum(_round_half_up(durations / shifts), stored - _round_half_up(offsets / shifts))

    model_shifts = _numbers(rows, f"custom.info{number}.frame_shift")
    left = np.maximum(stored - _round_half_up(offsets / model_shifts), 1)
    reaches_the_end = offsets + durations > stored * shifts - 1e-3
    by_model = np.where(reaches_the_end, left, np.minimum(np.ceil(durations / model_shifts - 1e-6), left))
    return np.maximum(frames, np.where(model_shifts > 0, by_model, 0))


def _numbers(rows: Sequence[Any], name: str) -> np.ndarray:
    """Return an attribute of every row, with NaN for None."""
    return np.fromiter(map(attrgetter(name), rows), np.float64, len(rows))


def _round_half_up(values: np.ndarray) -> np.ndarray:
    """Round as Lhotse does: first to eight decimals, and then with halves going up."""
    return np.floor(values + (0.5 + 5e-9))
