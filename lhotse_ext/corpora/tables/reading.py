"""A table's rows as entries: an id, audio files that exist, and their texts."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from lhotse_ext.corpora import ids
from lhotse_ext.corpora.compact import CompactMap
from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.lines import find_encoding, is_undecoded, read_lines
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.corpora.names import SPLITS, split_audio_suffix
from lhotse_ext.corpora.reader import Context
from lhotse_ext.corpora.tables.columns import Roles, assign_roles
from lhotse_ext.corpora.tables.delimited import parse_delimited
from lhotse_ext.corpora.tables.jsonrows import is_json, json_values, table_of_records
from lhotse_ext.corpora.tables.other_columns import OtherColumns
from lhotse_ext.corpora.tables.rows import CorpusTable, Row
from lhotse_ext.corpora.tables.strays import StrayDelimiterCheck
from lhotse_ext.errors import DataError
from lhotse_ext.store.parts import SIDES

_log = logging.getLogger(__name__)
_CODE_FENCE = re.compile(r"```\w*\s*")  # Left by pasting from Markdown.
_SECONDS = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,4}):)?((?:\d{1,9}[.,]?|[.,]\d)\d*(?:[eE][-+]?\d{1,2})?)")


def read_table(path: Path, context: Context, split: str = "") -> Iterator[Entry]:
    """An entry for each data row of a delimited or JSON table.

    :param split: the part that the file's name or folder puts it in, if any.
    """
    options = context.options
    encoding = options.encoding or find_encoding(path)

    def lines() -> Iterator[str]:
        return ("" if "```" in line and _CODE_FENCE.fullmatch(line) else line for line in read_lines(path, encoding))

    if not any(map(str.strip, lines())):
        return
    finder = AudioFinder(path.parent, options.audio_dir)
    if options.delimiter is None and is_json(lines()):
        table = table_of_records(path, lambda: json_values(path, lines()))
    else:
        table = parse_delimited(path, lines, options, finder.exists)
    yield from table_entries(table, context, split, finder)


def table_entries(
    table: CorpusTable, context: Context, split: str = "", finder: AudioFinder | None = None
) -> Iterator[Entry]:
    """An entry for each row of a table whose audio is in files."""
    context.expect(table.count)
    finder = finder or AudioFinder(table.path.parent, context.options.audio_dir)
    roles = assign_roles(table, context.options, finder.exists) if table.sample else {}
    return _pointing_out_respelled_speakers(map(RowReader(table, roles, finder, split).read, table.rows()))


def _pointing_out_respelled_speakers(entries: Iterator[Entry]) -> Iterator[Entry]:
    """Warn of the first speaker whose name is another's but for letter case or a full stop."""
    spellings = CompactMap()
    for entry in entries:
        yield entry
        for speaker in (clip.speaker for clip in entry.clips.values() if clip.speaker):
            other = spellings.claim(unicodedata.normalize("NFKC", speaker).casefold().rstrip("."), speaker)
            if other not in (None, speaker):
                remedy = "Spell them alike if they are one."
                _log.warning(f"{entry.place}: {speaker!r} and {other!r} count as two speakers. {remedy}")
                yield from entries
                return


