"""Mimi's transformer on a signal that arrives in pieces."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention


class TransformerStream:
    """Runs transformers' ``MimiTransformerModel`` on consecutive pieces of a batch.

    A step attends to a window of the steps before it, so each layer keeps only that many keys and values.
    """

    def __init__(self, transformer: Any, config: Any) -> None:
        self._layers = transformer.layers
        self._window: int = config.sliding_window
        self._head_width: int = config.head_dim
        self._base: float = config.rope_parameters["rope_theta"]
        self._position = 0
        self._past: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

    def run(self, x: torch.Tensor) -> torch.Tensor:
        """Pass the next piece, ``(batch, channels, steps)``, through every layer."""
        x = x.transpose(1, 2)
        first, end = self._position, self._position + x.shape[1]
        self._position = end
        positions = torch.arange(first, end, device=x.device)
        key_positions = torch.arange(max(0, first - self._window + 1), end, device=x.device)
        distances = positions[:, None] - key_positions
        visible = (distances >= 0) & (distances < self._window)
        angles = self._angles(positions)
        rotation = angles.cos(), angles.sin()
        for layer in self._layers:
            attended = self._attend(layer.self_attn, layer.input_layernorm(x), rotation, visible)
            x = x + layer.self_attn_layer_scale(attended)
            x = x + layer.mlp_layer_scale(layer.mlp(layer.post_attention_layernorm(x)))
        return x.transpose(1, 2)

    def _angles(self, positions: torch.Tensor) -> torch.Tensor:
        """The rotary embedding's angles, ``(steps, head_width / 2)``."""
        exponents = torch.arange(0, self._head_width, 2, device=positions.device) / self._head_width
        return positions[:, None] * (1 / self._base**exponents)

    def _attend(
        self, attention: Any, x: torch.Tensor, rotation: tuple[torch.Tensor, torch.Tensor], visible: torch.Tensor
    ) -> torch.Tensor:
        queries, keys, values = (
            projection(x).unflatten(-1, (-1, self._head_width)).transpose(1, 2)  # (batch, heads, steps, head_width)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        queries, keys = _rotate(queries, *rotation), _rotate(keys, *rotation)
        if attention in self._past:
            past_keys, past_values = self._past[attention]
            keys, values = torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)
        first_kept = max(0, keys.shape[2] - self._window + 1)
        self._past[attention] = keys[:, :, first_kept:], values[:, :, first_kept:]
        attended = scaled_dot_product_attention(queries, keys, values, attn_mask=visible)
        return attention.o_proj(attended.transpose(1, 2).flatten(2))


def _rotate(x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    """Turn each pair of a channel from the first half and one from the second by its angle."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)
