"""Attention for transformers' models that visits each sequence of a packed row by itself.

torch's attention computes every pair of positions in the row and then masks most of them, which for a row of five
clips is five times the work. FlashAttention avoids that, but needs a package of its own and a recent GPU.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "by_sequence"


def use_packed_attention(model: Any) -> None:
    """Switch a model from torch's attention (``sdpa``) to this. A model that uses any other is left as it is."""
    if model.config._attn_implementation == "sdpa":
        model.set_attn_implementation(_NAME)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """``query``, ``key`` and ``value`` are ``(rows, heads, positions, width)``, and the result has positions first."""
    boundaries = options.get("cu_seq_lens_q")
    if boundaries is None or attention_mask is None or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    lengths = boundaries.diff().tolist()
    queries, keys, values = (each.split(lengths, dim=2) for each in (query, key, value))
    outputs, start = [], 0
    for i, length in enumerate(lengths):
        # The model's own mask is kept for each sequence, since it may also hold a sliding window.
        mask = attention_mask[:, :, start : start + length, start : start + length]
        outputs.append(sdpa_attention_forward(module, queries[i], keys[i], values[i], mask, **options)[0])
        start += length
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
