"""The columns that have no role, such as ``dnsmos``. They are kept on the cut, so that users can filter by them."""

import re
from typing import Any

from lhotse_ext.corpora.metadata import is_storable
from lhotse_ext.corpora.names import ROLES
from lhotse_ext.corpora.tables.columns import Roles
from lhotse_ext.corpora.tables.rows import CorpusTable, Row

# Leading zeros and long runs of digits belong to ids. A comma before three digits may well separate thousands.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,14})(?P<fraction>(\.[0-9]+|,[0-9]+)?([eE][-+]?[0-9]{1,2})?)")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_NO_NUMBER = ("nan", "na", "n/a", "#n/a", "null", "none", "-")


class OtherColumns:
    """The named columns of a table that its cuts do not already show."""

    def __init__(self, table: CorpusTable, roles: Roles) -> None:
        shown = {columns[0] for columns in roles.values()}
        names = enumerate(table.names or [])
        self._names = {column: name for column, name in names if name and name not in ROLES and column not in shown}
        self._is_typed = table.delimiter is None
        self._numeric = {column for column in self._names if _holds_numbers(table.samples[column])}

    def values(self, row: Row) -> dict[str, Any]:
        """The row's filled values by name. A column of numbers gives numbers."""
        values = {}
        for column, name in self._names.items():
            if is_storable(value := self._value(row, column)):
                values[name] = value
        return values

    def _value(self, row: Row, column: int) -> Any:
        if self._is_typed:
            value = row.raw[column]
            return float(value) if isinstance(value, float) else value
        cell = row.cell(column)
        if column not in self._numeric:
            return cell
        if number := _NUMBER.fullmatch(cell):
            return float(cell.replace(",", ".")) if number["fraction"] else int(cell)
        return None if cell.lower() in _NO_NUMBER else cell


def _holds_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.lower() not in _NO_NUMBER]
    with_comma = [cell for cell in filled if "," in cell]
    is_ambiguous = bool(with_comma) and all(map(_THOUSANDS.fullmatch, with_comma))
    return bool(filled) and all(map(_NUMBER.fullmatch, filled)) and not is_ambiguous
