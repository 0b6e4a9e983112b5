"""Splitting lines into fields where double quotes may be CSV quoting, ordinary text, or unbalanced.

The ``csv`` module cannot do this: it reads an unbalanced quote as the start of a field that swallows the rows
after it, or it drops the quotes from a transcript that begins with a quotation.
"""

import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from lhotse_ext.corpora.tables.rows import Row

#: How far to look for the end of a quoted field that holds line breaks.
MAX_RECORD_LINES = 100
#: How many lines show whether a table uses quoting.
_JUDGED_LINES = 10_000

_TOO_LONG = (
    f"a quoted field runs on for more than {MAX_RECORD_LINES} lines. Put its text on fewer lines, or close the quote."
)

#: Says whether a cell names an audio file.
AudioTest = Callable[[str], bool]


class Splitter:
    """Splits the lines of one table.

    :param lines: the table's first lines, at least.
    :param quoting: whether quotes enclose fields; None to judge by ``lines``.
    """

    def __init__(self, lines: Iterable[str], delimiter: str, quoting: bool | None, is_audio: AudioTest) -> None:
        self._delimiter, self._is_audio = delimiter, is_audio
        self._inferred = quoting is None
        self._in_prose = delimiter not in "|\t"  # Transcripts hold this delimiter, so they need quoting.
        gap = "" if delimiter == " " else " *"
        self._quoted = re.compile(f'{gap}"([^"]*(?:""[^"]*)*)"{gap}(?={re.escape(delimiter)}|\\Z)')
        # A first pass closes every quote that can be closed. Even where that is wrong, it keeps the width.
        self._quoting, self._width = quoting is not False, sys.maxsize
        widths: Counter[int] = Counter()
        votes = 0
        for window in _windows(islice(lines, _JUDGED_LINES)):
            line, held = window[0], len(window)
            cells = self._take_record(window)
            if len(cells) > 1:
                widths[len(cells)] += 1
            if '"' in line and len(window) == held - 1:
                votes += self._vote(line)
        self._width = max(widths, key=lambda width: (widths[width], width), default=1)
        self._quoting = (self._in_prose or votes > 0) if quoting is None else quoting

    def split(self, lines: Iterable[str]) -> Iterator[Row]:
        """The records in ``lines``, with their fields as typed."""
        number, in_long_field = 1, False
        for window in _windows(lines):
            if in_long_field and not self._is_row(window[0]):  # The rest of a record that is already rejected.
                in_long_field = window.popleft().count('"') % 2 == 0
                number += 1
            elif '"' not in window[0]:
                yield Row(number, window.popleft().split(self._delimiter))
                number, in_long_field = number + 1, False
            else:
                held, in_long_field = len(window), self._opens_long_field(window)
                yield Row(number, self._take_record(window), _TOO_LONG if in_long_field else None)
                number += held - len(window)

    def _take_record(self, window: deque[str]) -> list[str]:
        """Remove the lines of the first record from ``window``, and return its fields."""
        line = window.popleft()
        if '"' not in line or not (self._quoting or self._inferred):
            return line.split(self._delimiter)
        quoting = self._quoting or self._vote(line) > 0  # Edited and joined files mix both kinds of row.
        cells = self._split(line, quoting)
        if line.count('"') % 2 and (joined := self._join_lines(line, cells, window)):
            return joined
        if self._inferred and not self._in_prose and len(cells) != self._width:
            other = self._split(line, not quoting)
            return other if len(other) == self._width else cells
        return cells

    def _join_lines(self, text: str, cells: list[str], later: deque[str]) -> list[str] | None:
        """Close an open quote on a later line, unless that would swallow a row."""
        is_whole = len(cells) >= self._width and (not text.startswith('"') or any(map(self._is_audio, cells)))
        for count, line in enumerate(later, 1):
            if is_whole and self._is_row(line):
                return None
            text += "\n" + line
            if '"' in line and text.count('"') % 2 == 0:
                fields = list(self._fields(text))
                if not all(quoted or not re.search('["\n]', cell) for cell, quoted in fields):
                    return None
                for _ in range(count):
                    later.popleft()
                return [cell for cell, _ in fields]
        return None

    def _opens_long_field(self, window: deque[str]) -> bool:
        """Whether a field opens with a quote, and neither its end nor another row follows within the limit."""
        if window[0].count('"') % 2 == 0 or len(window) < MAX_RECORD_LINES or not (self._quoting or self._inferred):
            return False
        first, *later = window
        opens = any(cell.lstrip().startswith('"') for cell in first.split(self._delimiter))
        return opens and any(map(str.strip, later)) and not any(s.count('"') % 2 or self._is_row(s) for s in later)

    def _is_row(self, line: str) -> bool:
        cells = line.split(self._delimiter)
        starts_with_id = not self._in_prose and " " not in cells[0].strip()  # Its audio may be missing.
        return len(cells) >= self._width and (starts_with_id or any(map(self._is_audio, cells)))

    def _vote(self, line: str) -> int:
        """1 if only a CSV writer would place quotes like this, -1 if none would, and otherwise 0."""
        fields = list(self._fields(line))
        if any('"' in cell for cell, quoted in fields if not quoted):
            return -1
        enclosed = [cell for cell, quoted in fields if quoted]
        is_escaped = any('"' in cell or self._delimiter in cell for cell in enclosed)
        return int(is_escaped or len(enclosed) == len(fields) or any(map(self._is_audio, enclosed)))

    def _split(self, line: str, quoting: bool) -> list[str]:
        if quoting and '"' in line:
            return [cell for cell, _ in self._fields(line)]
        return line.split(self._delimiter)

    def _fields(self, text: str) -> Iterator[tuple[str, bool]]:
        """Each field and whether it was enclosed in quotes. Quotes that enclose no whole field are text."""
        start = 0
        while start <= len(text):
            if match := self._quoted.match(text, start):
                end = match.end()
                yield match[1].replace('""', '"'), True
            else:
                end = text.find(self._delimiter, start)
                end = len(text) if end < 0 else end
                yield text[start:end], False
            start = end + 1


def _windows(lines: Iterable[str]) -> Iterator[deque[str]]:
    """The lines that the next record may take. The caller removes those that it uses, and they are refilled."""
    window: deque[str] = deque()
    for line in lines:
        window.append(line)
        if len(window) == MAX_RECORD_LINES:
            yield window
    while window:
        yield window
