"""Mimi's causal convolutions on a signal that arrives in pieces. Tensors are ``(batch, channels, steps)``."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from math import ceil
from typing import Any

import torch
from torch import nn


class ConvolutionStream:
    """Runs transformers' layers on consecutive pieces of a batch, with the results that the whole would give.

    Each convolution keeps the end of its last input, which is all that the next piece needs from the past.
    """

    def __init__(self) -> None:
        self._ends: dict[nn.Module, torch.Tensor] = {}

    def run(self, layers: Iterable[Any], x: torch.Tensor, filled: Sequence[Fraction] = ()) -> torch.Tensor:
        """Pass the next piece, whose length is a multiple of all strides, through ``layers``.

        :param filled: for each clip, the share of the piece that comes before the clip's end.
        """
        for layer in layers:
            if hasattr(layer, "block"):
                x = self.run([layer.shortcut], x) + self.run(layer.block, x)
            elif isinstance(layer, nn.ELU):
                x = _elu(x)
            elif not hasattr(layer, "conv"):
                x = layer(x)
            elif isinstance(layer.conv, nn.ConvTranspose1d):
                x = self._upsample(layer.conv, x)
            else:
                x = self._convolve(layer.conv, x, filled, repeats_edges=layer.pad_mode == "replicate")
        return x

    def _convolve(
        self, conv: nn.Conv1d, x: torch.Tensor, filled: Sequence[Fraction], repeats_edges: bool
    ) -> torch.Tensor:
        stride = conv.stride[0]
        context = (conv.kernel_size[0] - 1) * conv.dilation[0] + 1 - stride
        if stride > 1:
            _pad_last_strides(x, filled, stride, repeats_edges)
        if context == 0:
            return conv(x)
        before = self._ends.get(conv)
        if before is None:
            before = x[..., :1].expand(-1, -1, context) if repeats_edges else x.new_zeros(*x.shape[:2], context)
        x = torch.cat([before, x], -1)
        self._ends[conv] = x[..., -context:].clone()
        return conv(x)

    def _upsample(self, conv: nn.ConvTranspose1d, x: torch.Tensor) -> torch.Tensor:
        """Mimi's kernels span two strides, so an output step depends on its own input step and the one before."""
        stride = conv.stride[0]
        before = self._ends.get(conv, torch.zeros_like(x[..., :1]))
        self._ends[conv] = x[..., -1:].clone()
        return conv(torch.cat([before, x], -1))[..., stride:-stride]


def _elu(x: torch.Tensor) -> torch.Tensor:
    """torch's own ELU takes a seventh of the encoder's time on a CPU. This one differs from it by at most 1e-7."""
    negative_side = x.clamp(max=0).exp_().sub_(1)
    return torch.maximum(x, negative_side, out=negative_side)


def _pad_last_strides(x: torch.Tensor, filled: Sequence[Fraction], stride: int, repeats_edges: bool) -> None:
    """Overwrite what follows each clip's end with the padding that the clip would get if it were alone.

    A causal convolution looks past a clip's end only to complete its last stride. This is why, in transformers,
    a padded batch changes the last frame of a clip.
    """
    for clip, share in zip(x, filled, strict=False):
        end = ceil(share * clip.shape[-1])
        if 0 < end < clip.shape[-1]:
            clip[:, end : end + stride] = clip[:, end - 1 : end] if repeats_edges else 0
