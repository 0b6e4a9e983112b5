"""Instructions and conversations about a recording, for a language model that hears Whisper embeddings."""

import copy
import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.dataset import CutMix

from lhotse_ext.datasets.batching import IGNORED, check_duration, check_length
from lhotse_ext.datasets.hearing import Hearing, Row
from lhotse_ext.datasets.token_dataset import SequenceDataset
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.transcripts import conversation, optional_transcript
from lhotse_ext.models.chat_template import ChatTemplate, ChatTokens
from lhotse_ext.text.conversations import Messages, exchange


class SpeechChatDataset(SequenceDataset):
    """Turns cuts with ``messages`` into what a :class:`SpeechLanguageModel` takes.

    - ``input_ids``, ``(cuts, longest)``: the conversation in the tokenizer's own chat template. The recording has a run
      of places where ``<audio>`` stands, or else at the start of the user's first turn.
    - ``labels``, the same ids, unshifted, for the assistant's turns and the token that ends each, and otherwise -100.
    - ``attention_mask``, with 0 for the padding.
    - ``audio_mask``, booleans that are true at the recordings' places.
    - ``audio_features``, float32 ``(places, stack * width)``: what belongs there, row after row.

    A message that spells a special token stays text. If the template ends an answer with no token at all, the
    tokenizer's end token follows the last.

    :param tokenizer: a hub name, a folder or a tokenizer of transformers.
    :param stack: how many frames make one place. Whisper has 50 a second. Zeros fill up a recording's last place.
    :param whisper: a ``WhisperExtractor`` that computes the embeddings for each batch. Without one, the field
        ``whisper`` is read.
    :param cut_transforms: Lhotse's augmentations, such as ``PerturbSpeed`` and ``CutMix``, which need ``whisper``. They
        get one cut at a time. Their draws follow from ``seed``, :meth:`set_epoch` and the cut, and so survive a resume;
        only a room that Lhotse simulates does not. Noise is resampled to each cut's rate.
    :param system: the system message of the conversations that have none.
    :param instruction: what is asked about a cut without messages, such as ``"Transcribe this."``. Its transcript is
        the answer.
    :param max_duration: in seconds. A longer cut is named and left out.
    :param max_length: the most ids in a row, before augmentation. A longer one is named and left out, never cut short.
    :param packed: join the rows into one, as :class:`OrpheusDataset` does.
    """

    def __init__(
        self,
        tokenizer: Any,
        stack: int = 4,
        *,
        whisper: Any = None,
        cut_transforms: Sequence[Callable[[CutSet], CutSet]] = (),
        system: str | None = None,
        instruction: str | None = None,
        max_duration: float | None = None,
        max_length: int | None = None,
        packed: bool = False,
        seed: int = 0,
    ) -> None:
        self.hearing = Hearing(whisper, stack)
        if cut_transforms and whisper is None:
            raise ConfigError(
                "Stored embeddings cannot be augmented. Pass whisper=, or in a recipe set store_embeddings=false."
            )
        if unfit := [type(each).__name__ for each in cut_transforms if isinstance(each, torch.nn.Module)]:
            raise ConfigError(f"{unfit[0]} changes features, and not cuts. Remove it from cut_transforms.")
        self.template = ChatTemplate(tokenizer)
        self._noises: dict[tuple[int, int], CutSet] = {}
        self.cut_transforms, self.seed = list(cut_transforms), seed
        self.system, self.instruction = system, instruction
        self.max_duration, self.max_length, self.packed = max_duration, max_length, packed

    def with_num_tokens(self, cut: Cut) -> Cut:
        """A copy of ``cut`` whose ``num_tokens`` is its row's length before augmentation, for ``max_tokens``.

        Use it as ``cuts.map(dataset.with_num_tokens)``. A cut that cannot be used counts 0.
        """
        return self._with_num_tokens(cut, self._length)

    def generation_inputs(self, cuts: Iterable[Cut]) -> dict[str, Any]:
        """The arguments with which :meth:`SpeechLanguageModel.generate` answers the user's last turn of each cut.

        Add ``max_new_tokens``, and read each row of the result with :meth:`decode`. An answer that the cut has to
        that turn is not shown to the model.

        :raises DataError: a cut cannot be used.
        """
        cuts, rows = list(cuts), []
        for cut in cuts:
            try:
                rows.append(_row(self.template.prompt(self._messages(cut, needs_answer=False))))
            except DataError as error:
                raise DataError(f"Cut {cut.id!r}: {error}") from error
        ends = self.template.end_ids
        return self.hearing.prompts(rows, cuts, self.template.filler) | {"eos_token_id": ends, "pad_token_id": ends[0]}

    def decode(self, ids: Iterable[int]) -> tuple[str, bool]:
        """The text of a generated answer, and whether the model has ended it."""
        ids = list(map(int, ids))
        length = next((index for index, each in enumerate(ids) if each in self.template.end_ids), len(ids))
        return self.template.tokenizer.decode(ids[:length], skip_special_tokens=True).strip(), length < len(ids)

    def expected_answer(self, cut: Cut) -> str | None:
        """The answer that the cut has to the user's last turn, if any."""
        last = self._messages(cut, needs_answer=False)[-1]
        return last["content"] if last["role"] == "assistant" else None

    def _messages(self, cut: Cut, needs_answer: bool = True) -> Messages:
        text, messages = optional_transcript(cut), conversation(cut, needs_answer)
        if messages is None and self.instruction is not None and (text or not needs_answer):
            messages = exchange(self.instruction, text)
        if messages is None:
            raise DataError(
                "The cut has no messages. Prepare it from rows with messages, or with an instruction and an "
                'answer. For a transcript to be the answer, set instruction, as in instruction="Transcribe this."'
            )
        if self.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        return messages

    def _length(self, cut: Cut) -> int:
        return len(self.template.encode(self._messages(cut)).ids) + self.hearing.count_places(cut)

    def _check(self, cut: Cut) -> None:
        self.hearing.check(cut, self.models)
        check_length(self._length(cut), self.max_length, "conversation")
        check_duration(cut.duration, self.max_duration)

    def _load(self, cut: Cut) -> tuple[Row, np.ndarray]:
        row = _row(self.template.encode(self._messages(cut)))
        self._warn_if_miscounted(cut, len(row.ids) + self.hearing.count_places(cut))
        return row, self.hearing.load(self._augmented(cut))

    def _augmented(self, cut: Cut) -> Cut:
        seeds = self._generator(self.seed, cut.id).integers(2**63, size=len(self.cut_transforms)).tolist()
        for transform, seed in zip(self.cut_transforms, seeds, strict=True):
            if isinstance(transform, CutMix):
                transform = self._mixing_at(cut.sampling_rate, transform)
            for name in {"random", "rng"} & set(getattr(transform, "__dict__", ())):  # Where Lhotse's keep theirs.
                setattr(transform, name, random.Random(seed))
            try:
                results = list(transform(CutSet([cut])))
            except AssertionError as error:  # That is how Lhotse refuses a cut.
                raise DataError(f"{type(transform).__name__} cannot be applied to the cut: {error}") from error
            if len(results) != 1:
                raise ConfigError(f"{transform!r:.80} made {len(results)} cuts of one. Remove it from cut_transforms.")
            (cut,) = results
        return cut

    def _mixing_at(self, rate: int, transform: CutMix) -> CutMix:
        """A copy whose noise has this sampling rate. Lhotse mixes no other."""
        key, mixing = (self.cut_transforms.index(transform), rate), copy.copy(transform)
        if key not in self._noises:
            noise = transform.cuts
            resampled = noise.map(partial(_at_rate, rate))
            self._noises[key] = resampled if noise.is_lazy else resampled.to_eager()
        mixing.cuts = self._noises[key]
        return mixing

    def _collate(self, items: list[tuple[Row, np.ndarray]]) -> dict[str, Any]:
        rows, loaded = zip(*items, strict=True)
        return self.hearing.batch(rows, loaded, self.template.filler, self.packed)


def _at_rate(rate: int, cut: Cut) -> Cut:
    return cut if cut.sampling_rate == rate else cut.resample(rate)


def _row(tokens: ChatTokens) -> Row:
    labels = [each if is_label else IGNORED for each, is_label in zip(tokens.ids, tokens.answered, strict=True)]
    return Row(tokens.ids, labels, tokens.before_audio)
