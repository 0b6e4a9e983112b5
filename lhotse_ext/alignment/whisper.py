"""Aligning with Whisper: the best path through its attention, one character after another.

Whisper hears 30 s and reads 444 tokens. Anything longer is aligned in windows: each is given somewhat more text
than it is likely to hold, and the next starts after the last word that lay well inside it.
"""

import unicodedata
from collections.abc import Sequence

import numpy as np
import torch

from lhotse_ext.alignment.aligner import STEP, Aligner, Core, Heard, is_spoken
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.models.whisper.attention import WhisperAttention

_SURPLUS = 1.3  # A window is given this many times its even share of the text.
_MARGIN = 150  # Times are not trusted in this many frames before the end of a window's audio or text.
_PAUSE_KEPT = 50  # The model is shown this many frames at each end of a long pause.
_PAUSE_BONUS = 1.0  # This equals a frame's whole attention, so that a quiet frame goes between words if it can.
_UNREAD_SCORE = 0.5  # The speech that follows a window's text scores this much for each frame.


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
        spellings = [_spoken(word) for word in words]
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
            found = _follow(attention, spellings[done : done + count], quiet[start:end], more_text, more_audio)
            if more_text or more_audio:
                found = _trusted(found, end - start, more_text)
            cores += [Core(start + core.start, start + core.end) for core in found]
            start = cores[-1].end if found else max(start + _MARGIN, end - 2 * _MARGIN)
        return cores

    def _attention(self, samples: np.ndarray, spellings: Sequence[str], language: str | None) -> np.ndarray:
        """The attention on each frame, with a row for each word's space and letters, and a last row for the end."""
        spelled = [self._model.spell(character) for spelling in spellings for character in f" {spelling}"]
        rows = self._model.attend(samples, [token for tokens in spelled for token in tokens], language)
        sizes = np.array([*map(len, spelled), 1])  # Outside ASCII, a character can be several tokens.
        return np.add.reduceat(rows, np.cumsum(sizes) - sizes) / sizes[:, None]


def _spoken(word: str) -> str:
    return "".join(filter(is_spoken, unicodedata.normalize("NFC", word)))


def _follow(
    attention: np.ndarray, spellings: Sequence[str], quiet: np.ndarray, more_text: bool, more_audio: bool
) -> list[Core]:
    """The words that the best path passes, each from the attention's peak on its first letter to that on its last."""
    ends = np.cumsum([len(spelling) + 1 for spelling in spellings])  # The rows of the spaces after the words.
    scores = attention / (np.linalg.norm(attention, axis=0) + 1e-12)
    if more_text:
        scores[-1] = _UNREAD_SCORE
    scores[[0, *ends]] += _PAUSE_BONUS * quiet
    path = _best_path(scores, open_end=more_audio)

    def peak(row: int) -> int:
        frames = np.flatnonzero(path == row)
        return int(frames[attention[row, frames].argmax()])

    return [
        Core(peak(end - len(spelling)), peak(end - 1) + 1)
        for spelling, end in zip(spellings, ends, strict=True)
        if end - 1 <= path[-1]
    ]


def _best_path(scores: np.ndarray, open_end: bool) -> np.ndarray:
    """For each frame of ``(rows, frames)``, its row on the path with the highest sum that skips no row.

    The first and last rows, the pauses around the text, may go without frames. With ``open_end``, any rows at the
    end may.
    """
    rows, frames = scores.shape
    totals = np.where(np.arange(rows) < 2, scores[:, 0], -np.inf)
    entered = np.zeros((frames, rows), bool)
    for frame in range(1, frames):
        entered[frame, 1:] = totals[:-1] > totals[1:]
        totals[1:] = np.maximum(totals[:-1], totals[1:])
        totals += scores[:, frame]
    first = 0 if open_end else rows - 2
    row = first + int(totals[first:].argmax())
    path = np.empty(frames, int)
    for frame in reversed(range(frames)):
        path[frame] = row
        row -= int(entered[frame, row])
    return path


def _trusted(cores: list[Core], frames: int, more_text: bool) -> list[Core]:
    """Keep the words that lie well before the end of the window's audio, and of its text if that was cut off."""
    heard = [core for core in cores if core.end <= frames - _MARGIN]
    if more_text and heard:
        return [core for core in heard if core.end <= cores[-1].end - _MARGIN] or heard[:1]
    return heard
