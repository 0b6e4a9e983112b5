"""Making Whisper's decoder write a given text: where in the audio it looks, and how likely it finds the text.

Following "Whisper Has an Internal Word Aligner" (arXiv 2509.09987), the heads are chosen anew for each clip, by
their attention itself. That needs no list of alignment heads, so it suits fine-tuned models too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lhotse_ext.models.devices import exact_inference

_HEADS = 10
_LONGEST_STEP = 25  # The frames from one letter to the next.


class ForcedDecoder:
    """openai-whisper's decoder before one encoded window. It computes in float32, whatever its weights' type.

    :param audio: the encoder's states, ``(frames, width)``.
    :ivar max_tokens: the longest text that fits behind the prompt.
    """

    def __init__(self, decoder: Any, audio: torch.Tensor, prompt: Sequence[int]) -> None:
        self._decoder, self._prompt = decoder, prompt
        self._device = decoder.positional_embedding.device
        self.max_tokens = len(decoder.positional_embedding) - len(prompt)
        with exact_inference(self._device):
            audio = audio.to(self._device)
            layers = [block.cross_attn for block in decoder.blocks]
            self._keys = [_by_head(each.key(audio), each.n_head) for each in layers]
            self._values = [_by_head(each.value(audio), each.n_head) for each in layers]

    def attention(self, tokens: Sequence[int], frames: int) -> np.ndarray:
        """``(tokens + 1, frames)``: the attention over the first frames while each token, then the end, is written."""
        best: list[tuple[float, torch.Tensor]] = []

        def keep_best(weights: torch.Tensor) -> None:
            heads = weights[:, len(self._prompt) - 1 :, :frames]
            heads = heads / (heads.sum(2, keepdim=True) + 1e-30)
            best.extend(zip(_merits(heads).tolist(), heads, strict=True))
            best.sort(key=lambda each: -each[0])
            del best[_HEADS:]

        with exact_inference(self._device):
            self._states(tokens, keep_best)
            total = torch.stack([merit * head for merit, head in best]).sum(0)
            return total.cpu().numpy() / sum(merit for merit, _ in best)

    def log_probability(self, before: Sequence[int], tokens: Sequence[int]) -> float:
        """The log probability that ``tokens`` follow the text ``before``."""
        with exact_inference(self._device):
            states = self._states([*before, *tokens][-self.max_tokens :], lambda weights: None)[-len(tokens) - 1 : -1]
            logits = self._decoder.ln(states) @ self._decoder.token_embedding.weight.float().T
            return float(logits.log_softmax(1)[range(len(tokens)), tokens].sum())

    def _states(self, tokens: Sequence[int], on_attention: Callable[[torch.Tensor], None]) -> torch.Tensor:
        """The last layer's output. Each layer's attention on the audio is ``(heads, tokens, frames)``."""
        decoder, ids = self._decoder, torch.tensor([*self._prompt, *tokens], device=self._device)
        x = decoder.token_embedding(ids).float() + decoder.positional_embedding[: len(ids)]
        for block, key, value in zip(decoder.blocks, self._keys, self._values, strict=True):
            x = x + block.attn(block.attn_ln(x)[None], mask=decoder.mask)[0][0]
            query = _by_head(block.cross_attn.query(block.cross_attn_ln(x)), block.cross_attn.n_head)
            weights = (query * query.shape[2] ** -0.5 @ key.mT).softmax(2)
            on_attention(weights)
            x = x + block.cross_attn.out((weights @ value).transpose(0, 1).flatten(1))
            x = x + block.mlp(block.mlp_ln(x))
        return x


def _merits(heads: torch.Tensor) -> torch.Tensor:
    """How well each of ``(heads, tokens, frames)`` follows the speech.

    In a good head, each token looks at a few frames that no other does, a little after those of the token before it.
    Concentration alone does not tell: the ten most concentrated heads of whisper-large-v3-turbo never step forward.
    """
    squares, steps = heads.square(), heads.argmax(2).diff(dim=1)
    concentration = squares.sum(1).sqrt().sum(1) + squares.sum(2).sqrt().sum(1)
    return concentration * (((steps > 0) & (steps <= _LONGEST_STEP)).sum(1) + 0.1)  # No head's weight is quite 0.


def _by_head(values: torch.Tensor, heads: int) -> torch.Tensor:
    """``(length, width)`` as ``(heads, length, head width)``."""
    return values.unflatten(1, (heads, -1)).transpose(0, 1)
