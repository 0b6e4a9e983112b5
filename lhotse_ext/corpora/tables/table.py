"""A table's rows as records whose columns have their roles, and whose audio has been looked for."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

from lhotse_ext.corpora.ids import FileIds
from lhotse_ext.corpora.lines import read_lines, read_transcript, tidy
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.corpora.names import AUDIO_SUFFIXES, has_audio_suffix
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.reader import Context
from lhotse_ext.corpora.records import MAX_COLUMNS, Audio, Columns, Record, cell_of, first_filled
from lhotse_ext.corpora.tables.columns import find_columns
from lhotse_ext.corpora.tables.conversations import named_recordings
from lhotse_ext.corpora.tables.delimited import read_delimited
from lhotse_ext.corpora.tables.header import name_cells
from lhotse_ext.corpora.tables.json_rows import is_json, json_records
from lhotse_ext.corpora.tables.spreadsheets import is_workbook, read_sheet
from lhotse_ext.corpora.tables.values import (
    SENTENCE_ENDS,
    Sample,
    are_paths,
    are_versions,
    is_phrase,
    is_prose,
    share_of_words_kept,
)
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.text.conversations import several_recordings

_SAMPLE_ROWS = 2000
# Leading zeros and long runs of digits belong to ids. A comma before three digits may well separate thousands.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,14})(?P<fraction>(\.[0-9]+|,[0-9]+)?([eE][-+]?[0-9]{1,2})?)")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_NO_NUMBER = ("nan", "na", "n/a", "#n/a", "null", "none", "-")


class AudioSource(Protocol):
    """Where the audio that a table names is kept."""

    def exists(self, cell: str) -> bool:
        """Whether a cell names audio that is there."""

    def locate(self, cell: str, values: Mapping[str, Any]) -> Audio:
        """The audio that a cell names, in a row with these values. If it is missing, it has a problem."""


@dataclass(frozen=True)
class Table:
    """The data rows of a file, without its titles, header and blank lines."""

    path: Path
    #: Reads all the rows from the start. Only a sample of them is ever held in memory.
    rows: Callable[[], Iterator[Record]]
    #: The columns of a delimited file or a sheet, whose cells are all text. JSON's values have types of their own.
    names: Sequence[str] = ()
    delimiter: str | None = None


def read_table(paths: Sequence[Path], context: Context, source: AudioSource | None = None) -> Iterator[Record]:
    """The records of a table, which may be divided into several files of one form."""
    source = source or AudioFinder(paths[0].parent, context.options.audio_dir)
    tables = [table for path in paths if (table := open_table(path, context.options, source.exists))]
    if not tables:
        return iter(())
    if unlike := next((table for table in tables if table.names != tables[0].names), None):
        raise DataError(f"{unlike.path} has other columns than {tables[0].path}. Give one of them as CORPUS.")
    whole = replace(tables[0], rows=lambda: chain.from_iterable(table.rows() for table in tables))
    return table_records(whole, context, source)


def open_table(path: Path, options: CorpusOptions, exists: Callable[[str], bool]) -> Table | None:
    """A workbook, a JSON file or a delimited one, going by its content. An empty file gives None."""

    def is_audio(cell: str) -> bool:
        return has_audio_suffix(cell) or (len(cell) < 1000 and exists(tidy(cell)))

    if is_workbook(path):
        names, rows = name_cells(path, read_sheet(path, options.sheet), options, is_audio, None)
        return Table(path, rows, names)
    if options.sheet is not None:
        raise ConfigError(f"--sheet does not apply to {path}, which is no workbook. Leave it out.")
    if options.delimiter is None and is_json(path, options.encoding):
        return Table(path, lambda: json_records(path, options.encoding))
    if not (head := list(islice(filter(str.strip, read_lines(path, options.encoding)), 200))):
        return None
    # Looking for a name without a suffix may take a walk through all the folders, so a long table is spared it.
    has_suffixes = sum(any(suffix in line.lower() for suffix in AUDIO_SUFFIXES) for line in head) >= 190
    test = has_audio_suffix if has_suffixes else is_audio
    cells, delimiter = read_delimited(path, options, test)
    names, rows = name_cells(path, cells, options, test, delimiter)
    return Table(path, rows, names, delimiter)


def table_records(table: Table, context: Context, source: AudioSource | None = None) -> Iterator[Record]:
    """Give a table's columns their roles, and look for each row's audio."""
    finder = source if isinstance(source, AudioFinder) else AudioFinder(table.path.parent, context.options.audio_dir)
    source = source or finder
    records, count = _survey(table.rows())
    context.expect(count)
    if not records:
        yield from table.rows()
        return
    if any(named_recordings(record.values) for record in records):
        table = _with_named_audio(table)
        records, _ = _survey(table.rows())
    columns = find_columns(table.path, records, context.options, source.exists, table.names, table.delimiter)
    sample = Sample(table.path, records, table.names)
    audio_columns = [columns.roles[f"{prefix}audio"] for prefix in columns.prefixes.values()]
    references = (cell for row in table.rows() for each in audio_columns if (cell := first_filled(row, each)))
    ids = FileIds(references, table.path.parent.resolve())
    texts = [names[0] for role, names in columns.roles.items() if role.endswith("text")]
    text_files = [column for column in texts if are_paths(sample.cells[column])]
    cells = _Cells(table, columns, sample) if table.names else None
    for record in table.rows():
        values, record.columns = record.values, columns
        try:
            if cells and not record.problem:
                cells.check_and_convert(values)
            for column in text_files:
                if (name := cell_of(values.get(column))).lower().endswith((".txt", ".lab")):
                    values[column] = read_transcript(finder.find_text(name), context.options.encoding)
        except DataError as error:
            record.problem = record.problem or str(error)
        for each in audio_columns:
            if cell := first_filled(record, each):
                values[each[0]] = audio = source.locate(cell, values)
                audio.id = ids[cell.partition("?")[0] if "://" in cell else cell]  # A URL may hold a secret.
        yield record


def _with_named_audio(table: Table) -> Table:
    """A table whose messages name their audio files themselves, with those as a column."""

    def rows() -> Iterator[Record]:
        for record in table.rows():
            if names := named_recordings(record.values):  # Messages that name several are rejected when they are read.
                listed = record.values["audio"] = record.values.get("audio") or names[0]
                if has_audio_suffix(names[0]) and Path(cell_of(listed) or names[0]).stem != Path(names[0]).stem:
                    record.problem = f"its messages name another file than 'audio' does, so {several_recordings(2)}"
            yield record

    return replace(table, rows=rows, names=table.names and list(dict.fromkeys([*table.names, "audio"])))


def _survey(rows: Iterable[Record]) -> tuple[list[Record], int]:
    """A sample of the sound rows, and the count of all rows.

    The sample has the first rows, others from all over the table, and the first row that fills each column.
    """
    spread: list[tuple[int, Record]] = []
    chosen: dict[int, Record] = {}
    known: set[str] = set()
    filled: set[str] = set()
    count, stride = 0, 1
    for count, row in enumerate(rows, 1):
        if row.problem:
            continue
        if not row.values.keys() <= filled:
            known.update(row.values)
            if len(known) > MAX_COLUMNS:
                raise DataError(f"{row.place}: over {MAX_COLUMNS:,} keys. Write one object for each clip.")
            if new := [name for name in row.values.keys() - filled if row.values[name] not in ("", None)]:
                filled.update(new)
                chosen[count] = row
        if 10 * count <= _SAMPLE_ROWS:
            chosen[count] = row
        if count % stride == 0:
            spread.append((count, row))
            if len(spread) > _SAMPLE_ROWS:
                spread, stride = spread[::2], 2 * stride
    chosen.update(spread)
    return [chosen[number] for number in sorted(chosen)], count


class _Cells:
    """What only rows of text need: seeing that no cell has moved to another column, and reading numbers as numbers."""

    def __init__(self, table: Table, columns: Columns, sample: Sample) -> None:
        self._table = table
        # A short row has lost a field, and nothing shows which. It is safe only if none that matter moved.
        needed = [n for role, n in columns.roles.items() if not role.endswith(("gender", "language", "instruction"))]
        as_typed = columns.chat.names if columns.chat else set()
        self._min_width = max(min(map(table.names.index, names)) for names in needed) + 1
        with_roles = {name for role, names in columns.roles.items() if not role.endswith("duration") for name in names}
        self._kept = {
            name: name not in with_roles and _holds_numbers(sample.cells[name])
            for name in table.names
            if name not in columns.not_kept and name not in as_typed
        }
        self._watches = [
            _StrayDelimiters(sample, name, table.names[table.names.index(name) + 1], names)
            for role, names in columns.roles.items()
            for name in names
            if table.delimiter and role.endswith("text") and name != table.names[-1]
        ]

    def check_and_convert(self, values: dict[str, Any]) -> None:
        """:raises DataError: if a field is missing, or a text seems to hold the delimiter."""
        if len(values) < self._min_width:
            count = "1 field" if len(values) == 1 else f"{len(values)} fields"
            raise DataError(f"{count} where the table has {len(self._table.names)}. Add what is missing.")
        for watch in self._watches:
            if rest := watch.rest_of_text(values):
                raise DataError(
                    f"the text seems to go on after a {self._table.delimiter!r}, with {rest[:40]!r}. If it does, "
                    "remove that character, or enclose the text in double quotes."
                )
        for name, is_numeric in self._kept.items():
            if name in values:
                values[name] = cell = tidy(values[name])
                if is_numeric and (number := _NUMBER.fullmatch(cell)):
                    values[name] = float(cell.replace(",", ".")) if number["fraction"] else int(cell)
                elif is_numeric and cell.lower() in _NO_NUMBER:
                    values[name] = None


def _holds_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.lower() not in _NO_NUMBER]
    with_comma = [cell for cell in filled if "," in cell]
    is_ambiguous = bool(with_comma) and all(map(_THOUSANDS.fullmatch, with_comma))
    return bool(filled) and all(map(_NUMBER.fullmatch, filled)) and not is_ambiguous


class _StrayDelimiters:
    """Watches the column after a text. In ``a1|Nobody had seen | the key.`` the text has run into it.

    :param versions: the columns that hold this text, as printed and as normalised.
    """

    def __init__(self, sample: Sample, column: str, following: str, versions: Sequence[str]) -> None:
        self._column, self._following = column, following
        cells, pairs = sample.cells[following], sample.rows(column, following)
        self._is_version = following in versions and (len(pairs) < 10 or are_versions(pairs))
        self._holds_labels = len(cells) > 1 and not is_prose(cells)
        padded = sum(str(record.values.get(following)).startswith(" ") for record in sample.records)
        self._is_padded = 2 * padded > len(sample.records)
        self._uses = Counter(cell.rstrip(".") for cell in cells)

    def rest_of_text(self, values: dict[str, str]) -> str:
        """The following cell, if it seems to hold the rest of the text."""
        typed, typed_after = values.get(self._column, ""), values.get(self._following, "")
        is_spaced = typed_after.startswith(" ") and not (self._is_padded or typed.startswith(" "))  # As in prose.
        text, after = typed.strip(), typed_after.strip()
        ends_sentence = after.endswith(SENTENCE_ENDS) and not text.endswith(SENTENCE_ENDS)
        if not text or not after or text == after or not (self._is_version or is_spaced or ends_sentence):
            return ""
        if self._is_version:
            kept = share_of_words_kept(text, after)
            return after if (is_spaced if kept is None else kept < 0.5) else ""
        # A value that other rows have too, such as a speaker's name, belongs where it is.
        is_odd = (is_spaced or self._holds_labels) and (is_phrase(after) or (is_spaced and after[0].islower()))
        return after if is_odd and self._uses[after.rstrip(".")] < 2 else ""
