"""Which frames of a window's padding ``window="thin"`` keeps, and how many frames each of them stands for.

The encoder needs its padding, but neighbouring frames of it are nearly alike. So the padding is divided into runs,
and only the middle frame of each run goes through the layers. Attention counts that frame once for every frame of its
run, by adding the logarithm of the run's length to its scores.

Two things keep the result close to the whole window's. The runs are short or single frames where the clip's frames
look the most: just after the clip, and at the window's end, which takes a third of the large encoder's attention in
its late layers. And the first layer still attends to every frame, which costs little because its keys come straight
from the convolutions. Without that, whisper-tiny stays below a cosine of 0.99 even at a spacing of 4.

Stored fields depend on the numbers below. A change to them needs a new entry in the provenance.
"""

import math
from typing import NamedTuple

import numpy as np

# Frames after the clip, and at the window's end, that are all kept.
_WHOLE_AFTER_CLIP = 12
_WHOLE_AT_END = 48
# Up to this far from either, the runs are a third as long as in between.
_DENSE_AFTER_CLIP = 72
_DENSE_AT_END = 168


class Runs(NamedTuple):
    """A window divided into runs of frames. It begins with the clip's own frames, each a run by itself."""

    middles: np.ndarray
    lengths: np.ndarray


def divide(kept: int, frames: int, spacing: int) -> Runs:
    """The runs of a window of ``frames`` whose first ``kept`` hold the clip. A ``spacing`` of 1 drops nothing."""
    step = np.full(frames, spacing)
    step[: kept + _DENSE_AFTER_CLIP] = step[-_DENSE_AT_END:] = math.ceil(spacing / 3)
    step[: kept + _WHOLE_AFTER_CLIP] = step[-_WHOLE_AT_END:] = 1
    starts = np.flatnonzero(np.arange(frames) % step == 0)
    lengths = np.diff(starts, append=frames)
    return Runs(starts + lengths // 2, lengths)
