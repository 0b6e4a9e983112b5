"""Noticing a row whose transcript holds the delimiter, although the row has as many fields as it should.

In ``a1|Nobody had seen | the key.`` the end of the text has moved into the next column, whose own value the row
lacks. No one sign proves that, so the row is compared with the others.
"""

import re
import unicodedata
from collections import Counter

from lhotse_ext.corpora.tables.guessing import is_phrase, is_prose
from lhotse_ext.corpora.tables.rows import CorpusTable, Row
from lhotse_ext.errors import DataError
from lhotse_ext.text.transcripts import UNSPACED

_WORD = re.compile(rf"{UNSPACED.pattern}|(?:(?!{UNSPACED.pattern})[^\W\d_])+")
_ACCENT = re.compile("[\u0300-\u036f]")
_SHORT_FORM = re.compile(r"\b[A-Za-z]{1,4}\.")
_SHORT_FORM_OR_CAPITALS = re.compile(rf"{_SHORT_FORM.pattern}|\b[A-Z]{{2,}}\b")
_SENTENCE_ENDS = tuple(".?!。\uff1f\uff01")


class StrayDelimiterCheck:
    """Watches the delimiter after one column of text.

    :param versions: the columns that hold this text, as printed and as normalised.
    """

    def __init__(self, table: CorpusTable, column: int, versions: list[int]) -> None:
        self._table, self._column = table, column
        self._next_is_version = column + 1 in versions
        next_values = [cell for row in table.sample if (cell := row.cell(column + 1))]
        self._next_is_label = len(next_values) > 1 and not is_prose(next_values)
        self._uses = Counter(value.rstrip(".") for value in next_values)
        # A sign means nothing in a table where most rows show it.
        rows = table.sample[:: len(table.sample) // 200 + 1]
        signs = [self._signs(row) for row in rows if row.cell(column + 1)]
        self._telling = [2 * sum(shown) <= len(rows) for shown in zip(*signs, strict=True)] or [True] * 4

    def check(self, row: Row) -> None:
        """:raises DataError: if the next column seems to hold the rest of the text."""
        text, after = row.cell(self._column), row.cell(self._column + 1)
        if not text or not after or text == after:
            return
        is_odd = after.endswith(_SENTENCE_ENDS) or len(row.raw) > self._table.width or self._is_spaced(row)
        if not (is_odd or self._next_is_version):
            return  # Most rows end here, which saves splitting them into words.
        certain, *hints = (shown and telling for shown, telling in zip(self._signs(row), self._telling, strict=True))
        # A value that other rows have too, such as a speaker's name, belongs where it is.
        if (certain or sum(hints) > 1) and self._uses[after.rstrip(".")] < 2:
            raise DataError(
                f"the text seems to go on after a {self._table.delimiter!r}, with {after[:40]!r}. If it does, remove "
                "that character, or enclose the text in double quotes."
            )

    def _signs(self, row: Row) -> tuple[bool, bool, bool, bool]:
        """One sign that is enough by itself, and three hints of which it takes two."""
        text, after = row.cell(self._column), row.cell(self._column + 1)
        overflows = len(row.raw) > self._table.width
        if self._next_is_version:
            kept = _share_of_words_kept(text, after)
            is_unlike = kept is not None and kept < 0.5
            differs = text != after and (kept != 1 or len(after) > 2 * len(text))
            return is_unlike, differs, self._is_spaced(row), overflows
        phrase = is_phrase(after)
        ends_sentence = after.endswith(_SENTENCE_ENDS) and not text.endswith(_SENTENCE_ENDS)
        return self._next_is_label and phrase and ends_sentence, phrase, self._is_spaced(row), overflows

    def _is_spaced(self, row: Row) -> bool:
        """Whether this delimiter is spaced like punctuation, unlike the one before the text."""
        text, after = row.raw[self._column : self._column + 2]
        spaced_before = text.endswith(" ") or self._table.delimiter != "|"  # A comma has no space before it.
        return spaced_before and after.startswith(" ") and not text.startswith(" ")


def _share_of_words_kept(text: str, normalised: str) -> float | None:
    """How many of a text's words its normalised form still has, from 0 to 1; None if too few are left to tell."""
    text, normalised = (_ACCENT.sub("", unicodedata.normalize("NFKD", each)) for each in (text, normalised))
    others = _WORD.findall(normalised.casefold())
    # Short forms such as "Mr." and "US" may be spelled out, unless the whole text is in capitals.
    spelled_out = _SHORT_FORM if text.isupper() and " " in text else _SHORT_FORM_OR_CAPITALS
    words = _WORD.findall(spelled_out.sub(" ", text).casefold())
    if not words or (len(words) < 3 and any(map(str.isdigit, text))):  # So may the unit in "5 km".
        return None
    if "".join(words) in "".join(others):  # Only the punctuation differs, as in "don't" and "dont".
        return 1.0
    return sum(map(set(others).__contains__, words)) / len(words)
