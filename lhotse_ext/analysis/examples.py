"""The first samples of a part, which the report shows in full."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from lhotse.cut import Cut

from lhotse_ext.analysis.clips import Clip
from lhotse_ext.analysis.sections.alignments import has_possible_times
from lhotse_ext.store.provenance import Provenance

EXAMPLES = 3
_FIRST_VALUES = 7


@dataclass
class Sound:
    """What an example can be played from: its recording, and by field its codes ``(frames, slots)``."""

    cut: Cut | None
    codes: dict[str, tuple[Provenance, np.ndarray]]


def describe(clip: Clip) -> dict[str, Any]:
    """An example's entry in the report."""
    return {
        "id": clip.id,
        "seconds": clip.seconds,
        "text": clip.text,
        "text_tokens": None if clip.text_tokens is None else len(clip.text_tokens),
        "fields": {
            name: {
                "dtype": each.dtype,
                "shape": [each.frames, each.width] if each.provenance.is_codes else list(each.values.shape),
                # JSON has no NaN.
                "first": [x if math.isfinite(x) else None for x in each.values.flat[:_FIRST_VALUES].tolist()],
            }
            for name, each in clip.fields.items()
        },
        "words": [
            {"word": word.text, "start": word.start, "end": word.end} for word in filter(has_possible_times, clip.words)
        ],
    }


def sound_of(clip: Clip) -> Sound:
    codes = {
        name: (each.provenance, each.values[: each.frames * each.width].reshape(-1, each.width).copy())
        for name, each in clip.fields.items()
        if each.provenance.is_codes
    }
    return Sound(clip.cut if clip.cut is not None and clip.cut.has_recording else None, codes)
