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

    def forward(
        self, inputs: torch.Tensor, lengths: torch.Tensor | None = None, positions: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Transform ``(batch, time, width)`` into the same shape.

        :param lengths: of the rows. A causal model needs none, because the padding comes last.
        :param positions: ``(time,)``, for a causal model's packed row. They restart at 0 with each sequence, and
            no sequence sees another.
        """
        _, time, width = inputs.shape
        device = inputs.device
        rates = 10000 ** -(torch.arange(0, width, 2, device=device) / width)
        times = torch.arange(time, device=device)
        angles = (times if positions is None else positions)[:, None] * rates
        states = inputs + torch.cat([angles.sin(), angles.cos()], dim=1)
        hidden = times > times[:, None] if self.causal else None
        if hidden is not None and positions is not None:
            hidden |= times < (times - positions)[:, None]  # What lies before the start of the sequence.
        padding = None if self.causal or lengths is None else ~length_mask(lengths, time)
        for layer in self.layers:
            states = layer(states, hidden, padding, is_causal=self.causal and positions is None)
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
        position_ids: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed cross-entropy of ``labels``, and their number.

        :param input_ids: ``(batch, tokens)``, padded at the end with anything, also negative ids.
        :param labels: ``(batch, tokens)``, unshifted, as transformers takes them; -100 where nothing is to be
            learned. The first is predicted from the prefix, or without one not at all.
        :param prefix: ``(batch, frames, prefix_width)``, of which each row has ``prefix_lens``, by default all.
        :param position_ids: ``(1, tokens)``, if the batch is one packed row. ``prefix`` then has a row for each of
            its sequences.
        """
        inputs, targets = (
            _sequences(self.embedding(input_ids.clamp(min=0)), position_ids),
            _sequences(labels, position_ids),
        )
        if prefix is not None:
            prefix = self.projection(prefix)
            lengths = [prefix.shape[1]] * len(prefix) if prefix_lens is None else prefix_lens.tolist()
            inputs = _after(prefix, lengths, inputs)
            targets = _after(labels.new_full(prefix.shape[:2], IGNORED), lengths, targets)
        if position_ids is None:
            states = self.transformer(nn.utils.rnn.pad_sequence(inputs, batch_first=True))
            labels = nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=IGNORED)
        else:
            positions = torch.cat([torch.arange(len(each), device=labels.device) for each in inputs])
            states = self.transformer(torch.cat(inputs)[None], positions=positions)
            labels = torch.cat(targets).masked_fill(positions == 0, IGNORED)[None]
        states, labels = states[:, :-1], labels[:, 1:]
        wanted = labels != IGNORED  # With a large vocabulary the head is most of the work.
        logits = self.head(states[wanted])
        return nn.functional.cross_entropy(logits, labels[wanted], reduction="sum"), wanted.sum()


def _sequences(rows: torch.Tensor, position_ids: torch.Tensor | None) -> list[torch.Tensor]:
    """The rows of a padded batch, or the sequences in a packed row."""
    if position_ids is None:
        return list(rows)
    starts = (position_ids[0] == 0).nonzero()[1:, 0]
    return list(rows[0].tensor_split(starts.tolist()))


def _after(prefix: torch.Tensor, lengths: list[int], rows: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each of ``rows`` straight after its own prefix, with no padding in between."""
    return [torch.cat([first[:length], row]) for first, length, row in zip(prefix, lengths, rows, strict=True)]
