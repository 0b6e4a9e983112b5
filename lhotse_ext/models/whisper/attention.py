"""Where in the audio Whisper's decoder looks while it is made to write a given text.

Following "Whisper Has an Internal Word Aligner" (arXiv 2509.09987), the heads are chosen anew for each clip, by
how concentrated their attention is. That needs no list of alignment heads, so it suits fine-tuned models too.
"""

from collections.abc import Sequence

import numpy as np
import torch
from whisper.audio import N_SAMPLES, N_SAMPLES_PER_TOKEN, SAMPLE_RATE, log_mel_spectrogram

from lhotse_ext.models.devices import exact_inference
from lhotse_ext.models.whisper.checkpoint import load_decoder, load_encoder
from lhotse_ext.models.whisper.vocabulary import Vocabulary

_HEADS = 10
_PROMPT_LENGTH = 4


class WhisperAttention:
    """The whole model on one device.

    :param name: a hub name, a transformers folder or an openai ``.pt`` file.
    :ivar max_tokens: the longest text that the decoder takes.
    """

    sampling_rate = SAMPLE_RATE
    frame_length = N_SAMPLES_PER_TOKEN
    max_frames = N_SAMPLES // N_SAMPLES_PER_TOKEN

    def __init__(self, name: str, device: torch.device) -> None:
        self._encoder, self._decoder = load_encoder(name).to(device), load_decoder(name).to(device)
        self._device = device
        self.vocabulary = Vocabulary(name, self._decoder.token_embedding.num_embeddings)
        self.max_tokens = len(self._decoder.positional_embedding) - _PROMPT_LENGTH

    def spell(self, text: str) -> list[int]:
        """The tokens of ``text``, one character at a time. Attention is sharper on these than on word pieces."""
        return [token for character in text for token in self.vocabulary.tokenizer.encode(character)]

    def attend(self, samples: np.ndarray, tokens: Sequence[int], language: str | None) -> np.ndarray:
        """``(tokens + 1, frames)``: the attention over the clip while each token, then the end, is written.

        :param samples: float32 mono at 16 kHz, at most 30 s.
        :param language: one of the vocabulary's codes. None detects the language.
        """
        frames = len(samples) // self.frame_length
        with exact_inference(self._device):
            mel = log_mel_spectrogram(
                torch.tensor(samples), self._encoder.conv1.in_channels, N_SAMPLES - len(samples), self._device
            )
            audio = self._encoder(mel[None])
            prompt = self._prompt(audio, language)
            ids = torch.tensor([[*prompt, *tokens]], device=self._device)
            x = self._decoder.token_embedding(ids) + self._decoder.positional_embedding[: ids.shape[1]]
            best = x.new_empty(0, len(tokens) + 1, frames)
            for block in self._decoder.blocks:
                x = x + block.attn(block.attn_ln(x), mask=self._decoder.mask)[0]
                attention = block.cross_attn
                query, key, value = (
                    each[0].unflatten(1, (attention.n_head, -1)).transpose(0, 1)  # (heads, length, head width)
                    for each in (attention.query(block.cross_attn_ln(x)), attention.key(audio), attention.value(audio))
                )
                scores = query @ key.mT / query.shape[-1] ** 0.5
                x = x + attention.out((scores.softmax(-1) @ value).transpose(0, 1).flatten(1))
                x = x + block.mlp(block.mlp_ln(x))
                best = _most_concentrated(torch.cat([best, scores[:, len(prompt) - 1 :, :frames].softmax(-1)]))
            return best.mean(0).cpu().numpy()

    def _prompt(self, audio: torch.Tensor, language: str | None) -> list[int]:
        vocabulary = self.vocabulary
        if language is None:
            logits = self._decoder(torch.tensor([[vocabulary.tokenizer.sot]], device=self._device), audio)[0, 0]
            language = vocabulary.languages[int(logits[vocabulary.language_tokens].argmax())]
        return vocabulary.prompt(language)


def _most_concentrated(heads: torch.Tensor) -> torch.Tensor:
    """Keep those of ``(heads, tokens, frames)`` in which each token looks at a few frames that no other does."""
    concentration = heads.norm(dim=1).sum(1) + heads.norm(dim=2).sum(1)
    return heads[concentration.topk(min(_HEADS, len(heads))).indices]
