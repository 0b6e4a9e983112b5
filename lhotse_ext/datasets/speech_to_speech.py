"""Spoken questions as Whisper embeddings, and their answers as text and audio in one sequence."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from lhotse.cut import Cut

from lhotse_ext.datasets import interleaving
from lhotse_ext.datasets.batching import IGNORED, check_duration, check_length, pad
from lhotse_ext.datasets.codes import DEFAULT_FIELD, LayoutChoice
from lhotse_ext.datasets.hearing import Hearing, Row
from lhotse_ext.datasets.token_dataset import TokenDataset
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.fields import load_usable
from lhotse_ext.faults.transcripts import optional_transcript
from lhotse_ext.text.tokens import AnswerLogitsProcessor

_ANSWER_MARKERS = 2  # Start and end of AI.
_QUESTION_MARKERS = 2  # Start and end of human.


class _Pair(NamedTuple):
    question: np.ndarray  # Embeddings, or the audio to compute them from.
    text_tokens: list[int]
    codes: np.ndarray
    input_ids: list[int]


class SpeechToSpeechDataset(TokenDataset):
    """Turns the ``(questions, answers)`` of a ``CutPairsSampler`` into a batch.

    - ``whisper_features``, float32 ``(pairs, time, width)``, padded with 0, and ``whisper_lens``.
    - ``input_ids``, ``(pairs, longest)``: start of AI, text and audio interleaved, and end of AI.
    - ``labels``, the same ids, unshifted, with -100 for the padding, and ``attention_mask``, with 0 for it.
    - ``text_tokens``, ``(pairs, tokens)``: the answer's text alone, padded with -1, and ``text_lens``.
    - ``snac_codes``, ``(pairs, frames, slots)``: its raw codes alone, padded with -1, and ``snac_lens``.

    :param tokenizer: a hub name, a ``tokenizer.json`` or its folder, or a tokenizer of transformers. Without one,
        the answers' stored ``text_tokens`` are used.
    :param layout: ``"orpheus"``, ``"after_tokenizer"`` for any other language model, or a :class:`TokenLayout`.
        The default is that of :class:`OrpheusDataset`.
    :param whisper: a ``WhisperExtractor`` that computes the embeddings on the fly. Without one, the questions'
        field ``whisper`` is read.
    :param whisper_width: the width that the model takes. A question with a field of another is named and left out.
    :param ratio: for answers without word times, this many text tokens alternate with this many frames.
    :param use_alignments: interleave word by word where an answer has word times.
    :param remove_repeated_frames: drop each frame whose slot 0 repeats the one before. That loses audio.
    :param max_question_duration: in seconds. A longer question is named and left out.
    :param max_length: the most ids in a row. A longer answer is named and left out, never cut short.
    :param field: the answers' field of codes. The last two keys above are named after it.
    :param packed: join the answers into one row, as :class:`OrpheusDataset` does. The other keys keep a row for each
        pair, in the same order.
    :param stack: give what a :class:`SpeechLanguageModel` takes instead, with the keys of :class:`SpeechChatDataset`.
        A row is then start of human, a place for every ``stack`` frames of the question, end of human, and the answer,
        which alone is labelled.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        layout: LayoutChoice = None,
        whisper: Any = None,
        whisper_width: int | None = None,
        ratio: tuple[int, int] = (1, 2),
        use_alignments: bool = True,
        remove_repeated_frames: bool = False,
        max_question_duration: float | None = None,
        max_length: int | None = None,
        field: str = DEFAULT_FIELD,
        packed: bool = False,
        stack: int | None = None,
    ) -> None:
        if np.shape(ratio) != (2,) or not all(isinstance(each, int) and each > 0 for each in ratio):
            raise ConfigError(f"ratio must be two positive whole numbers, text tokens and frames, not {ratio!r}.")
        self.hearing = Hearing(whisper, 1 if stack is None else stack)
        super().__init__(tokenizer, layout, field, packed)
        self.stack = stack
        self.whisper_width = whisper_width
        self.ratio = ratio
        self.use_alignments = use_alignments
        self.remove_repeated_frames = remove_repeated_frames
        self.max_question_duration = max_question_duration
        self.max_length = max_length

    @property
    def whisper(self) -> Any:
        return self.hearing.whisper

    def separate(self, ids: Any, *, drop_unfinished: bool = False) -> tuple[list[int], np.ndarray]:
        """The text ids and the ``(frames, slots)`` codes in a row of ``input_ids``, or in a model's output.

        :param drop_unfinished: leave out an incomplete last frame, as a model leaves when it reaches its token limit.
        """
        return self.layout.ids_to_text(ids), self.layout.ids_to_codes(ids, drop_unfinished=drop_unfinished)

    def with_text_tokens(self, answer: Cut) -> Cut:
        """A copy of ``answer`` that stores its tokens, so that training and export need no tokenizer.

        Use it after aligning, as ``answers.map(dataset.with_text_tokens)``.
        """
        if self.tokenizer is None:
            raise ConfigError("Storing text tokens needs a tokenizer. Pass one to SpeechToSpeechDataset.")
        return interleaving.with_text_tokens(answer, self.tokenizer)

    def with_num_tokens(self, answer: Cut, question: Cut | None = None) -> Cut:
        """A copy of ``answer`` whose ``num_tokens`` is its row's length, for a sampler's ``max_target_tokens``.

        Use it as ``answers.map(dataset.with_num_tokens)``. With ``stack`` a row also holds the ``question``, so pass
        that too. An answer that cannot be used counts 0.
        """
        if self.stack and question is None:
            raise ConfigError("With stack, a row holds the question too. Call with_num_tokens(answer, question).")
        asked = self._count_asked(question)
        counted = self._with_num_tokens(answer, lambda cut: asked + self._length(cut, self.remove_repeated_frames))
        if asked or counted.has_custom("question_tokens"):  # A dataset without stack can then tell that it is right.
            counted.question_tokens = asked
        return counted

    def generation_inputs(self, questions: Iterable[Cut]) -> dict[str, Any]:
        """The arguments with which :meth:`SpeechLanguageModel.generate` answers each question. It needs ``stack``.

        They allow only text, whole frames and the end. Add ``max_new_tokens``, and read each row of the result with
        :meth:`separate`.

        :raises DataError: a question cannot be heard.
        """
        if not self.stack:
            raise ConfigError("Generating needs the model's stack. Pass it to SpeechToSpeechDataset.")
        questions, layout = list(questions), self.layout
        inputs = self.hearing.prompts([self._row([layout.start_of_ai])] * len(questions), questions, layout.pad)
        rules = {"logits_processor": [AnswerLogitsProcessor(layout)], "repetition_penalty": 1.0}
        return inputs | rules | {"eos_token_id": layout.end_of_ai, "pad_token_id": layout.pad}

    def _count_asked(self, question: Cut) -> int:
        """How much of a row the question takes."""
        return self.hearing.count_places(question) + _QUESTION_MARKERS if self.stack else 0

    def _row(self, answer: list[int]) -> Row:
        ids = [self.layout.start_of_human, self.layout.end_of_human, *answer]
        return Row(ids, [IGNORED] * (_QUESTION_MARKERS + 1) + answer[1:], before_audio=1)

    def _examples(self, cuts: Any) -> Iterator[tuple[str, tuple[Any, ...]]]:
        for cut_id, pair in super()._examples(cuts):
            if len(pair) != 2 or pair[1].id != cut_id:
                raise ConfigError(
                    f"Question {cut_id!r} came without its answer. Index this dataset by (questions, answers) "
                    "with the same ids in the same order, as CutPairsSampler gives them."
                )
            yield cut_id, pair

    def _check(self, question: Cut, answer: Cut) -> None:
        self.hearing.check(question, self.models, self.whisper_width)
        optional_transcript(question)
        check_duration(question.duration, self.max_question_duration)
        asked = self._count_asked(question)
        longest = asked + self._length(answer, remove_repeated_frames=False)
        if self.use_alignments:
            interleaving.check_word_times(answer)
        # Counting repeated frames means reading the codes, so it is done only where it could change the answer.
        if self.max_length is not None and longest > self.max_length:
            length = asked + self._length(answer, self.remove_repeated_frames)
            check_length(length, self.max_length, "pair" if self.stack else "answer")

    def _length(self, answer: Cut, remove_repeated_frames: bool) -> int:
        self._check_codes(answer)
        optional_transcript(answer)
        tokens = self._text_tokens(answer).ids
        self.layout.check_text(tokens)
        return len(tokens) + self._count_audio_ids(answer, remove_repeated_frames) + _ANSWER_MARKERS

    def _words(self, answer: Cut) -> list[interleaving.Word]:
        return interleaving.aligned_words(answer, self.field) if self.use_alignments else []

    def _text_tokens(self, answer: Cut) -> interleaving.TextTokens:
        tokens = interleaving.text_tokens(answer, self.tokenizer)
        if tokens is None or not tokens.ids:
            raise DataError("The answer has no text tokens. It needs a transcript, and the dataset a tokenizer.")
        return tokens

    def _load(self, question: Cut, answer: Cut) -> _Pair:
        tokens, by_word = self._text_tokens(answer)
        codes, words = load_usable(answer, self.field), self._words(answer)
        if self.remove_repeated_frames:
            codes, words = interleaving.without_repeats(codes, words)
        frames = self.layout.codes_to_ids(codes).reshape(codes.shape)
        if words:
            if by_word is None or [each for word in by_word for each in word] != tokens:
                by_word = interleaving.tokens_by_length(tokens, [word.word for word in words])
            ids = interleaving.by_words(by_word, words, frames)
        else:
            ids = interleaving.by_ratio(tokens, frames, self.ratio)
        asked = self._count_asked(question) or getattr(answer, "question_tokens", 0)
        self._warn_if_miscounted(answer, asked + len(ids) + _ANSWER_MARKERS)
        heard = self.hearing.load(question)
        return _Pair(heard, tokens, codes, [self.layout.start_of_ai, *ids, self.layout.end_of_ai])

    def _collate(self, items: list[_Pair]) -> dict[str, Any]:
        questions, tokens, codes, ids = zip(*items, strict=True)
        if self.stack:
            return self.hearing.batch(list(map(self._row, ids)), questions, self.layout.pad, self.packed)
        batch = self._model_inputs(ids, ids)
        batch["whisper_features"], batch["whisper_lens"] = pad(self.hearing.embed(questions), 0)
        batch["text_tokens"], batch["text_lens"] = pad(tokens)
        batch[f"{self.field}_codes"], batch[f"{self.field}_lens"] = pad(codes)
        return batch
