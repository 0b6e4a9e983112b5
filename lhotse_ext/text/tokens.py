"""Where text tokens, markers and a codec's codes lie in one language model's vocabulary, and which may follow which.

Codes are stored raw. They become ids only when a batch or an export is built, so one extraction serves any layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from lhotse_ext.errors import ConfigError, DataError

#: SNAC at 24 kHz gives 11.71875 frames a second. Some scripts assume 75, which is EnCodec's rate.
SNAC_FRAME_RATE = 24000 / 2048


@dataclass(frozen=True)
class TokenLayout:
    """Text ids, then ten ids for markers, then a block of ``codebook_size`` ids for each slot of a frame.

    The defaults are Orpheus's ids, which follow Llama 3's vocabulary. :meth:`after` fits any other tokenizer.

    With N for ``text_size``, ``start_of_speech``, ``end_of_speech``, ``start_of_human``, ``end_of_human``,
    ``start_of_ai``, ``end_of_ai`` and ``pad`` are N + 1 to N + 7, and ``audio_start`` is N + 10. :meth:`after` puts
    ``begin_of_text`` and ``end_of_text`` at N + 8 and N + 9. Orpheus's ``vocab_size`` is 156,938.

    :param text_size: the number of ids that are kept for text.
    :param slots: codes in a frame: 7 for SNAC at 24 kHz, and 8 for Mimi by default.
    :param codebook_size: how many different codes a slot can hold.
    """

    text_size: int = 128256
    begin_of_text: int = 128000
    end_of_text: int = 128009
    slots: int = 7
    codebook_size: int = 4096

    @classmethod
    def after(cls, text_size: int, slots: int = 7, codebook_size: int = 4096) -> "TokenLayout":
        """The layout that follows a vocabulary of ``text_size`` ids and relies on none of its special tokens."""
        if min(text_size, slots, codebook_size) < 1:
            raise ConfigError(f"A layout needs positive sizes, not {text_size}, {slots} and {codebook_size}.")
        return cls(text_size, text_size + 8, text_size + 9, slots, codebook_size)

    @property
    def start_of_speech(self) -> int:
        return self.text_size + 1

    @property
    def end_of_speech(self) -> int:
        return self.text_size + 2

    @property
    def start_of_human(self) -> int:
        return self.text_size + 3

    @property
    def end_of_human(self) -> int:
        return self.text_size + 4

    @property
    def start_of_ai(self) -> int:
        return self.text_size + 5

    @property
    def end_of_ai(self) -> int:
        return self.text_size + 6

    @property
    def pad(self) -> int:
        return self.text_size + 7

    @property
    def audio_start(self) -> int:
        """The id of code 0 in slot 0."""
        return self.text_size + 10

    @property
    def vocab_size(self) -> int:
        """The rows that a model's embedding needs: one more than the highest id."""
        return self.audio_start + self.slots * self.codebook_size

    def codes_to_ids(self, codes: ArrayLike) -> np.ndarray:
        """Raw codes ``(frames, slots)`` become int64 ids ``(frames * slots,)``."""
        codes = np.asarray(codes)
        if codes.ndim != 2 or codes.shape[1] != self.slots or codes.dtype.kind not in "iu":
            raise DataError(
                f"Expected integer codes of shape (frames, {self.slots}), got {codes.dtype} {codes.shape}. "
                "Use the token layout of the codec that made them."
            )
        if codes.size and (codes.min() < 0 or codes.max() >= self.codebook_size):
            raise DataError(
                f"Codes must lie between 0 and {self.codebook_size - 1}, but these run from {codes.min()} to "
                f"{codes.max()}. Remove any padding and vocabulary offsets first."
            )
        return (codes.astype(np.int64) + self._slot_starts()).reshape(-1)

    def ids_to_codes(self, ids: ArrayLike, *, drop_unfinished: bool = False) -> np.ndarray:
        """The codes ``(frames, slots)`` of the audio ids in a sequence. Text, markers and padding are skipped.

        :param drop_unfinished: leave out an incomplete last frame, as a model leaves when it reaches its token limit.
        :raises DataError: an audio id is in the wrong slot, or the last frame is incomplete.
        """
        ids = _sequence(ids)
        positions = np.flatnonzero(ids >= self.audio_start)
        if drop_unfinished:
            positions = positions[: len(positions) - len(positions) % self.slots]
        slots, codes = np.divmod(ids[positions] - self.audio_start, self.codebook_size)
        wrong = np.flatnonzero(slots != np.arange(len(slots)) % self.slots)
        if len(wrong):
            position, slot = positions[wrong[0]], wrong[0] % self.slots
            first = self._slot_starts()[slot]
            raise DataError(
                f"Id {ids[position]} at position {position} should be a code of slot {slot} ({first} to "
                f"{first + self.codebook_size - 1}). Check the token layout, or cut the sequence before that frame."
            )
        if extra := len(codes) % self.slots:
            raise DataError(f"The last frame has {extra} of its {self.slots} ids. Remove them.")
        return codes.astype(code_type(self.codebook_size)).reshape(-1, self.slots)

    def ids_to_text(self, ids: ArrayLike) -> list[int]:
        """The text ids in a sequence, without its markers, audio and padding."""
        ids = _sequence(ids)
        return ids[(ids >= 0) & self._is_text(ids)].tolist()

    def check_text(self, text_ids: Sequence[int]) -> None:
        """Refuse text ids that could not be told from markers or audio afterwards."""
        ids = _sequence(text_ids)
        wrong = ids[(ids < 0) | ~self._is_text(ids)]
        if len(wrong):
            raise DataError(
                f"Text id {wrong[0]} is not a text id of this layout, which has markers at {self.begin_of_text}, "
                f"at {self.end_of_text} and from {self.text_size} up. Use the layout that follows the tokenizer."
            )

    def _is_text(self, ids: np.ndarray) -> np.ndarray:
        return (ids < self.text_size) & (ids != self.begin_of_text) & (ids != self.end_of_text)

    def _slot_starts(self) -> np.ndarray:
        return self.audio_start + self.codebook_size * np.arange(self.slots, dtype=np.int64)


#: The ids of canopyai/Orpheus-TTS: audio from 128266 to 156937, padding 128263.
ORPHEUS = TokenLayout()


def code_type(codebook_size: int) -> type[np.signedinteger]:
    """The data type of raw codes: int16, unless the codebook is too large for that."""
    return np.int16 if codebook_size <= 2**15 else np.int32


def _sequence(ids: ArrayLike) -> np.ndarray:
    ids = np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(f"Expected one sequence of integer ids, got {ids.dtype} {ids.shape}.")
    return ids.astype(np.int64)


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


class AnswerLogitsProcessor(SpeechLogitsProcessor):
    """The same for an answer of interleaved text and audio: between frames come text, another frame or the end."""

    def __init__(self, layout: TokenLayout) -> None:
        super().__init__(layout)
        self._successors = {layout.end_of_ai: layout.pad, layout.pad: layout.pad}

    def _choices_after(self, last: int) -> list[slice]:
        layout = self._layout
        next_slot = (last - layout.audio_start) // layout.codebook_size + 1
        if 0 < next_slot < layout.slots:
            return [self._slot(next_slot)]
        return [slice(layout.text_size), self._slot(0), slice(layout.end_of_ai, layout.end_of_ai + 1)]
