"""A table's cells as typed, before any of them has a meaning."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

MAX_COLUMNS = 1000
_SAMPLE_SIZE = 500


class Row(NamedTuple):
    """One record of a table."""

    #: The line on which it starts, from 1.
    line: int
    cells: list[str]
    #: Why it cannot be used, with the remedy.
    problem: str | None = None

    def cell(self, column: int) -> str:
        """The cell in ``column``, which is empty if the row ends before it."""
        return self.cells[column] if column < len(self.cells) else ""


@dataclass
class CorpusTable:
    """The data rows of a file, without its titles, header and blank lines."""

    path: Path
    #: The header's cells or the JSON keys; None if the columns have no names.
    names: list[str] | None
    width: int
    rows: list[Row]

    @cached_property
    def sound_rows(self) -> list[Row]:
        """The rows that have no problem."""
        return [row for row in self.rows if not row.problem]

    @cached_property
    def samples(self) -> dict[int, list[str]]:
        """For each column, some of its filled cells from all over the table."""
        samples = {}
        for column in range(self.width):
            cells = [cell for row in self.sound_rows if (cell := row.cell(column))]
            samples[column] = cells[:: len(cells) // _SAMPLE_SIZE + 1]
        return samples

    def label(self, column: int) -> str:
        """A column as messages show it: its name, or else its number and a value."""
        if self.names and self.names[column]:
            return repr(self.names[column])
        value = next(iter(self.samples[column]), "")
        return f"{column + 1} ({value if len(value) <= 30 else value[:27] + '...'!r})"
