"""Small models that show a recipe's batches can be learned from. Put your own in their place."""

import torch
from torch import nn

from lhotse_ext.datasets.batching import IGNORED, length_mask
from lhotse_ext.errors import ConfigError

_HEAD_WIDTH = 16


class SmallTransformer(nn.Module):
    """A pre-norm Transformer with sinusoidal positions, for sequences of any length.

    :param width: a multiple of 16.
    :param causal: let each position see only the earlier ones.
    """

    def __init__(self, width: int, layers: int, *, causal: bool, dropout: float = 0.1) -> None:
        super().__init__()
        if width < 1 or width % _HEAD_WIDTH or layers < 1:
            raise ConfigError(
                f"width must be a multiple of {_HEAD_WIDTH} and layers at least 1, not {width} and {layers}."
            )
        self.causal = causal
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // _HEAD_WIDTH, 4 * width, dropout, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        for module in self.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0  # On the CPU it would rule out fused attention, and cost length squared.
        self.norm = nn.LayerNorm(width)

    def forward(self, inputs: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        """``(batch, time, width)`` to the same. A causal model needs no ``lengths``: padding comes last."""
        _, time, width = inputs.shape
        device = inputs.device
        rates = 10000 ** -(torch.arange(0, width, 2, device=device) / width)
        angles = torch.arange(time, device=device)[:, None] * rates
        states = inputs + torch.cat([angles.sin(), angles.cos()], dim=1)
        future = torch.ones(time, time, dtype=torch.bool, device=device).triu(1) if self.causal else None
        padding = None if self.causal or lengths is None else ~length_mask(lengths, time)
        for layer in self.layers:
            states = layer(states, future, padding, is_causal=self.causal)
        return self.norm(states)


class TokenModel(nn.Module):
    """A causal language model, which may read a prefix of vectors, such as Whisper embeddings, first.

    :param prefix_width: the width of those vectors.
    """

    def __init__(self, vocab_size: int, width: int = 64, layers: int = 2, prefix_width: int | None = None) -> None:
        super().__init__()
        self.transformer = SmallTransformer(width, layers, causal=True)
        self.embedding = nn.Embedding(vocab_size, width)
        self.projection = nn.Linear(prefix_width, width) if prefix_width else nn.Identity()
        self.head = nn.Linear(width, vocab_size)

    def forward(
        self,
        input_ids: torch.Tensor,
        labels: torch.Tensor,
        prefix: torch.Tensor | None = None,
        prefix_lens: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed cross-entropy of ``labels``, and their number.

        :param input_ids: ``(batch, tokens)``, padded at the end with anything, also negative ids.
        :param labels: ``(batch, tokens)``, unshifted, as transformers takes them; -100 where nothing is to be
            learned. The first is predicted from the prefix, or without one not at all.
        :param prefix: ``(batch, frames, prefix_width)``, of which each row has ``prefix_lens``, by default all.
        """
        inputs = self.embedding(input_ids.clamp(min=0))
        if prefix is not None:
            prefix = self.projection(prefix)
            lengths = [prefix.shape[1]] * len(prefix) if prefix_lens is None else prefix_lens.tolist()
            inputs = _after(prefix, lengths, inputs, 0)
            labels = _after(labels.new_full(prefix.shape[:2], IGNORED), lengths, labels, IGNORED)
        states, labels = self.transformer(inputs)[:, :-1], labels[:, 1:]
        wanted = labels != IGNORED  # With a large vocabulary the head is most of the work.
        logits = self.head(states[wanted])
        return nn.functional.cross_entropy(logits, labels[wanted], reduction="sum"), wanted.sum()


def _after(prefix: torch.Tensor, lengths: list[int], rows: torch.Tensor, padding: int) -> torch.Tensor:
    """Each of ``rows`` straight after its own prefix, with no padding in between."""
    joined = [torch.cat([first[:n], row]) for first, n, row in zip(prefix, lengths, rows, strict=True)]
    return nn.utils.rnn.pad_sequence(joined, True, padding)
