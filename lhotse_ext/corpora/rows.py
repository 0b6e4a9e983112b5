"""A table's cells as typed, before any of them has a meaning."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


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
class Table:
    """The data rows of a file, without its titles, header and blank lines."""

    path: Path
    #: The header's cells or the JSON keys; None if the columns have no names.
    names: list[str] | None
    width: int
    rows: list[Row]

    def sample(self, size: int = 500) -> list[Row]:
        """Sound rows from all over the table."""
        sound = [row for row in self.rows if not row.problem]
        return sound[:: len(sound) // size + 1]

    def label(self, column: int) -> str:
        """A column as messages show it: its name, or else its number and a value."""
        if self.names and self.names[column]:
            return repr(self.names[column])
        value = next((row.cell(column) for row in self.rows if row.cell(column)), "")
        return f"{column + 1} ({value if len(value) <= 30 else value[:27] + '...'!r})"
