"""SNAC's time axis: how many frames a clip has, and how levels of codes lie in a frame's slots."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from snac import SNAC


def code_lengths(model: SNAC) -> list[int]:
    """Samples that one code covers, for each level."""
    return [int(model.hop_length) * stride for stride in model.vq_strides]


def frame_length(model: SNAC) -> int:
    """Samples in a frame, the stretch that one code of the coarsest level covers."""
    return code_lengths(model)[0]


def block_length(model: SNAC) -> int:
    """Samples that SNAC pads a clip to a multiple of: a frame, or an attention window if it has one."""
    return int(model.hop_length) * math.lcm(model.vq_strides[0], model.attn_window_size or 1)


def padded_length(model: SNAC, num_samples: int) -> int:
    """``num_samples`` rounded up to whole blocks."""
    block = block_length(model)
    return -(-num_samples // block) * block


def slot_levels(strides: Sequence[int]) -> np.ndarray:
    """The level of each slot, depth first: ``[0, 1, 2, 2, 1, 2, 2]`` for strides ``[4, 2, 1]``."""

    def walk(level: int) -> Iterator[int]:
        yield level
        if level + 1 < len(strides):
            for _ in range(strides[level] // strides[level + 1]):
                yield from walk(level + 1)

    return np.array(list(walk(0)))


def to_frames(levels: Sequence[np.ndarray], strides: Sequence[int]) -> np.ndarray:
    """One 1-D array of codes a level becomes int16 ``(frames, slots)``."""
    slots = slot_levels(strides)
    frames = np.empty((len(levels[0]), len(slots)), np.int16)
    for level, codes in enumerate(levels):
        frames[:, slots == level] = codes.reshape(len(frames), -1)
    return frames


def to_levels(frames: np.ndarray, strides: Sequence[int]) -> list[np.ndarray]:
    """The inverse of :func:`to_frames`."""
    slots = slot_levels(strides)
    return [frames[:, slots == level].reshape(-1) for level in range(len(strides))]
