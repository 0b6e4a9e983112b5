"""How long a cut is, in each unit that a limit can have."""

from __future__ import annotations

import math
from numbers import Real

from lhotse.array import TemporalArray, seconds_to_frames
from lhotse.cut import Cut
from lhotse.cut.data import DataCut

from lhotse_samplers.budget import Length

_REMEDIES = {
    "duration": "Repair the cut, or remove it.",
    "frames": "Compute features first, or name another field, as in max_frames={'snac': 7000}.",
    "samples": "It needs a recording; otherwise limit duration or frames.",
    "tokens": "Set cut.num_tokens on every cut, or use another limit.",
}


def length_of(cut: Cut, length: Length) -> float:
    """Return the cut's length in seconds, frames, samples or tokens, without reading audio or arrays.

    :raises ValueError: if the cut has no such length.
    """
    if length.unit == "frames" and length.field != "features":
        return _frames_of_field(cut, length.field)
    attribute = "duration" if length.unit == "duration" else f"num_{length.unit}"
    value = getattr(cut, attribute, None)
    if not isinstance(value, (float, int, Real)) or not 0 <= float(value) < math.inf:
        raise ValueError(f"Cut {cut.id!r} has no usable {attribute} (got {value!r}). {_REMEDIES[length.unit]}")
    return float(value)


def _frames_of_field(cut: Cut, field: str) -> int:
    """Return the most frames that reading the field gives. This is exact for a cut that spans its whole array.

    Lhotse counts with the array's frame shift. lhotse-ext's reader counts with the model's own, from
    ``<field>_info``, which can give a truncated or padded cut a frame more.
    """
    array = getattr(cut, field, None)
    if not isinstance(array, TemporalArray):
        present = [name for name, value in (cut.custom or {}).items() if isinstance(value, TemporalArray)]
        raise ValueError(
            f"Cut {cut.id!r} has no temporal array {field!r} to count frames of; it has {present or 'none'}. "
            "Extract that field first, or name another in the limit on frames."
        )
    info = getattr(cut, f"{field}_info", None)
    shift = info.get("frame_shift") if isinstance(info, dict) else None
    frames = seconds_to_frames(cut.duration, array.frame_shift)
    by_model = math.ceil(cut.duration / shift - 1e-6) if shift else 0
    if not isinstance(cut, DataCut):  # Mixed and padding cuts pad the array to their own duration.
        return max(frames, by_model)
    offset = max(cut.start - array.start, 0.0)
    frames = min(frames, array.num_frames - seconds_to_frames(offset, array.frame_shift))
    if shift:
        left = max(array.num_frames - seconds_to_frames(offset, shift), 1)
        by_model = left if offset + cut.duration > array.duration - 1e-3 else min(by_model, left)
    return max(frames, by_model, 0)
