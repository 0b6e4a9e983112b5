"""Text-to-speech sequences as Orpheus is trained on them."""

import logging
from typing import Any, NamedTuple

from lhotse.cut import Cut
from lhotse.utils import fastcopy

from lhotse_ext.datasets.batching import IGNORED, CutDataset
from lhotse_ext.datasets.interleaving import Word, without_repeats
from lhotse_ext.datasets.mixed_weights import MixedWeights
from lhotse_ext.datasets.requirements import check_length, transcript
from lhotse_ext.datasets.spoken import Layout, aligned_words, choose_layout, count_frames, pad_sequences
from lhotse_ext.errors import DataError
from lhotse_ext.models.text_tokenizer import TextTokenizer
from lhotse_ext.store.fields import load_field

#: Orpheus's own tokenizer, from a copy of the model that needs no login.
DEFAULT_TOKENIZER = "unsloth/orpheus-3b-0.1-ft"

_log = logging.getLogger(__name__)


class OrpheusSequence(NamedTuple):
    """One cut's ids and unshifted labels, and its aligned words in frames of this sequence's audio."""

    input_ids: list[int]
    labels: list[int]
    words: list[Word]


class OrpheusDataset(CutDataset):
    """Turns cuts with a transcript and the field ``snac`` into what ``model(**batch)`` takes in transformers.

    A batch has ``input_ids``, ``labels`` and ``attention_mask``, each int64 ``(cuts, longest)``. A row is::

        start of human, begin of text, TEXT, end of text, end of human,
        start of AI, start of speech, AUDIO, end of speech, end of AI

    and then padding, where the labels are -100. ``dataset.layout.ids_to_codes(row)`` gives the codes back.

    :param tokenizer: a hub name, a ``tokenizer.json`` or its folder, or a tokenizer of transformers.
    :param layout: ``"orpheus"``, ``"after_tokenizer"`` for any other language model, or a :class:`TokenLayout`.
    :param speaker_prefix: write the text as ``speaker: transcript``.
    :param mask_prompt: learn only the answer: the labels are -100 up to and including end of human.
    :param remove_repeated_frames: drop each frame whose slot 0 repeats the one before, as Orpheus's own
        preparation does. That loses audio.
    :param max_length: the most ids in a row. A longer cut is named and left out, never cut short.
    """

    def __init__(
        self,
        tokenizer: Any = DEFAULT_TOKENIZER,
        *,
        layout: Layout = "orpheus",
        speaker_prefix: bool = False,
        mask_prompt: bool = False,
        remove_repeated_frames: bool = False,
        max_length: int | None = None,
    ) -> None:
        self.tokenizer = TextTokenizer(tokenizer)
        self.layout = choose_layout(layout, self.tokenizer)
        self.speaker_prefix = speaker_prefix
        self.mask_prompt = mask_prompt
        self.remove_repeated_frames = remove_repeated_frames
        self.max_length = max_length
        self._weights = MixedWeights()
        self._warned_of_num_tokens = False

    def sequence(self, cut: Cut) -> OrpheusSequence:
        """One cut's row, without padding.

        :raises DataError: the cut cannot be used.
        """
        self._check(cut)
        return self._sequence(cut)

    def with_num_tokens(self, cut: Cut) -> Cut:
        """A copy of ``cut`` whose ``num_tokens`` is its row's length, for a sampler's ``max_tokens``.

        Use it as ``cuts.map(dataset.with_num_tokens)``. A cut that cannot be used counts 0.
        """
        try:
            length = self._length(cut, self.remove_repeated_frames)
        except DataError:  # It stays in the CutSet, so that ``problems`` names it.
            length = 0
        return fastcopy(cut, custom={**(cut.custom or {}), "num_tokens": length})

    def _prompt(self, cut: Cut) -> list[int]:
        text, layout = transcript(cut), self.layout
        if self.speaker_prefix:
            speakers = {each.speaker for each in cut.supervisions}
            if len(speakers) != 1 or not all(speakers):
                raise DataError(
                    f"A speaker prefix needs one speaker, but the cut has {sum(map(bool, speakers))}. "
                    "Name it in every supervision, or turn the prefix off."
                )
            text = f"{speakers.pop()}: {text}"
        ids, _ = self.tokenizer.encode(text)
        layout.check_text(ids)
        return [layout.start_of_human, layout.begin_of_text, *ids, layout.end_of_text, layout.end_of_human]

    def _length(self, cut: Cut, remove_repeated_frames: bool) -> int:
        prompt, frames = self._prompt(cut), count_frames(cut, self.layout)
        if remove_repeated_frames:
            frames = len(without_repeats(load_field(cut, "snac"))[0])
        return len(prompt) + frames * self.layout.slots + 4

    def _check(self, cut: Cut) -> None:
        longest = self._length(cut, remove_repeated_frames=False)
        if self.max_length is not None and longest > self.max_length:  # Only then may the codes matter.
            check_length(self._length(cut, self.remove_repeated_frames), self.max_length, "sequence")
        self._weights.watch(cut, "snac")

    def _load(self, cut: Cut) -> OrpheusSequence:
        sequence = self._sequence(cut)
        length, stored = len(sequence.input_ids), cut.custom.get("num_tokens")
        if stored not in (None, length) and not self._warned_of_num_tokens:
            self._warned_of_num_tokens = True
            _log.warning(
                f"Cut {cut.id!r} has num_tokens {stored}, but its sequence has {length} ids, so a sampler's max_tokens "
                "counts wrongly. Run prepare.py, or with_num_tokens, again with the present tokenizer and options."
            )
        return sequence

    def _sequence(self, cut: Cut) -> OrpheusSequence:
        prompt, layout = self._prompt(cut), self.layout
        codes, words = load_field(cut, "snac"), aligned_words(cut)
        if self.remove_repeated_frames:
            codes, words = without_repeats(codes, words)
        audio = layout.codes_to_ids(codes).tolist()
        answer = [layout.start_of_ai, layout.start_of_speech, *audio, layout.end_of_speech, layout.end_of_ai]
        labels = ([IGNORED] * len(prompt) if self.mask_prompt else prompt) + answer
        return OrpheusSequence(prompt + answer, labels, words)

    def _collate(self, items: list[OrpheusSequence]) -> dict[str, Any]:
        return pad_sequences([item.input_ids for item in items], [item.labels for item in items], self.layout)
