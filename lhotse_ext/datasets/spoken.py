"""A cut's transcript as a language model sees it: its text tokens, and its words in frames of its codes."""

from typing import NamedTuple

from lhotse.cut import Cut
from lhotse.supervision import AlignmentItem
from lhotse.utils import fastcopy

from lhotse_ext.datasets.interleaving import Word, tokens_by_word
from lhotse_ext.datasets.requirements import transcript
from lhotse_ext.errors import DataError
from lhotse_ext.models.text_tokenizer import TextTokenizer
from lhotse_ext.store.fields import spanned_frames, true_frame_shift


class TextTokens(NamedTuple):
    """A transcript's ids, and the same ids for each aligned word if that is known."""

    ids: list[int]
    by_word: list[list[int]] | None


def aligned_words(cut: Cut, field: str) -> list[Word]:
    """The cut's words in frames of ``field``. The list is empty unless every transcript of the cut is aligned."""
    shift = true_frame_shift(cut, field)
    origin = cut.custom[field].start + spanned_frames(cut, field).start * shift  # When the cut's first frame starts.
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
    if tokenizer is not None:
        return _tokenized(cut, tokenizer)
    stored = cut.custom or {}
    if stored.get("text_tokens") is None:
        return None
    if "tokenized_text" in stored and stored["tokenized_text"] != transcript(cut):
        raise DataError("The text tokens are stale: the transcript changed after they were stored. Store them again.")
    by_word = stored.get("word_tokens")
    if not by_word or len(by_word) != len(_word_items(cut)):
        by_word = None
    return TextTokens(list(stored["text_tokens"]), by_word)


def with_text_tokens(cut: Cut, tokenizer: TextTokenizer) -> Cut:
    """A copy of ``cut`` that stores its transcript's tokens. A cut with no usable transcript stays as it is."""
    try:
        text, tokens = transcript(cut), _tokenized(cut, tokenizer)
    except DataError:  # The datasets name it, with the same error, before training.
        return cut
    stored = {"text_tokens": tokens.ids, "word_tokens": tokens.by_word, "tokenized_text": text}
    return fastcopy(cut, custom={**(cut.custom or {}), **stored})


def _tokenized(cut: Cut, tokenizer: TextTokenizer) -> TextTokens:
    text, words = transcript(cut), [item.symbol for item in _word_items(cut)]
    ids, ends = tokenizer.encode(text)
    return TextTokens(ids, tokens_by_word(text, ids, ends, words) if words else None)


def _word_items(cut: Cut) -> list[AlignmentItem]:
    """Lhotse's items for the cut's words. The list is empty unless every transcript of the cut is aligned."""
    items = []
    for supervision in sorted(cut.supervisions, key=lambda each: each.start):
        words = (supervision.alignment or {}).get("word", [])
        if (supervision.text or "").strip() and not words:
            return []
        items += words
    return items
