"""A table's cells as typed, before any of them has a meaning."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

MAX_COLUMNS = 1000
_SAMPLE_ROWS = 2000
_SAMPLE_CELLS = 500


@dataclass(slots=True)
class Row:
    """One record of a table."""

    #: The line on which it starts, from 1.
    line: int
    cells: list[str]
    #: Why it cannot be used, with the remedy.
    problem: str | None = None
    #: What the cells were made from: fields with their spaces, or JSON values.
    raw: Sequence[Any] = ()

    def cell(self, column: int) -> str:
        """The cell in ``column``, which is empty if the row ends before it."""
        return self.cells[column] if column < len(self.cells) else ""


@dataclass
class CorpusTable:
    """The data rows of a file, without its titles, header and blank lines. Only a sample is held in memory."""

    path: Path
    #: The header's cells or the JSON keys; None if the columns have no names.
    names: list[str] | None
    width: int
    #: Reads all the rows from the file again.
    rows: Callable[[], Iterator[Row]]
    #: Both come from :func:`survey`.
    sample: list[Row]
    count: int
    #: None if the values have types of their own, as in JSON.
    delimiter: str | None = None

    def sound_rows(self) -> Iterator[Row]:
        """All the rows that have no problem."""
        return (row for row in self.rows() if not row.problem)

    @cached_property
    def samples(self) -> dict[int, list[str]]:
        """For each column, some of its filled cells from all over the table."""
        samples = {}
        for column in range(self.width):
            cells = [cell for row in self.sample if (cell := row.cell(column))]
            samples[column] = cells[:: len(cells) // _SAMPLE_CELLS + 1]
        return samples

    def label(self, column: int) -> str:
        """A column as messages show it: its name, or else its number and a value."""
        if self.names and self.names[column]:
            return repr(self.names[column])
        value = next(iter(self.samples[column]), "")
        return f"{column + 1} ({value if len(value) <= 30 else value[:27] + '...'!r})"


def survey(rows: Iterable[Row]) -> tuple[list[Row], int]:
    """A sample of the sound rows, and the count of all rows.

    The sample is evenly spread, and also has the first row that fills each column.
    """
    spread: list[Row] = []
    firsts: list[Row] = []
    unfilled: list[int] = []
    count, width, stride = 0, 0, 1
    for count, row in enumerate(rows, 1):
        if row.problem:
            continue
        if len(row.cells) > width:
            unfilled += range(width, len(row.cells))
            width = len(row.cells)
        if unfilled and any(map(row.cell, unfilled)):
            firsts.append(row)
            unfilled = [column for column in unfilled if not row.cell(column)]
        if count % stride == 0:
            spread.append(row)
            if len(spread) > _SAMPLE_ROWS:
                spread, stride = spread[::2], 2 * stride
    by_line = {row.line: row for row in spread + firsts}
    return [by_line[line] for line in sorted(by_line)], count
