"""A table's rows as entries: an id, audio files that exist, and their texts."""

import logging
import re
import unicodedata
from pathlib import Path

from lhotse_ext.corpora import ids
from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.lines import is_undecoded, read_lines
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.corpora.names import SPLITS, split_audio_suffix
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.tables.columns import Roles, assign_roles
from lhotse_ext.corpora.tables.delimited import parse_delimited
from lhotse_ext.corpora.tables.jsonrows import is_json, parse_json
from lhotse_ext.corpora.tables.rows import Row, CorpusTable
from lhotse_ext.errors import DataError, Rejection
from lhotse_ext.store.parts import SIDES

_log = logging.getLogger(__name__)
_CODE_FENCE = re.compile(r"```\w*\s*")  # Left by pasting from Markdown.
_SECONDS = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,4}):)?((?:\d{1,9}[.,]?|[.,]\d)\d*(?:[eE][-+]?\d{1,2})?)")


def read_table(path: Path, options: CorpusOptions, split: str = "") -> list[Entry | Rejection]:
    """One entry or rejection for each data row of a delimited or JSON table.

    :param split: the part that the file's name or folder puts it in, if any.
    """
    lines = ["" if _CODE_FENCE.fullmatch(line) else line for line in read_lines(path, options.encoding)]
    if not any(map(str.strip, lines)):
        return []
    finder = AudioFinder(path.parent, options.audio_dir)
    if options.delimiter is None and is_json(lines):
        table = parse_json(path, lines)
    else:
        table = parse_delimited(path, lines, options, finder.exists)
    roles = assign_roles(table, options, finder.exists) if table.sound_rows else {}
    reader = _RowReader(table, roles, finder, split)
    entries = [reader.read(row) for row in table.rows]
    _warn_of_respelled_speakers(entries)
    return entries


def _warn_of_respelled_speakers(entries: list[Entry | Rejection]) -> None:
    """Point out the first speaker whose name is another's but for letter case or a full stop."""
    places = {c.speaker: e.place for e in entries if isinstance(e, Entry) for c in e.clips.values() if c.speaker}
    spellings: dict[str, str] = {}
    for speaker, place in places.items():
        key = unicodedata.normalize("NFKC", speaker).casefold().rstrip(".")
        if (other := spellings.setdefault(key, speaker)) != speaker:
            _log.warning(f"{place}: {speaker!r} and {other!r} count as two speakers. Spell them alike if they are one.")
            return


class _RowReader:
    """Reads the rows of one table, once its columns have their roles."""

    def __init__(self, table: CorpusTable, roles: Roles, finder: AudioFinder, split: str) -> None:
        self._table, self._finder, self._split = table, finder, split
        self._roles = {role: columns for role, columns in roles.items() if columns}
        self._prefixes = {side: f"{side}_" for side in SIDES} if "source_audio" in roles else {"": ""}
        files = (self._value(row, f"{prefix}audio") for row in table.rows for prefix in self._prefixes.values())
        self._file_ids = ids.file_ids(filter(None, files), table.path.parent.resolve())
        # A short row has lost a field, and nothing shows which. It is safe only if none that matter moved.
        needed = [min(columns) for role, columns in self._roles.items() if not role.endswith(("gender", "language"))]
        self._min_width = max(needed, default=0) + 1

    def read(self, row: Row) -> Entry | Rejection:
        place = f"{self._table.path}, line {row.line}"
        cut_id, split = f"{self._table.path.name}:{row.line}", self._split
        try:
            cut_id = self._id(row) or cut_id
            self._check(row)
            split = split or self._split_of(row)
            return Entry(cut_id, place, {side: self._clip(row, p) for side, p in self._prefixes.items()}, split)
        except DataError as error:
            return Rejection(cut_id, f"{place}: {error}", split or None)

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
            names.append(ids.segment_id(self._file_ids[file], self._seconds(row, f"{prefix}start")))
        return ids.pair_id(*names) if len(names) == 2 else names[0]

    def _check(self, row: Row) -> None:
        if row.problem:
            raise DataError(row.problem)
        if any(is_undecoded(row.cell(column)) for columns in self._roles.values() for column in columns):
            raise DataError("it has bytes that do not fit the file's encoding. Retype it, or pass --encoding.")
        if len(row.cells) < self._min_width:
            count = f"{len(row.cells)} field{'s' * (len(row.cells) > 1)}"
            raise DataError(f"{count} where the table has {self._table.width}. Add what is missing.")

    def _split_of(self, row: Row) -> str:
        name = self._value(row, "split").lower()
        if "split" in self._roles and not re.fullmatch(r"\w[\w-]{0,59}", name):
            raise DataError(
                f"the split {name!r} is not one word, such as train. Correct it, or pass --column split= "
                "to keep all rows in one part."
            )
        return SPLITS.get(name, name)

    def _clip(self, row: Row, prefix: str) -> Clip:
        file, text = self._value(row, f"{prefix}audio"), self._value(row, f"{prefix}text")
        for role, value in ((f"{prefix}audio", file), (f"{prefix}text", text)):
            if not value and role in self._roles:
                first = self._roles[role][0]
                column = self._table.label(first) if self._table.names else first + 1
                raise DataError(f"the {role.replace('_', ' ')} in column {column} is empty. Fill it in.")
        if not (path := self._finder.find(file)):
            raise DataError(self._finder.explain_missing(file))
        speaker, language, gender = (
            self._value(row, prefix + role) or self._value(row, role) or None
            for role in ("speaker", "language", "gender")
        )
        clip = Clip(path, self._file_ids[file], text or None, speaker, language, gender)
        if f"{prefix}start" in self._roles or f"{prefix}end" in self._roles:
            clip.start = self._seconds(row, f"{prefix}start") or 0.0
            end = self._seconds(row, f"{prefix}end")
            clip.duration = self._seconds(row, f"{prefix}duration") if end is None else round(end - clip.start, 9)
        elif _SECONDS.fullmatch(self._value(row, f"{prefix}duration")):
            # A duration alone only describes the file, and is often rounded or out of date.
            clip.listed_duration = self._seconds(row, f"{prefix}duration")
        return clip

    def _seconds(self, row: Row, role: str) -> float | None:
        if not (value := self._value(row, role)):
            return None
        if not (time := _SECONDS.fullmatch(unicodedata.normalize("NFKC", value))):
            raise DataError(f"the {role} {value!r} is not a time. Write seconds, such as 61.5, or 1:01.5.")
        return 3600 * int(time[1] or 0) + 60 * int(time[2] or 0) + float(time[3].replace(",", "."))
