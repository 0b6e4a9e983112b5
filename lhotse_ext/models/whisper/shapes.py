"""Bringing clips of any length to a few shapes, for the GPU libraries that make a plan for each new shape.

cuDNN and cuFFT do so for convolutions and spectrograms. On Hopper and later, torch also gives half-precision attention
to cuDNN, whose plan for a shape takes far longer than the attention itself.
"""

import math

import torch
import torch.nn.functional as F

from lhotse_ext.models.whisper.windows import FULL

#: The bias for a key that only fills a batch up. It is finite, because some versions of cuDNN mishandle infinity.
IGNORED = -1e4
_STEM_STEP = 250
_SHORT = 768  # Holds the frames that `thin` and `fit` keep for a clip of 10 s.
_GROUP = 8  # Windows in one call of the attention. Those that are left over go singly.


def stem_frames(needed: int) -> int:
    """The frames to take through the spectrogram and the convolutions: one of six numbers."""
    return min(math.ceil(needed / _STEM_STEP) * _STEM_STEP, FULL)


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Attention on tensors of ``(batch, frames, heads, head width)``, with a bias of ``(batch, 1, 1, keys)``."""
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2)


def attend_in_few_shapes(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """:func:`attend` in at most six shapes: two batch sizes, and two lengths, with no more queries than keys."""
    batch, queries, keys = len(query), query.shape[1], key.shape[1]
    query, key, value = _lengthen(query), _lengthen(key), _lengthen(value)
    if key.shape[1] > keys:
        bias = key.new_zeros(batch, 1, 1, keys) if bias is None else bias
        bias = F.pad(bias, (0, key.shape[1] - keys), value=IGNORED)

    results, first = [], 0
    while first < batch:
        group = slice(first, first + (_GROUP if batch - first >= _GROUP else 1))
        attended = attend(query[group], key[group], value[group], None if bias is None else bias[group])
        results.append(attended[:, :queries])
        first = group.stop
    return torch.cat(results)


def _lengthen(x: torch.Tensor) -> torch.Tensor:
    """``x`` with frames of zeros up to the next of the two lengths."""
    missing = (_SHORT if x.shape[1] <= _SHORT else FULL) - x.shape[1]
    return F.pad(x, (0, 0, 0, 0, 0, missing)) if missing else x
