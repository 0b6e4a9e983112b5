"""Sequences of ids as a causal language model of transformers takes them: padded to one length, or packed in a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lhotse_ext.datasets.batching import IGNORED, length_mask, pad
from lhotse_ext.errors import ConfigError


def pad_sequences(input_ids: Sequence[Sequence[int]], labels: Sequence[Sequence[int]], pad_id: int) -> dict[str, Any]:
    """``input_ids``, ``labels`` and ``attention_mask``, each int64 ``(sequences, longest)`` and padded at the end."""
    padded, lengths = pad(input_ids, pad_id)
    mask = length_mask(lengths, padded.shape[1]).long()
    return {"input_ids": padded, "labels": pad(labels, IGNORED)[0], "attention_mask": mask}


def pack_sequences(input_ids: Sequence[Sequence[int]], labels: Sequence[Sequence[int]]) -> dict[str, Any]:
    """The sequences end to end, with the keys of transformers' ``DataCollatorWithFlattening``.

    ``input_ids``, ``labels`` and ``position_ids`` are int64 ``(1, total)``. ``cu_seq_lens_q`` and ``cu_seq_lens_k`` are
    the int32 cumulative lengths, from 0 to the total.
    """
    lengths = [len(ids) for ids in input_ids]
    boundaries = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32)
    positions = _joined([np.arange(length) for length in lengths])
    return {
        "input_ids": _joined(input_ids),
        # A label is predicted from the position before it, which for a sequence's first is in another sequence.
        "labels": _joined(labels).masked_fill(positions == 0, IGNORED),
        "position_ids": positions,
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
        # Given a cache or an attention mask, transformers silently lets the sequences attend to each other.
        "use_cache": False,
    }


def prepare_for_packing(model: Any) -> None:
    """Make a causal model of transformers quick on packed rows, and check that it keeps their sequences apart.

    The model's results do not change, also on padded batches and in ``generate``, and neither does what it saves.

    :raises ConfigError: what the model predicts for one sequence depends on the sequence before it.
    """
    from lhotse_ext.models.packed_attention import use_packed_attention

    use_packed_attention(model)
    if _leaks(model):
        raise ConfigError(
            f"{type(model).__name__} lets the sequences of a packed row see each other, so it would learn from text "
            "and audio that do not belong together. Train it on padded batches."
        )


def _leaks(model: Any) -> bool:
    """Whether the second sequence of a short packed row depends on the first, as in models that ignore positions."""
    first, second = [4, 5, 6], [1, 2, 3]
    row = pack_sequences([first, second], [first, second])
    inputs = {key: value.to(model.device) if torch.is_tensor(value) else value for key, value in row.items()}
    # A gradient tells dependence exactly: where attention is masked it is 0, in any precision.
    nudges = torch.zeros(len(first) + len(second), 1, device=model.device, requires_grad=True)
    hook = model.get_input_embeddings().register_forward_hook(lambda _, __, vectors: vectors * (1 + nudges).to(vectors))
    was_training = model.training
    try:
        model.eval()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(model(**inputs).logits[0, len(first) :, 0].sum(), nudges)
    finally:
        hook.remove()
        model.train(was_training)
    return bool(gradient[: len(first)].any())


def _joined(sequences: Sequence[Any]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(sequences, dtype=np.int64))[None]
