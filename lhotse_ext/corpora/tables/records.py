"""Splitting lines into fields where double quotes may be CSV quoting, ordinary text, or unbalanced.

The ``csv`` module cannot do this: it reads an unbalanced quote as the start of a field that swallows the rows
after it, or it drops the quotes from a transcript that begins with a quotation.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator

from lhotse_ext.corpora.tables.rows import Row

#: How far to look for the end of a quoted field that holds line breaks.
MAX_RECORD_LINES = 100

#: Says whether a cell names an audio file.
AudioTest = Callable[[str], bool]


class Splitter:
    """Splits the lines of one table.

    :param quoting: whether quotes enclose fields; None to judge by ``lines``.
    """

    def __init__(self, lines: list[str], delimiter: str, quoting: bool | None, is_audio: AudioTest) -> None:
        self._lines, self._delimiter, self._is_audio = lines, delimiter, is_audio
        self._inferred = quoting is None
        self._in_prose = delimiter not in "|\t"  # Transcripts hold this delimiter, so they need quoting.
        gap = "" if delimiter == " " else " *"
        self._quoted = re.compile(f'{gap}"([^"]*(?:""[^"]*)*)"{gap}(?={re.escape(delimiter)}|\\Z)')
        # A first pass closes every quote that can be closed. Even where that is wrong, it keeps the width.
        self._quoting, self._width = quoting is not False, sys.maxsize
        widths: Counter[int] = Counter()
        votes = 0
        for index, cells, count in self._records():
            widths[len(cells)] += len(cells) > 1
            votes += self._vote(lines[index]) if count == 1 and '"' in lines[index] else 0
        self._width = max(widths, key=lambda width: (widths[width], width), default=1)
        self._quoting = (self._in_prose or votes > 0) if quoting is None else quoting

    def __iter__(self) -> Iterator[Row]:
        return (Row(index + 1, cells) for index, cells, _ in self._records())

    def _records(self) -> Iterator[tuple[int, list[str], int]]:
        index = 0
        while index < len(self._lines):
            cells, count = self._record_at(index)
            yield index, cells, count
            index += count

    def _record_at(self, index: int) -> tuple[list[str], int]:
        """The cells of the record that starts at a line, and how many lines it takes."""
        line = self._lines[index]
        if '"' not in line or not (self._quoting or self._inferred):
            return line.split(self._delimiter), 1
        quoting = self._quoting or self._vote(line) > 0  # Edited and joined files mix both kinds of row.
        cells = self._split(line, quoting)
        if line.count('"') % 2 and (joined := self._join_lines(index, cells)):
            return joined
        if self._inferred and not self._in_prose and len(cells) != self._width:
            other = self._split(line, not quoting)
            return (other if len(other) == self._width else cells), 1
        return cells, 1

    def _join_lines(self, index: int, first: list[str]) -> tuple[list[str], int] | None:
        """Close an open quote on a later line, unless that would swallow a row."""
        text = self._lines[index]
        is_whole = len(first) >= self._width and (not text.startswith('"') or any(map(self._is_audio, first)))
        for count, line in enumerate(self._lines[index + 1 : index + MAX_RECORD_LINES], 2):
            if is_whole and self._is_row(line):
                return None
            text += "\n" + line
            if '"' in line and text.count('"') % 2 == 0:
                fields = list(self._fields(text))
                is_sound = all(quoted or not re.search('["\n]', cell) for cell, quoted in fields)
                return ([cell for cell, _ in fields], count) if is_sound else None
        return None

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