class RowReader:
    """Reads the rows of one table, once its columns have their roles.

    A table whose audio is not in files overrides :meth:`place`, :meth:`file_id` and :meth:`clip_at`.
    """

    def __init__(self, table: CorpusTable, roles: Roles, finder: AudioFinder, split: str = "") -> None:
        self._table, self._finder, self._split = table, finder, split
        self._roles = {role: columns for role, columns in roles.items() if columns}
        self._used_columns = [column for columns in self._roles.values() for column in columns]
        self._prefixes = {side: f"{side}_" for side in SIDES} if "source_audio" in roles else {"": ""}
        self._others = OtherColumns(table, self._roles)
        # A short row has lost a field, and nothing shows which. It is safe only if none that matter moved.
        needed = [min(columns) for role, columns in self._roles.items() if not role.endswith(("gender", "language"))]
        self._min_width = max(needed, default=0) + 1
        self._stray_checks = [
            StrayDelimiterCheck(table, column, columns)
            for role, columns in self._roles.items()
            for column in columns
            if table.delimiter and role.endswith("text") and column + 1 < table.width
        ]

    def read(self, row: Row) -> Entry:
        """The entry for a row, which has a problem if the row cannot be used."""
        entry = Entry("", self.place(row), {}, self._split)
        try:
            entry.id = self._id(row)
            self._check(row)
            entry.split = entry.split or self._split_of(row)
            for side, prefix in self._prefixes.items():
                entry.clips[side] = self._clip(row, prefix)
        except DataError as error:
            entry.id, entry.problem = entry.id or f"{self._table.path.name}:{row.line}", str(error)
            files = {side: self._value(row, f"{prefix}audio") for side, prefix in self._prefixes.items()}
            entry.clips = {side: Clip(self._finder.find(file) or "", file) for side, file in files.items()}
        return entry

    def place(self, row: Row) -> str:
        """Where a row is, for messages."""
        return f"{self._table.path}, line {row.line}"

    def file_id(self, cell: str) -> str:
        """The id of the recording that an audio cell names."""
        return self._file_ids[cell]

    def clip_at(self, cell: str) -> Clip:
        """The audio that a cell names.

        :raises DataError: if there is none.
        """
        if not (path := self._finder.find(cell)):
            raise DataError(self._finder.explain_missing(cell))
        return Clip(path, self.file_id(cell))

    @cached_property
    def _file_ids(self) -> ids.FileIds:
        roles = [f"{prefix}audio" for prefix in self._prefixes.values()]
        files = (self._value(row, role) for row in self._table.rows() for role in roles)
        return ids.FileIds(filter(None, files), self._table.path.parent.resolve())

    def _value(self, row: Row, role: str) -> str:
        for column in self._roles.get(role, ()):
            if value := row.cell(column):
                return value
        return ""

    def _id(self, row: Row) -> str:
        if typed := self._value(row, "id"):
            return split_audio_suffix(typed)[0]
        names = []
        for prefix in self._prefixes.values():
            if not (file := self._value(row, f"{prefix}audio")):
                return ""
            names.append(ids.segment_id(self.file_id(file), self._seconds(row, f"{prefix}start")))
        return ids.pair_id(*names) if len(names) == 2 else names[0]

    def _check(self, row: Row) -> None:
        if row.problem:
            raise DataError(row.problem)
        if is_undecoded("".join(map(row.cell, self._used_columns))):
            raise DataError("it has bytes that do not fit the file's encoding. Retype it, or pass --encoding.")
        if len(row.cells) < self._min_width:
            count = "1 field" if len(row.cells) == 1 else f"{len(row.cells)} fields"
            raise DataError(f"{count} where the table has {self._table.width}. Add what is missing.")
        for stray in self._stray_checks:
            stray.check(row)

    def _split_of(self, row: Row) -> str:
        if "split" not in self._roles:
            return ""
        name = self._value(row, "split").lower()
        if not re.fullmatch(r"\w[\w.-]{0,59}", name):
            raise DataError(
                f"the split {name!r} is not one word, such as train. Correct it, or pass --column split= "
                "to keep all rows in one part."
            )
        return SPLITS.get(name, name)

    def _clip(self, row: Row, prefix: str) -> Clip:
        file, text = self._required(row, f"{prefix}audio"), self._required(row, f"{prefix}text")
        clip = self.clip_at(file)
        clip.text = text or None
        for role in ("speaker", "language", "gender"):
            if role in self._roles or prefix + role in self._roles:
                setattr(clip, role, self._value(row, prefix + role) or self._value(row, role) or None)
        clip.custom = self._others.values(row) | clip.custom
        if f"{prefix}start" in self._roles or f"{prefix}end" in self._roles:
            clip.start = self._seconds(row, f"{prefix}start") or 0.0
            end = self._seconds(row, f"{prefix}end")
            clip.duration = self._seconds(row, f"{prefix}duration") if end is None else round(end - clip.start, 9)
        elif f"{prefix}duration" in self._roles:
            # A duration alone only describes the file, and is often rounded or out of date.
            clip.listed_duration = parse_seconds(self._value(row, f"{prefix}duration"))
        return clip

    def _required(self, row: Row, role: str) -> str:
        """The value for a role that every row must fill, if the table has it at all."""
        if not (value := self._value(row, role)) and role in self._roles:
            first = self._roles[role][0]
            column = self._table.label(first) if self._table.names else first + 1
            raise DataError(f"the {role.replace('_', ' ')} in column {column} is empty. Fill it in.")
        return value

    def _seconds(self, row: Row, role: str) -> float | None:
        if role not in self._roles:
            return None
        raw = (row.raw[column] for column in self._roles[role] if column < len(row.raw))
        # NaN gives an empty cell, but unlike null it does not mean that the time was left out.
        if not (value := self._value(row, role) or next(map(str, filter(_is_not_finite, raw)), "")):
            return None
        if (seconds := parse_seconds(value)) is None:
            raise DataError(f"the {role} {value!r} is not a time. Write seconds, such as 61.5, or 1:01.5.")
        return seconds


def parse_seconds(text: str) -> float | None:
    """The seconds that ``61.5``, ``61,5`` or ``1:01.5`` stand for; None if ``text`` is not a time."""
    if not (time := _SECONDS.fullmatch(unicodedata.normalize("NFKC", text))):
        return None
    return 3600 * int(time[1] or 0) + 60 * int(time[2] or 0) + float(time[3].replace(",", "."))


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
