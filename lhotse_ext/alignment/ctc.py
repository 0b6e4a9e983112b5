"""Aligning with a CTC model, through torchaudio's ``forced_align``.

What the model cannot spell, such as "1455" or "%", matches whatever it hears there. Two labels are added for
that: one for any letter, and one for the rest of such a stretch. So no language needs rules for reading numbers.
"""

import math
import re
import string
import unicodedata
from collections.abc import Sequence

import numpy as np
import torch
from lhotse.supervision import AlignmentItem

from lhotse_ext.alignment.aligner import Aligner, Core, Heard, is_spoken, stretches
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extras import require
from lhotse_ext.models.ctc import CtcModel
from lhotse_ext.models.sources import ModelSource

#: The longest clip, in seconds. The search keeps a table of frames by letters, about 0.5 GB at this length.
MAX_DURATION = 600

_ANY_LETTER, _ANYTHING = -2, -1  # The added labels, counted from the end.
#: The alphabet of LibriSpeech, which the English checkpoints of wav2vec2, HuBERT and WavLM share.
_ENGLISH_ALPHABET = set(f"{string.ascii_uppercase}'")
_ENGLISH = re.compile(r"(?i)\s*eng?(?![a-z])|.*english")
_LETTERS_FOR_A_SIGN = 10  # No digit or sign takes more to say.
# A stretch of unexplained speech has this many letters more than it has explained ones, less a little for each frame.
_LEAST_LETTERS, _PER_FRAME = 4, 0.05
_INNER_SPACE = 0.05  # The weight of a space inside an unspelled word, so that "3 7" splits where a space is heard.


class CtcAligner(Aligner):
    """Aligns with a CTC model. A word's score is the mean probability of its letters, from 0 to 1."""

    def __init__(self, source: ModelSource, device: torch.device) -> None:
        self._forced_align = require("torchaudio.functional", "align", "Aligning with a CTC model").forced_align
        self._model = CtcModel(source, device)
        self.sampling_rate, self.frame_length = self._model.sampling_rate, self._model.frame_length

    def check_language(self, language: str) -> None:
        if set(self._model.letters) == _ENGLISH_ALPHABET and not _ENGLISH.match(language):
            raise ConfigError(
                f"Its language is {language!r}, but the model is for English. Pass --model openai/whisper-base, or a "
                "CTC model for that language. If the speech is English, pass --language en."
            )

    def _cores(self, samples: np.ndarray, words: Sequence[str], language: str | None, quiet: np.ndarray) -> Heard:
        self._check(samples, words)
        labels, owners = [], []  # An owner is the index of a label's word, or -1 for a space.
        for index, word in enumerate(words):
            spelling = self._spell(word) + ([] if self._model.space is None else [self._model.space])
            labels += spelling
            owners += [-1 if label == self._model.space else index for label in spelling]
        if len(labels) + np.count_nonzero(np.diff(labels) == 0) > len(samples) // self.frame_length:
            raise self.too_short(words, samples)

        scores = self._with_wildcards(self._model.log_probabilities(samples))
        targets = torch.tensor([labels]) % scores.shape[1]
        path, path_scores = (
            each[0].numpy() for each in self._forced_align(scores[None], targets, blank=self._model.blank)
        )
        written = path != self._model.blank
        owner = np.array(owners)[np.cumsum(written & (np.diff(path, prepend=-1) != 0)) - 1]
        # A wildcard also covers the blanks after it, which say nothing about where the word is.
        written &= (path != scores.shape[1] + _ANYTHING) | (scores[:, _ANY_LETTER].numpy() > math.log(0.5))
        heard = [np.flatnonzero(written & (owner == index)) for index in range(len(words))]
        cores = [
            Core(int(frames[0]), int(frames[-1]) + 1, round(float(np.exp(path_scores[frames]).mean()), 3))
            for frames in heard
        ]
        # What the model writes by itself is explained where the path agrees, or has a wildcard that is long enough.
        free = scores[:, :_ANY_LETTER].argmax(1).numpy()
        free[np.diff(free, prepend=-1) == 0] = self._model.blank
        is_explained = path == free
        for word, frames in zip(words, heard, strict=True):
            wild = frames[(path[frames] >= scores.shape[1] + _ANY_LETTER) & (free[frames] != self._model.blank)]
            is_explained[wild[: _LETTERS_FOR_A_SIGN * len(word)]] = True
        return Heard(cores, self._unexplained(free, is_explained, path != self._model.blank))

    def _unexplained(self, free: np.ndarray, is_explained: np.ndarray, is_taken: np.ndarray) -> list[AlignmentItem]:
        """The stretches in which the model hears many more letters than the transcript has, with those letters.

        :param free: for each frame, the label that the model writes there without a transcript.
        :param is_taken: whether the transcript has a letter at the frame. A misheard word has, so it does not count.
        """
        spelling = {label: text for text, label in self._model.letters.items()}
        is_letter = np.isin(free, list(spelling))
        evidence = np.where(is_explained, -1.0, ~is_taken) * is_letter - _PER_FRAME
        spelling[self._model.space or -1] = " "
        shift, items = self.frame_length / self.sampling_rate, []
        for start, end in stretches(evidence, _LEAST_LETTERS):
            text = "".join(spelling.get(label, "") for label in free[start:end].tolist())
            items.append(
                AlignmentItem(" ".join(text.split()), round(start * shift, 3), round((end - start) * shift, 3))
            )
        return items

    def _check(self, samples: np.ndarray, words: Sequence[str]) -> None:
        if len(samples) > MAX_DURATION * self.sampling_rate:
            raise DataError(
                f"A CTC model aligns at most {MAX_DURATION} s at once. Split the transcript into shorter "
                "supervisions, or align with a Whisper model."
            )
        letters = [character for word in words for character in word if character.isalpha()]
        foreign = [character for character in letters if not self._labels(character)]
        if 2 * len(foreign) > len(letters):
            raise DataError(
                f"The model's alphabet lacks most of the transcript's letters, such as {foreign[0]!r}. "
                "Align with a Whisper model, or with a CTC model for this language."
            )

    def _spell(self, word: str) -> list[int]:
        labels: list[int] = []
        for character in unicodedata.normalize("NFC", word).replace("\u2019", "'"):
            if is_spoken(character):
                if known := self._labels(character):
                    labels += known
                elif unicodedata.category(character)[0] != "M" and labels[-1:] != [_ANYTHING]:
                    labels += [_ANY_LETTER, _ANYTHING]
            elif character == "'" and labels and word[-1].isalpha():
                labels += self._labels(character)
        return labels

    def _labels(self, character: str) -> list[int]:
        """The model's labels for a character, in either case or else without accents. There may be none."""
        bare = "".join(each for each in unicodedata.normalize("NFKD", character) if not unicodedata.combining(each))
        for form in (character, character.upper(), character.lower(), bare.upper(), bare.lower()):
            if form and all(each in self._model.letters for each in form):
                return [self._model.letters[each] for each in form]
        return []

    def _with_wildcards(self, scores: torch.Tensor) -> torch.Tensor:
        """Add the two wildcards' columns to the log probabilities ``(frames, labels)``."""
        any_letter = scores[:, list(self._model.letters.values())].logsumexp(1)
        anything = torch.logaddexp(any_letter, scores[:, self._model.blank])
        if self._model.space is not None:
            anything = torch.logaddexp(anything, scores[:, self._model.space] + math.log(_INNER_SPACE))
        return torch.column_stack([scores, any_letter, anything])
