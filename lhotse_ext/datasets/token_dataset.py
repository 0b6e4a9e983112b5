"""What the datasets for language models share: one layout of ids for text and codes, and padded or packed rows."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from lhotse.cut import Cut, MixedCut
from lhotse.utils import fastcopy

from lhotse_ext.datasets.batching import IGNORED, CutDataset, length_mask, pad
from lhotse_ext.datasets.codes import (
    USUAL_CODECS,
    LayoutChoice,
    codec_of,
    fits,
    is_orpheus_codec,
    layout_of,
)
from lhotse_ext.datasets.interleaving import without_repeats
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.fields import check_usable, count_frames
from lhotse_ext.models.text_tokenizer import TextTokenizer
from lhotse_ext.store.fields import load_field
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.tokens import ORPHEUS, TokenLayout

_LLAMA_3_MARKERS = {"<|begin_of_text|>": ORPHEUS.begin_of_text, "<|eot_id|>": ORPHEUS.end_of_text}

_log = logging.getLogger(__name__)


class SequenceDataset(CutDataset):
    """A dataset whose rows are ids, and whose cuts can tell a sampler how many."""

    _warned_of_num_tokens = False

    def _with_num_tokens(self, cut: Cut, length_of: Callable[[Cut], int]) -> Cut:
        try:
            length = length_of(cut)
        except DataError:  # It stays in the CutSet, so that ``problems`` names it.
            length = 0
        if isinstance(cut, MixedCut):  # Lhotse keeps a mix's values on one of its tracks.
            cut = copy.deepcopy(cut)
            cut.num_tokens = length
            return cut
        return fastcopy(cut, custom={**(cut.custom or {}), "num_tokens": length})

    def _warn_if_miscounted(self, cut: Cut, length: int) -> None:
        stored = getattr(cut, "num_tokens", None)
        if stored not in (None, length) and not self._warned_of_num_tokens:
            self._warned_of_num_tokens = True
            _log.warning(
                f"Cut {cut.id!r} has num_tokens {stored}, but its sequence has {length} ids, so a sampler's max_tokens "
                "counts wrongly. Run prepare.py, or with_num_tokens, again with the present tokenizer and options."
            )


class TokenDataset(SequenceDataset):
    """A dataset whose rows are the ids of text and of a codec's codes.

    The layout is fixed once, by the first cut with codes or by the first look at :attr:`layout`. A cut whose codes
    do not fit it is then named and left out, so an id never changes its meaning.

    :ivar codec: the provenance of the first codes that fitted, which says how to decode them. None until then.
    """

    def __init__(self, tokenizer: Any, layout: LayoutChoice, field: str, packed: bool) -> None:
        if not isinstance(layout, TokenLayout) and layout not in (None, "orpheus", "after_tokenizer"):
            raise ConfigError(f'layout must be "orpheus", "after_tokenizer" or a TokenLayout, not {layout!r}.')
        if layout == "after_tokenizer" and tokenizer is None:
            raise ConfigError('The layout "after_tokenizer" needs a tokenizer. Or pass TokenLayout.after(size).')
        self.tokenizer = None if tokenizer is None else TextTokenizer(tokenizer)
        self.field = field
        self.packed = packed
        self.codec: Provenance | None = None
        self._layout_name = None if isinstance(layout, TokenLayout) else layout
        self._layout = layout if isinstance(layout, TokenLayout) else None
        self._warned_of_tokenizer = False
        if self._layout is None and field in USUAL_CODECS:
            self._choose_layout(USUAL_CODECS[field])  # This warns of a wrong tokenizer before any work.

    @property
    def layout(self) -> TokenLayout:
        """Where text, markers and codes lie in the vocabulary.

        Before the dataset has seen a cut, this assumes the default model of the field ``snac`` or ``mimi``. For other
        codes, call :meth:`layout_for` first.
        """
        if self._layout is None:
            if self.field not in USUAL_CODECS:
                raise ConfigError(
                    f"The layout depends on the codes in the field {self.field!r}, and the dataset has seen none yet. "
                    "Call dataset.layout_for(cuts) first, or pass a TokenLayout."
                )
            self._layout = self._choose_layout(USUAL_CODECS[self.field])
        return self._layout

    @layout.setter
    def layout(self, layout: TokenLayout) -> None:
        self._layout = layout

    def layout_for(self, cuts: Iterable[Cut]) -> TokenLayout:
        """Fix :attr:`layout` and :attr:`codec` by the first of ``cuts`` that has usable codes, and give the layout.

        :raises DataError: none has.
        """
        reason = None
        for cut in cuts:
            try:
                self._check_codes(cut)
            except DataError as error:
                reason = reason or str(error)
            else:
                return self.layout
        raise DataError(f"No cut has usable codes in the field {self.field!r}. {reason or 'There are no cuts.'}")

    def _choose_layout(self, codec: Provenance) -> TokenLayout:
        if self.tokenizer is None:
            return layout_of(codec)
        # No model knows another codec's codes by Orpheus's ids, so by default they follow the tokenizer.
        name = self._layout_name or ("orpheus" if is_orpheus_codec(codec) else "after_tokenizer")
        if name == "after_tokenizer":
            return layout_of(codec, self.tokenizer.vocab_size)
        is_llama_3 = all(self.tokenizer.id_of(token) == number for token, number in _LLAMA_3_MARKERS.items())
        if not is_llama_3 and not self._warned_of_tokenizer:
            self._warned_of_tokenizer = True
            _log.warning(
                f"The tokenizer {self.tokenizer.name!r} ({self.tokenizer.vocab_size:,} ids) does not fit Orpheus's "
                'ids, which follow Llama 3\'s vocabulary. To train another model, choose the layout "after_tokenizer".'
            )
        return layout_of(codec)

    def _check_codes(self, cut: Cut) -> None:
        """Refuse codes that have an error, or that do not fit the layout. The first codes fix the layout."""
        codec = codec_of(cut, self.field, self._layout.codebook_size if self._layout else None)
        check_usable(cut, self.field)
        if self._layout is None:
            self._layout = self._choose_layout(codec)
        if codec.weights or fits(self._layout, codec):  # Codes of no known model are simply the ones that do not fit.
            self.models.check(cut, self.field)
        if not fits(self._layout, codec):
            known_as = ", as the 24 kHz SNAC model gives" if self._layout.slots == ORPHEUS.slots else ""
            raise DataError(
                f"The codes have {codec.slots} slots of {codec.codebook_size} values, but the token layout is for "
                f"{self._layout.slots} slots of {self._layout.codebook_size}{known_as}. Extract all cuts with one "
                "model, and call dataset.layout_for(cuts) before using the layout."
            )
        self.codec = self.codec or codec

    def _count_audio_ids(self, cut: Cut, remove_repeated_frames: bool) -> int:
        """How many ids the cut's codes become. The codes are read only if repeated frames are removed."""
        if remove_repeated_frames:
            return without_repeats(load_field(cut, self.field))[0].size
        return count_frames(cut, self.field) * self.layout.slots

    def _model_inputs(self, input_ids: Sequence[Sequence[int]], labels: Sequence[Sequence[int]]) -> dict[str, Any]:
        if self.packed:
            return pack_sequences(input_ids, labels)
        return pad_sequences(input_ids, labels, self.layout.pad)


