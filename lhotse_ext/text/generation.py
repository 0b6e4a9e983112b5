"""Keeping a language model to ids that can be decoded while it generates speech."""

import torch

from lhotse_ext.errors import ConfigError
from lhotse_ext.text.tokens import TokenLayout


class SpeechLogitsProcessor:
    """Allows only the next slot's ids, and the end of speech only after a whole frame.

    Pass it to transformers' ``generate`` as ``logits_processor=[SpeechLogitsProcessor(layout)]``, with prompts from
    ``OrpheusDataset.prompt``. Each row's last id decides what may follow, so the processor keeps no state and works
    with batches, left padding and beams. It leaves a row alone while that ends in text.
    """

    def __init__(self, layout: TokenLayout) -> None:
        self._layout = layout
        self._successors = {
            layout.end_of_human: layout.start_of_ai,
            layout.start_of_ai: layout.start_of_speech,
            layout.end_of_speech: layout.end_of_ai,
            layout.end_of_ai: layout.pad,
            layout.pad: layout.pad,
        }

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A copy of ``scores``, ``(rows, vocabulary)``, with minus infinity for each id that may not come next."""
        layout = self._layout
        if scores.shape[-1] < layout.vocab_size:
            raise ConfigError(
                f"The model has {scores.shape[-1]:,} ids, but the token layout needs {layout.vocab_size:,}. "
                "Use the layout that the model was trained with."
            )
        allowed = torch.full_like(scores, -torch.inf)
        for row, last in enumerate(input_ids[:, -1].tolist()):
            if last in self._successors:
                allowed[row, self._successors[last]] = 0  # The only choice, even if another processor has banned it.
                continue
            for ids in self._choices_after(last):
                allowed[row, ids] = scores[row, ids]
        return allowed

    def _choices_after(self, last: int) -> list[slice]:
        layout = self._layout
        if last == layout.start_of_speech:
            return [self._slot(0)]
        if not layout.audio_start <= last < layout.vocab_size:
            return [slice(None)]
        next_slot = (last - layout.audio_start) // layout.codebook_size + 1
        if next_slot < layout.slots:
            return [self._slot(next_slot)]
        return [self._slot(0), slice(layout.end_of_speech, layout.end_of_speech + 1)]

    def _slot(self, slot: int) -> slice:
        first = self._layout.audio_start + slot * self._layout.codebook_size
        return slice(first, first + self._layout.codebook_size)
