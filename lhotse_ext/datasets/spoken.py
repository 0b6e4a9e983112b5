"""A spoken text as a language model sees it: its codes, its text tokens, its words, and the layout of their ids."""

import logging
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from lhotse.array import TemporalArray
from lhotse.cut import Cut, MixedCut
from lhotse.utils import fastcopy

from lhotse_ext.datasets.batching import IGNORED, length_mask, pad
from lhotse_ext.datasets.interleaving import Word, tokens_by_word
from lhotse_ext.datasets.requirements import transcript
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.models.text_tokenizer import TextTokenizer
from lhotse_ext.store.fields import check_field, spanned_frames, true_frame_shift
from lhotse_ext.text.tokens import ORPHEUS, TokenLayout

Layout = Literal["orpheus", "after_tokenizer"] | TokenLayout

_log = logging.getLogger(__name__)


class TextTokens(NamedTuple):
    """A transcript's ids, and the same ids for each aligned word if that is known."""

    ids: list[int]
    by_word: list[list[int]] | None


def choose_layout(layout: Layout, tokenizer: TextTokenizer | None) -> TokenLayout:
    """The layout of that name, with a warning if Orpheus's is used with a tokenizer other than Llama 3's."""
    if isinstance(layout, TokenLayout):
        return layout
    if layout == "after_tokenizer":
        if tokenizer is None:
            raise ConfigError('The layout "after_tokenizer" needs a tokenizer. Or pass TokenLayout.after(size).')
        return TokenLayout.after(tokenizer.vocab_size)
    if layout != "orpheus":
        raise ConfigError(f'layout must be "orpheus", "after_tokenizer" or a TokenLayout, not {layout!r}.')
    markers = {"<|begin_of_text|>": ORPHEUS.begin_of_text, "<|eot_id|>": ORPHEUS.end_of_text}
    if tokenizer and any(tokenizer.id_of(token) != number for token, number in markers.items()):
        _log.warning(
            f"The tokenizer {tokenizer.name!r} ({tokenizer.vocab_size:,} ids) does not fit Orpheus's ids, which "
            'follow Llama 3\'s vocabulary. To train another model, choose the layout "after_tokenizer".'
        )
    return ORPHEUS


def count_frames(cut: Cut, layout: TokenLayout) -> int:
    """The frames of the cut's SNAC codes, from its manifest.

    :raises DataError: the codes are missing or stale, or do not fit ``layout``.
    """
    if isinstance(cut, MixedCut):
        raise DataError("The cut was padded or mixed, and that has no codes. Do so before extraction, or not at all.")
    size = check_field(cut, "snac").get("codebook_size", layout.codebook_size)
    codes = cut.custom["snac"]
    if not isinstance(codes, TemporalArray) or list(codes.shape[1:]) != [layout.slots] or size != layout.codebook_size:
        raise DataError(
            f"The codes have shape {tuple(codes.shape)} and {size} values, but the token layout is for (frames, "
            f"{layout.slots}) and {layout.codebook_size}. Extract them with the 24 kHz SNAC model."
        )
    return len(range(codes.num_frames)[spanned_frames(cut, "snac")])


def aligned_words(cut: Cut) -> list[Word]:
    """The cut's words in frames of its codes. Empty unless every transcript of the cut is aligned."""
    shift = true_frame_shift(cut, "snac")
    origin = cut.custom["snac"].start + spanned_frames(cut, "snac").start * shift  # When the cut's first frame starts.
    words = []
    for item in _word_items(cut):
        start, end = (round((time - origin) / shift) for time in (item.start, item.end))
        if start == end and item.duration > 0:  # Shorter than a frame: it gets the one that holds its middle.
            start = max(0, int((item.start + item.duration / 2 - origin) / shift))
            end = start + 1
        words.append(Word(item.symbol, start, end))
    return words


def text_tokens(cut: Cut, tokenizer: TextTokenizer | None) -> TextTokens | None:
    """The transcript's tokens by ``tokenizer``, or without one those stored on the cut, if any."""
    words = [item.symbol for item in _word_items(cut)]
    if tokenizer is not None:
        text = transcript(cut)
        ids, ends = tokenizer.encode(text)
        return TextTokens(ids, tokens_by_word(text, ids, ends, words) if words else None)
    stored = cut.custom or {}
    if stored.get("text_tokens") is None:
        return None
    if "tokenized_text" in stored and stored["tokenized_text"] != transcript(cut):
        raise DataError("The text tokens are stale: the transcript changed after they were stored. Store them again.")
    by_word = stored.get("word_tokens")
    return TextTokens(list(stored["text_tokens"]), by_word if by_word and len(by_word) == len(words) else None)


def with_text_tokens(cut: Cut, tokenizer: TextTokenizer) -> Cut:
    """A copy of ``cut`` that stores its transcript's tokens. A cut with no usable transcript stays as it is."""
    try:
        text, tokens = transcript(cut), text_tokens(cut, tokenizer)
    except DataError:  # The datasets name it, with the same error, before training.
        return cut
    stored = dict(zip(("text_tokens", "word_tokens"), tokens or (), strict=True))
    return fastcopy(cut, custom={**(cut.custom or {}), **stored, "tokenized_text": text})


def pad_sequences(
    input_ids: Sequence[Sequence[int]], labels: Sequence[Sequence[int]], layout: TokenLayout
) -> dict[str, torch.Tensor]:
    """What a causal language model of transformers takes, each int64 ``(rows, longest)``, padded at the end."""
    padded, lengths = pad(input_ids, layout.pad)
    mask = length_mask(lengths, padded.shape[1]).long()
    return {"input_ids": padded, "labels": pad(labels, IGNORED)[0], "attention_mask": mask}


def _word_items(cut: Cut) -> list[Any]:
    """Lhotse's items for the cut's words. Empty unless every transcript of the cut is aligned."""
    items = []
    for supervision in sorted(cut.supervisions, key=lambda each: each.start):
        words = (supervision.alignment or {}).get("word", [])
        if (supervision.text or "").strip() and not words:
            return []
        items += words
    return items
