"""Text-to-speech sequences as Orpheus is trained on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lhotse.cut import Cut
from lhotse.utils import fastcopy

from lhotse_ext.datasets.batching import IGNORED, check_length
from lhotse_ext.datasets.codes import DEFAULT_FIELD, LayoutChoice
from lhotse_ext.datasets.interleaving import Word, aligned_words, check_word_times, without_repeats
from lhotse_ext.datasets.token_dataset import TokenDataset
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.fields import load_usable
from lhotse_ext.faults.transcripts import check_text, transcript
from lhotse_ext.models.text_tokenizer import TextTokenizer
from lhotse_ext.text.tokens import SpeechLogitsProcessor

#: Orpheus's own tokenizer, from a copy of the model that needs no login.
DEFAULT_TOKENIZER = "unsloth/orpheus-3b-0.1-ft"

_ANSWER_MARKERS = 4  # Start of AI, start of speech, end of speech and end of AI.


class OrpheusSequence(NamedTuple):
    """One cut's ids and unshifted labels, and its aligned words in frames of this sequence's audio."""

    input_ids: list[int]
    labels: list[int]
    words: list[Word]


class OrpheusDataset(TokenDataset):
    """Turns cuts with a transcript and a codec's codes into what ``model(**batch)`` takes in transformers.

    A batch has ``input_ids``, ``labels`` and ``attention_mask``, each int64 ``(cuts, longest)``. A row is::

        start of human, begin of text, TEXT, end of text, end of human,
        start of AI, start of speech, AUDIO, end of speech, end of AI

    and then padding, where the labels are -100. ``dataset.layout.ids_to_codes(row)`` gives the codes back.

    :param tokenizer: a hub name, a ``tokenizer.json`` or its folder, or a tokenizer of transformers.
    :param layout: ``"orpheus"``, ``"after_tokenizer"`` for any other language model, or a :class:`TokenLayout`.
        By default it is Orpheus's for the codes of SNAC at 24 kHz, and after the tokenizer for any others.
    :param speaker_prefix: write the text as ``speaker: transcript``.
    :param mask_prompt: learn only the answer: the labels are -100 up to and including end of human.
    :param remove_repeated_frames: drop each frame whose slot 0 repeats the one before, as Orpheus's own
        preparation does. That loses audio.
    :param max_length: the most ids in a row. A longer cut is named and left out, never cut short.
    :param field: the field that holds the codes.
    :param packed: join the batch's sequences into one row without padding, for a sampler's ``pack=True``. The batch
        then has ``position_ids``, cumulative lengths and ``use_cache=False`` in place of ``attention_mask``.
    """

    tokenizer: TextTokenizer

    def __init__(
        self,
        tokenizer: Any = DEFAULT_TOKENIZER,
        *,
        layout: LayoutChoice = None,
        speaker_prefix: bool = False,
        mask_prompt: bool = False,
        remove_repeated_frames: bool = False,
        max_length: int | None = None,
        field: str = DEFAULT_FIELD,
        packed: bool = False,
    ) -> None:
        if tokenizer is None:
            raise ConfigError("OrpheusDataset needs a tokenizer. Pass a hub name, a tokenizer.json or its folder.")
        super().__init__(tokenizer, layout, field, packed)
        self.speaker_prefix = speaker_prefix
        self.mask_prompt = mask_prompt
        self.remove_repeated_frames = remove_repeated_frames
        self.max_length = max_length

    def sequence(self, cut: Cut) -> OrpheusSequence:
        """One cut's row, without padding.

        :raises DataError: the cut cannot be used.
        """
        self._check(cut)
        return self._sequence(cut, aligned_words(cut, self.field))

    def with_num_tokens(self, cut: Cut) -> Cut:
        """A copy of ``cut`` whose ``num_tokens`` is its row's length, for a sampler's ``max_tokens``.

        Use it as ``cuts.map(dataset.with_num_tokens)``. A cut that cannot be used counts 0.
        """
        try:
            length = self._length(cut, self.remove_repeated_frames)
        except DataError:  # It stays in the CutSet, so that ``problems`` names it.
            length = 0
        return fastcopy(cut, custom={**(cut.custom or {}), "num_tokens": length})

    def prompt(self, text: str, speaker: str | None = None) -> list[int]:
        """The ids from which a trained model says ``text``: a training row up to and including start of speech.

        :param speaker: goes in front of the text, as ``speaker_prefix`` puts it there in training.
        """
        if self.speaker_prefix and not speaker:
            raise ConfigError("This dataset's texts start with their speaker, so a prompt needs one. Pass speaker=.")
        return [*self._human_turn(check_text(text).strip(), speaker), *self._answer_start()]

    def generation_inputs(
        self,
        texts: str | Sequence[str],
        speaker: str | Sequence[str | None] | None = None,
        device: str | torch.device = "cpu",
    ) -> dict[str, Any]:
        """The arguments with which transformers' ``model.generate`` says each of ``texts``.

        They are the prompts, padded on the left, their mask, a :class:`SpeechLogitsProcessor`, and the ids that end
        and pad a row. Add ``max_new_tokens``, and read each row of the result with
        ``dataset.layout.ids_to_codes(row, drop_unfinished=True)``.

        :param speaker: one for all texts, or one for each.
        """
        texts = [texts] if isinstance(texts, str) else texts
        speakers = [speaker] * len(texts) if isinstance(speaker, str | None) else speaker
        if len(speakers) != len(texts):
            raise ConfigError(f"There are {len(texts)} texts and {len(speakers)} speakers. Pass one, or one for each.")
        prompts = list(map(self.prompt, texts, speakers))
        if not prompts:
            raise ConfigError("There are no texts to say. Pass at least one.")
        longest, layout = max(map(len, prompts)), self.layout
        input_ids = torch.tensor([[layout.pad] * (longest - len(ids)) + ids for ids in prompts], device=device)
        return {
            "input_ids": input_ids,
            "attention_mask": (input_ids != layout.pad).long(),
            "logits_processor": [SpeechLogitsProcessor(layout)],
            "eos_token_id": layout.end_of_speech,
            "pad_token_id": layout.pad,
        }

    def _human_turn(self, text: str, speaker: str | None) -> list[int]:
        layout = self.layout
        ids, _ = self.tokenizer.encode(check_text(f"{speaker}: {text}") if speaker else text)
        layout.check_text(ids)
        return [layout.start_of_human, layout.begin_of_text, *ids, layout.end_of_text, layout.end_of_human]

    def _answer_start(self) -> list[int]:
        return [self.layout.start_of_ai, self.layout.start_of_speech]

    def _human_turn_of(self, cut: Cut) -> list[int]:
        text = transcript(cut)
        if not self.speaker_prefix:
            return self._human_turn(text, None)
        speakers = {each.speaker for each in cut.supervisions}
        if len(speakers) != 1 or not all(speakers):
            raise DataError(
                f"A speaker prefix needs one speaker, but the cut has {sum(map(bool, speakers))}. "
                "Name it in every supervision, or turn the prefix off."
            )
        return self._human_turn(text, speakers.pop())

    def _length(self, cut: Cut, remove_repeated_frames: bool) -> int:
        self._check_codes(cut)
        return len(self._human_turn_of(cut)) + self._count_audio_ids(cut, remove_repeated_frames) + _ANSWER_MARKERS

    def _check(self, cut: Cut) -> None:
        longest = self._length(cut, remove_repeated_frames=False)
        check_word_times(cut)
        # Counting repeated frames means reading the codes, so it is done only where it could change the answer.
        if self.max_length is not None and longest > self.max_length:
            check_length(self._length(cut, self.remove_repeated_frames), self.max_length, "sequence")

    def _load(self, cut: Cut) -> OrpheusSequence:
        sequence = self._sequence(cut, words=[])  # A batch has none.
        self._warn_if_miscounted(cut, len(sequence.input_ids))
        return sequence

    def _sequence(self, cut: Cut, words: list[Word]) -> OrpheusSequence:
        human, layout = self._human_turn_of(cut), self.layout
        codes = load_usable(cut, self.field)
        if self.remove_repeated_frames:
            codes, words = without_repeats(codes, words)
        answer = [*self._answer_start(), *layout.codes_to_ids(codes).tolist(), layout.end_of_speech, layout.end_of_ai]
        labels = ([IGNORED] * len(human) if self.mask_prompt else human) + answer
        return OrpheusSequence(human + answer, labels, words)

    def _collate(self, items: list[OrpheusSequence]) -> dict[str, Any]:
        return self._model_inputs([item.input_ids for item in items], [item.labels for item in items])
