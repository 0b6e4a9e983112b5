"""Greedy decoding with openai-whisper's decoder, for a batch of encoded windows.

The layers and their weights are openai-whisper's, and the loop is ours. A row leaves the batch when it ends, and
attention on the audio keeps no keys or values: see :func:`_attend_to_audio`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path
from lhotse_ext.models.devices import download, exact_inference, upload
from lhotse_ext.models.sources import ModelSource, weights_hash
from lhotse_ext.models.whisper.checkpoint import load_decoder
from lhotse_ext.models.whisper.vocabulary import Vocabulary

# A row is in a loop if its last tokens, so many, say the same thing at least three times.
_LOOP_TOKENS = 63


@dataclass
class Decoded:
    """What the decoder wrote for one window.

    :ivar languages: the probability of each of the vocabulary's languages.
    :ivar log_probabilities: those of the tokens and, if it was reached, of the end.
    """

    languages: np.ndarray
    no_speech: float
    language: str
    tokens: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    finished: bool = False

    @property
    def is_in_a_loop(self) -> bool:
        last = self.tokens[-_LOOP_TOKENS:]
        return len(last) == _LOOP_TOKENS and len(set(zip(last, last[1:], last[2:], strict=False))) <= len(last) // 3


class WhisperDecoder:
    """The decoder on one device.

    :param name: a hub name, a transformers folder or an openai ``.pt`` file.
    :param precision: the data type of the products. The norms and the sums from layer to layer are float32.
    :ivar own_language: the language that a fine-tuned model has recorded for itself, if any.
    :ivar weights: a digest of the weights as they were stored, and so the same in every precision.
    """

    def __init__(self, name: str, device: torch.device, precision: str = "float32") -> None:
        model = load_decoder(name)
        self.weights = weights_hash(model)
        self.vocabulary = Vocabulary(name, model.token_embedding.num_embeddings)
        self._name, self._device, self._dtype = name, device, getattr(torch, precision)
        for module in model.modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
                module.to(device, self._dtype)
        self.model = model.to(device)

        # A transformers model says which tokens it must not write. Otherwise openai-whisper's choice holds.
        tokenizer = self.vocabulary.tokenizer
        settings = {} if user_path(name).is_file() else ModelSource(name, "").json("generation_config.json") or {}
        never = settings.get("suppress_tokens", tokenizer.non_speech_tokens) or []
        not_first = settings.get("begin_suppress_tokens", [*tokenizer.encode(" "), tokenizer.eot]) or []
        self._forbidden, self._forbidden_first = self._bias_against(never), self._bias_against([*never, *not_first])
        self.own_language = self.vocabulary.language_code(settings.get("language"))

    def _bias_against(self, tokens: Sequence[int]) -> torch.Tensor:
        """To add to the logits of the text's tokens and the end. Those after the end are never written."""
        bias = np.zeros(self.vocabulary.tokenizer.eot + 1, np.float32)
        bias[[token for token in tokens if token < len(bias)]] = -np.inf
        return upload(bias, self._device)

    def listen(self, audio: np.ndarray) -> list[Decoded]:
        """Only the languages and the chance of no speech, for each window of ``(batch, frames, width)``."""
        with exact_inference(self._device):
            return self._start(_Batch(self.model, upload(audio, self._device).to(self._dtype)))

    def decode(self, audio: np.ndarray, languages: Sequence[str | None], stop_loops: bool) -> list[Decoded]:
        """The likeliest tokens, one after the other, for each window of ``(batch, frames, width)``.

        :param languages: a code for each window, or None for the likeliest.
        :param stop_loops: give a window up as soon as it repeats itself, and not only at the most tokens.
        """
        with exact_inference(self._device):
            batch = _Batch(self.model, upload(audio, self._device).to(self._dtype))
            results = self._start(batch)
            for result, language in zip(results, languages, strict=True):
                result.language = language or result.language
            running, forbidden = results, self._forbidden_first
            tokens = [self.vocabulary.prompt(result.language)[1:] for result in results]
            while running and batch.length + len(tokens[0]) < len(self.model.positional_embedding):
                logits = batch.step(tokens)[:, : len(forbidden)] + forbidden
                chances, best = (download(each) for each in logits.log_softmax(1).max(1))
                for result, token, chance in zip(running, best(), self._checked(chances()), strict=True):
                    self._add(result, int(token), float(chance))
                rows = [
                    i for i, each in enumerate(running) if not (each.finished or (stop_loops and each.is_in_a_loop))
                ]
                if 0 < len(rows) < len(running):
                    batch.keep(rows)
                running, forbidden = [running[i] for i in rows], self._forbidden
                tokens = [result.tokens[-1:] for result in running]
        return results

    def _start(self, batch: "_Batch") -> list[Decoded]:
        """Read what the decoder expects after the start token: a language, or no speech."""
        vocabulary = self.vocabulary
        logits = batch.step([[vocabulary.tokenizer.sot]] * len(batch.audio))
        languages = download(logits[:, vocabulary.language_tokens].softmax(1))
        no_speech = download(logits.softmax(1)[:, vocabulary.tokenizer.no_speech])
        return [
            Decoded(chances, float(silence), vocabulary.languages[chances.argmax()])
            for chances, silence in zip(languages(), self._checked(no_speech()), strict=True)
        ]

    def _add(self, result: Decoded, token: int, log_probability: float) -> None:
        result.log_probabilities.append(log_probability)
        result.finished = token == self.vocabulary.tokenizer.eot
        if not result.finished:
            result.tokens.append(token)

    def _checked(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise ConfigError(
                f"The decoder of {self._name!r} gives values that are not finite. Pass --precision float32, "
                "or check that its training did not diverge."
            )
        return values


class _Batch:
    """The windows that are still being written, with each layer's keys and values of their tokens so far."""

    def __init__(self, model: Any, audio: torch.Tensor) -> None:
        self._model, self.audio = model, audio
        self.length = 0
        self._past = [audio.new_empty(2, len(audio), 0, audio.shape[2]) for _ in model.blocks]

    def step(self, tokens: Sequence[Sequence[int]]) -> torch.Tensor:
        """Add equally many tokens to each row, and give the float32 logits of the token that follows."""
        model, dtype = self._model, self.audio.dtype
        start, self.length = self.length, self.length + len(tokens[0])
        x = model.token_embedding(upload(np.array(tokens), self.audio.device)).float()
        x = x + model.positional_embedding[start : self.length]
        causal = model.mask[start : self.length, : self.length].to(dtype)
        for layer, block in enumerate(model.blocks):
            x += self._attend_to_text(layer, block.attn, block.attn_ln(x).to(dtype), causal)
            x += _attend_to_audio(block.cross_attn, block.cross_attn_ln(x).to(dtype), self.audio)
            x += block.mlp(block.mlp_ln(x).to(dtype))
        return F.linear(model.ln(x[:, -1]).to(dtype), model.token_embedding.weight).float()

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows only."""
        chosen = upload(np.array(rows), self.audio.device)
        self.audio = self.audio.index_select(0, chosen)
        self._past = [past.index_select(1, chosen) for past in self._past]

    def _attend_to_text(self, layer: int, attention: Any, x: torch.Tensor, causal: torch.Tensor) -> torch.Tensor:
        self._past[layer] = torch.cat([self._past[layer], torch.stack([attention.key(x), attention.value(x)])], dim=2)
        query, key, value = (
            each.unflatten(2, (attention.n_head, -1)).transpose(1, 2)  # (batch, heads, tokens, head width)
            for each in (attention.query(x), *self._past[layer].unbind())
        )
        weights = (query * query.shape[3] ** -0.5 @ key.mT + causal).softmax(3)
        return attention.out((weights @ value).transpose(1, 2).flatten(2))


def _attend_to_audio(attention: Any, x: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
    """Cross-attention, with the projections of keys and values applied to the queries and to the result.

    That is the same product in another order. All the layers then read the encoder's output itself, which takes 8 MB
    for a window of the large model, where their keys and values would take 490 MB.
    """
    heads, (batch, tokens, width) = attention.n_head, x.shape
    to_key, to_value = (each.weight.unflatten(0, (heads, -1)) for each in (attention.key, attention.value))
    query = attention.query(x).unflatten(2, (heads, -1)) * (width // heads) ** -0.5
    query = torch.einsum("bthd,hdw->bthw", query, to_key).flatten(1, 2)
    heard = ((query @ audio.mT).softmax(2) @ audio).view(batch, tokens, heads, width)
    # A query's weights add up to 1, so the values' bias can be added afterwards. Keys have none.
    return attention.out(torch.einsum("bthw,hdw->bthd", heard, to_value).flatten(2) + attention.value.bias)