def pad_sequences(input_ids: Sequence[Sequence[int]], labels: Sequence[Sequence[int]], pad_id: int) -> dict[str, Any]:
    """``input_ids``, ``labels`` and ``attention_mask``, each int64 ``(sequences, longest)`` and padded at the end."""
    padded, lengths = pad(input_ids, pad_id)
    mask = length_mask(lengths, padded.shape[1]).long()
    return {"input_ids": padded, "labels": pad(labels, IGNORED)[0], "attention_mask": mask}


def pack_sequences(input_ids: Sequence[Sequence[int]], labels: Sequence[Sequence[int]]) -> dict[str, Any]:
    """The sequences end to end, with the keys of transformers' ``DataCollatorWithFlattening``.

    ``input_ids``, ``labels`` and ``position_ids`` are int64 ``(1, total)``. ``cu_seq_lens_q`` and ``cu_seq_lens_k`` are
    the int32 cumulative lengths, from 0 to the total.
    """
    lengths = [len(ids) for ids in input_ids]
    boundaries = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32)
    positions = _joined([np.arange(length) for length in lengths])
    return {
        "input_ids": _joined(input_ids),
        # A label is predicted from the position before it, which for a sequence's first is in another sequence.
        "labels": _joined(labels).masked_fill(positions == 0, IGNORED),
        "position_ids": positions,
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
        # Given a cache or an attention mask, transformers silently lets the sequences attend to each other.
        "use_cache": False,
    }


def prepare_for_packing(model: Any) -> None:
    """Make a causal model of transformers quick on packed rows, and check that it keeps their sequences apart.

    The model's results do not change, also on padded batches and in ``generate``, and neither does what it saves.

    :raises ConfigError: what the model predicts for one sequence depends on another, or it is under ``DataParallel``.
    """
    from lhotse_ext.models.packed_attention import prepare

    sequences = [[4, 5, 6, 7], [1, 2, 3], [8, 9]]
    if hasattr(model, "projector") and hasattr(model, "language_model"):  # A projector mixes no places.
        model = model.language_model
    prepare(model, pack_sequences(sequences, sequences))


def _joined(sequences: Sequence[Any]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(sequences, dtype=np.int64))[None]
