"""Whisper as the aligner needs it: from a clip and a text to the decoder's attention."""

from collections.abc import Sequence

import numpy as np
import torch
from whisper.audio import N_SAMPLES, N_SAMPLES_PER_TOKEN, SAMPLE_RATE, log_mel_spectrogram

from lhotse_ext.models.devices import exact_inference
from lhotse_ext.models.whisper.checkpoint import load_decoder, load_encoder
from lhotse_ext.models.whisper.forced import ForcedDecoder
from lhotse_ext.models.whisper.vocabulary import Vocabulary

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
            return ForcedDecoder(self._decoder, audio[0], self._prompt(audio, language)).attention(tokens, frames)

    def _prompt(self, audio: torch.Tensor, language: str | None) -> list[int]:
        vocabulary = self.vocabulary
        if language is None:
            logits = self._decoder(torch.tensor([[vocabulary.tokenizer.sot]], device=self._device), audio)[0, 0]
            language = vocabulary.languages[int(logits[vocabulary.language_tokens].argmax())]
        return vocabulary.prompt(language)
