"""Aligning with Whisper: the best path through its attention, one character after another.

Whisper hears 30 s and reads 444 tokens. Anything longer is aligned in windows: each is given somewhat more text
than it is likely to hold, and the next starts after the last word that lay well inside it.
"""

from collections.abc import Sequence

import numpy as np
import torch

from lhotse_ext.alignment.aligner import STEP, Aligner, Core, Heard, spoken
from lhotse_ext.alignment.attention_path import attention_by_character, follow_attention
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.models.whisper.attention import WhisperAttention

_SURPLUS = 1.3  # A window is given this many times its even share of the text.
_MARGIN = 150  # Times are not trusted in this many frames before the end of a window's audio or text.
_PAUSE_KEPT = 50  # The model is shown this many frames at each end of a long pause.


class WhisperAligner(Aligner):
    """Aligns any of Whisper's languages, in clips of any length. Words get no score."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._model = WhisperAttention(name, device)
        self.sampling_rate, self.frame_length = self._model.sampling_rate, self._model.frame_length

    def check_language(self, language: str) -> None:
        if self._model.vocabulary.language_code(language) is None:
            raise ConfigError(
                f"Its language is {language!r}, which this Whisper model does not know. Pass a multilingual --model, "
                "or --language with a code such as de, or with auto to let the model choose."
            )

    def _cores(self, samples: np.ndarray, words: Sequence[str], language: str | None, quiet: np.ndarray) -> Heard:
        hop = self.frame_length
        frames, steps = len(samples) // hop, round(hop / self.sampling_rate / STEP)
        quiet = np.logical_and.reduce(quiet[: frames * steps].reshape(frames, steps), axis=1)
        # Whisper finds words in a window of silence, so it is not shown the middle of a long pause.
        near_sound = np.convolve(~quiet, np.ones(2 * _PAUSE_KEPT + 1))[_PAUSE_KEPT:-_PAUSE_KEPT]
        shown = np.flatnonzero(near_sound)
        samples = samples[: frames * hop].reshape(frames, hop)[shown].ravel()
        cores = self._in_windows(samples, words, self._model.vocabulary.language_code(language), quiet[shown])
        return Heard([Core(int(shown[core.start]), int(shown[core.end - 1]) + 1) for core in cores])

    def _in_windows(self, samples: np.ndarray, words: Sequence[str], code: str | None, quiet: np.ndarray) -> list[Core]:
        model, hop, frames = self._model, self.frame_length, len(quiet)
        spellings = [spoken(word) for word in words]
        sizes = np.array([len(model.spell(f" {spelling}")) for spelling in spellings])
        if sizes.max() > model.max_tokens:
            raise DataError(f"The word {max(words, key=len)!r:.40} is too long for Whisper. Split it with spaces.")

        cores: list[Core] = []
        start = 0
        while (done := len(cores)) < len(words):
            if frames - start <= sum(len(spelling) + 1 for spelling in spellings[done:]):
                raise self.too_short(words, samples)
            end = min(start + model.max_frames, frames)
            share = int((~quiet[start:end]).sum()) / max(1, int((~quiet[start:]).sum()))
            budget = min(model.max_tokens, _SURPLUS * share * sizes[done:].sum())
            count = max(1, int(np.searchsorted(np.cumsum(sizes[done:]), budget, "right")))
            more_text, more_audio = done + count < len(words), end < frames
            attention = self._attention(samples[start * hop : end * hop], spellings[done : done + count], code)
            found = follow_attention(attention, spellings[done : done + count], quiet[start:end], more_text, more_audio)
            if more_text or more_audio:
                found = _trusted(found, end - start, more_text)
            cores += [Core(start + core.start, start + core.end) for core in found]
            start = cores[-1].end if found else max(start + _MARGIN, end - 2 * _MARGIN)
        return cores

    def _attention(self, samples: np.ndarray, spellings: Sequence[str], language: str | None) -> np.ndarray:
        model = self._model
        return attention_by_character(spellings, model.spell, lambda tokens: model.attend(samples, tokens, language))


def _trusted(cores: list[Core], frames: int, more_text: bool) -> list[Core]:
    """Keep the words that lie well before the end of the window's audio, and of its text if that was cut off."""
    heard = [core for core in cores if core.end <= frames - _MARGIN]
    if more_text and heard:
        return [core for core in heard if core.end <= cores[-1].end - _MARGIN] or heard[:1]
    return heard
