"""Whisper as segmenting needs it: for a window of audio, the words, their times, and an opinion of other words."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lhotse_ext.alignment.aligner import spoken, word_edges
from lhotse_ext.alignment.attention_path import attention_by_character, follow_attention
from lhotse_ext.models.whisper.forced import ForcedDecoder
from lhotse_ext.segmentation.pauses import RATE
from lhotse_ext.transcription import Transcriber, Transcript

if TYPE_CHECKING:
    from lhotse_ext.models.whisper.decoder import Decoded

_STEPS_PER_FRAME = 2
#: A window has a language of its own only if it has so many seconds, and Whisper is so sure.
_TELLING_SECONDS, _SURE_LANGUAGE = 4, 0.9
_SHORT_WORD = 3
_WORDS_AFTER = 4  # A word also changes the probabilities of those that follow it.
#: Digits that are read out one by one, as in a telephone number. Whisper writes them without spaces.
_DIGIT_BY_DIGIT = re.compile(r"\d(?:[-,.]\d){2,}(?!\d)|\d{5,}(?<!000)(?!\d)")


@dataclass
class Word:
    """A word that was heard, or a few that must stay together.

    :ivar text: as it is written, with the space after it.
    :ivar start: the step of its first letter. It begins somewhat earlier, and lasts somewhat beyond ``end``.
    :ivar log_probabilities: those of Whisper's tokens.
    :ivar window: the transcript that it is a part of.
    :ivar place: the numbers of its words in the recording's text, if there is one.
    """

    text: str
    start: int
    end: int
    log_probabilities: list[float]
    window: Transcript
    place: range | None = None

    @property
    def is_short(self) -> bool:
        """Whether it has too few letters for its times to be sure."""
        return len(spoken(self.text)) <= _SHORT_WORD

    @property
    def leans_forward(self) -> bool:
        """Whether it is a word such as "the" with no mark after it. Whisper may look for that in the pause before."""
        return self.is_short and self.text.endswith(" ") and self.text.strip().isalpha()


class Listener(Transcriber):
    """A transcriber that keeps the encoder's states of each window, for the questions that follow its transcript."""

    @property
    def weights(self) -> str:
        """What tells this model from any other."""
        return f"{self._encoder.model.weights} {self._decoder.weights} {self.language}"

    def hear(self, windows: Sequence[np.ndarray], language: str | None, tally: Counter[str]) -> Iterator["Heard"]:
        """Transcribe each window.

        :param tally: the seconds of each language in the recording so far. It is added to, and decides for the windows
            that are too short or too unclear to tell.
        """

        def decode(audio: np.ndarray, rows: list[int]) -> list[Any]:
            seconds = [len(batch[row]) / RATE for row in rows]
            given = self.language_code(language) or self.language
            codes = [given] * len(rows) if given else self._languages(audio, seconds, tally)
            return list(zip(self._decoder.decode(audio, codes, stop_loops=True), audio, strict=True))

        while batch := windows[: self.batch_size]:
            windows = windows[len(batch) :]
            results: list[Any] = self._in_batches(batch, decode)
            for decoded, audio in results:
                yield Heard(self._transcript(decoded), decoded, audio, self._decoder)

    def _languages(self, audio: np.ndarray, seconds: list[float], tally: Counter[str]) -> list[str]:
        guesses = [(each.language, float(each.languages.max())) for each in self._decoder.listen(audio)]
        for (code, probability), length in zip(guesses, seconds, strict=True):
            tally[code] += round(probability * length * 100)
        return [
            code if length >= _TELLING_SECONDS and probability >= _SURE_LANGUAGE else tally.most_common(1)[0][0]
            for (code, probability), length in zip(guesses, seconds, strict=True)
        ]


class Heard:
    """One window and its transcript."""

    def __init__(self, transcript: Transcript, decoded: "Decoded", audio: np.ndarray, decoder: Any) -> None:
        self.transcript, self._decoded, self._audio, self._decoder = transcript, decoded, audio, decoder
        self._tokenizer = decoder.vocabulary.tokenizer

    @cached_property
    def _forced(self) -> ForcedDecoder:
        prompt = self._decoder.vocabulary.prompt(self.transcript.language)
        return ForcedDecoder(self._decoder.model, torch.from_numpy(self._audio), prompt)

    def words(self, start: int, quiet: np.ndarray) -> list[Word]:
        """The transcript's words. There are none if the window is too short to hold them.

        :param start: the window's first step.
        :param quiet: for each of its steps, whether that is quiet.
        """
        text = self.transcript.text
        edges = word_edges(text, by_character=True)
        for digits in _DIGIT_BY_DIGIT.finditer(text):
            edges += [place for place in range(digits.start() + 1, digits.end()) if text[place].isdigit()]
        texts = [text[first:last] for first, last in pairwise(sorted(set(edges)))]
        spellings = list(map(spoken, texts))
        frames = len(quiet) // _STEPS_PER_FRAME
        if not texts or frames <= sum(len(spelling) + 1 for spelling in spellings):
            return []
        quiet_frames = np.all(quiet[: frames * _STEPS_PER_FRAME].reshape(frames, -1), axis=1)
        attention = attention_by_character(spellings, self._encode, lambda tokens: self._attention(tokens, frames))
        cores = follow_attention(attention, spellings, quiet_frames)
        return [
            Word(
                word, start + core.start * _STEPS_PER_FRAME, start + core.end * _STEPS_PER_FRAME, each, self.transcript
            )
            for word, core, each in zip(texts, cores, self._log_probabilities(texts), strict=True)
        ]

    def doubt(self, words: Sequence[Word], first: int, last: int, instead: str) -> float:
        """How much less likely the transcript is, as a logarithm, with ``instead`` for ``words[first:last]``."""
        before, own = ("".join(word.text for word in each) for each in (words[:first], words[first:last]))
        after = "".join(word.text for word in words[last : last + _WORDS_AFTER]).rstrip()
        space = " " if not before or before.endswith(" ") else ""
        end = [self._tokenizer.eot] if last + _WORDS_AFTER >= len(words) else []
        ours, theirs = (
            self._forced.log_probability(
                self._encode(f" {before}".rstrip()), self._encode(f"{space}{text}{after}".rstrip()) + end
            )
            for text in (own, instead)
        )
        return ours - theirs

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encoding.encode_ordinary(text)

    def _attention(self, tokens: list[int], frames: int) -> np.ndarray:
        most = self._forced.max_tokens
        rows = self._forced.attention(tokens[:most], frames)
        while len(rows) <= len(tokens):  # The decoder goes on with a run-up, in which it finds its place again.
            first = len(rows) - 1 - most // 4
            rows = np.concatenate(
                [rows[:-1], self._forced.attention(tokens[first : first + most], frames)[most // 4 :]]
            )
        return rows

    def _log_probabilities(self, texts: list[str]) -> list[list[float]]:
        """For each word, those of the tokens that its bytes lie in."""
        pieces = self._tokenizer.encoding.decode_tokens_bytes(self._decoded.tokens)
        ends = np.cumsum(list(map(len, pieces))) - pieces[0].startswith(b" ")
        values, found, start = self._decoded.log_probabilities, [], 0
        for text in texts:
            first, last = np.searchsorted(ends, [start + 1, start + len(text.rstrip().encode())]).clip(0, len(ends) - 1)
            found.append(values[first : last + 1])
            start += len(text.encode())
        return found
