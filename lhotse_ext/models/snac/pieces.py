"""Encoding a clip in pieces, each with so much context that its codes are those of the whole clip."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from snac import SNAC

from lhotse_ext.models.snac.layout import block_length, code_lengths, padded_length

#: A clip's codes: one 1-D array for each level.
Levels = list[np.ndarray]


def encode_in_pieces(
    model: SNAC, clips: Sequence[np.ndarray], piece_samples: int, encode: Callable[[list[np.ndarray]], list[Levels]]
) -> list[Levels]:
    """Split the clips that are longer than ``piece_samples``, ``encode`` all the pieces, and join the codes."""
    size, context = padded_length(model, piece_samples), _context(model)
    starts = [range(0, len(clip), size) for clip in clips]
    pieces = [
        clip[max(0, start - context) : start + size + context]
        for clip, clip_starts in zip(clips, starts, strict=True)
        for start in clip_starts
    ]
    encoded = iter(encode(pieces))
    steps = code_lengths(model)

    def without_context(levels: Levels, start: int) -> Levels:
        skip = min(start, context)
        return [codes[skip // step : (skip + size) // step] for codes, step in zip(levels, steps, strict=True)]

    by_clip = [[without_context(next(encoded), start) for start in clip_starts] for clip_starts in starts]
    return [[np.concatenate(level) for level in zip(*parts, strict=True)] for parts in by_clip]


def _context(model: SNAC) -> int:
    """Samples on either side that can change a code, rounded up to whole blocks."""
    reach, step = 0, 1
    for conv in model.encoder.modules():
        if isinstance(conv, torch.nn.Conv1d):
            reach += int(conv.padding[0]) * step  # A window reaches as far beyond its output as it is padded.
            step *= conv.stride[0]
    blocks = math.ceil(reach / block_length(model))
    if model.attn_window_size is not None:
        blocks += 1  # The last convolution looks into the next attention window, whose frames all affect each other.
    return blocks * block_length(model)
