"""Splitting lines into fields where double quotes may be CSV quoting, ordinary text, or unbalanced.

The ``csv`` module cannot do this: it reads an unbalanced quote as the start of a field that swallows the rows
after it, or it drops the quotes from a transcript that begins with a quotation.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from lhotse_ext.corpora.rows import Row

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
        self._quoting = (self._in_prose or self._shows_quoting()) if quoting is None else quoting
        widths = Counter(len(self._split(line, self._quoting)) for line in lines if delimiter in line)
        self._width = max(widths, key=lambda width: (widths[width], width), default=1)

    def __iter__(self) -> Iterator[Row]:
        index = 0
        while index < len(self._lines):
            cells, count = self._record_at(index)
            yield Row(index + 1, cells)
            index += count

    def _record_at(self, index: int) -> tuple[list[str], int]:
        """The cells of the record that starts at a line, and how many lines it takes."""
        line = self._lines[index]
        cells = self._split(line, self._quoting)
        if '"' not in line or not (self._quoting or self._inferred):
            return cells, 1
        if line.count('"') % 2 and (joined := self._join_lines(index, cells)):
            return joined
        if self._inferred and len(cells) != self._width:
            other = self._split(line, not self._quoting)
            if len(other) == self._width and not self._in_prose:
                return other, 1
        return cells, 1

    def _join_lines(self, index: int, first: list[str]) -> tuple[list[str], int] | None:
        """Close an open quote on a later line, unless that would swallow a row."""
        text = self._lines[index]
        for count, line in enumerate(self._lines[index + 1 : index + MAX_RECORD_LINES], 2):
            if len(first) >= self._width and self._is_row(line):
                return None
            text += "\n" + line
            if '"' in line and text.count('"') % 2 == 0:
                fields = list(self._fields(text))
                is_sound = all(quoted or not re.search('["\n]', cell) for cell, quoted in fields)
                return ([cell for cell, _ in fields], count) if is_sound else None
        return None

    def _is_row(self, line: str) -> bool:
        cells = line.split(self._delimiter)
        return len(cells) >= self._width and (not self._in_prose or any(map(self._is_audio, cells)))

    def _shows_quoting(self) -> bool:
        """Whether more lines can only be a CSV writer's than can only be plain text."""
        votes = 0
        for line in self._lines:
            if '"' in line:
                fields = list(self._fields(line))
                enclosed = [cell for cell, quoted in fields if quoted]
                if any('"' in cell for cell, quoted in fields if not quoted):
                    votes -= 1
                elif len(enclosed) == len(fields) or any(map(self._is_writers, enclosed)):
                    votes += 1
        return votes > 0

    def _is_writers(self, enclosed: str) -> bool:
        """Whether the quotes around a field are surely not a speaker's quotation."""
        return '"' in enclosed or self._delimiter in enclosed or self._is_audio(enclosed)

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
