"""From the rows of shards to entries, by the rules that give a table's columns their roles."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lhotse_ext.corpora.compact import CompactMap
from lhotse_ext.corpora.entries import END_TOLERANCE, Clip, Entry
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.corpora.metadata import kept_values
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.packed.roles import AUDIO_ROLES, KEY_COLUMN, assign_packed_roles, role_of
from lhotse_ext.corpora.tables.columns import Roles
from lhotse_ext.corpora.tables.jsonrows import table_of_records
from lhotse_ext.corpora.tables.reading import RowReader
from lhotse_ext.corpora.tables.rows import CorpusTable, Row
from lhotse_ext.errors import DataError

#: The rules of tables know audio by the name of its file, so packed audio gets such a name in its column.
_PACKED_CELL = re.compile(r"<packed (\d+)>\.wav")
_EXAMPLES = 500
_MOST_COLUMNS = 300

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Sample:
    """One row of a shard, or the members of a tar that share a key."""

    #: The shard and the row, for messages.
    place: str
    #: Its id if no column gives one, and the id to use if an earlier sample has taken that.
    name: str
    unique_name: str
    #: The columns that hold no audio, with nested keys spelled out.
    values: dict[str, Any] = field(default_factory=dict)
    #: The columns that do. A string is a path that has yet to be found.
    audio: dict[str, Clip | DataError | str] = field(default_factory=dict)
    problem: str | None = None


class SampleReader:
    """Turns the samples of one corpus into entries, a batch at a time.

    :param path: the corpus's folder or its only shard.
    :param code_columns: the audio columns that hold ready-made codes.
    """

    def __init__(self, path: Path, options: CorpusOptions, code_columns: Sequence[str] = ()) -> None:
        self._path, self._options, self._code_columns = path, options, code_columns
        self._finder = AudioFinder(path if path.is_dir() else path.parent, options.audio_dir)
        self._audio_columns: list[str] = []
        self._columns: set[str] = set()
        self._examples: list[Sample] = []
        self._batch: Sequence[Sample] = []
        self._rows: _SampleRows | None = None
        self._names_taken: dict[str, CompactMap] = defaultdict(CompactMap)
        #: The audio columns that become cuts, once :meth:`learn` has seen some samples.
        self.used_columns: list[str] = []

    def learn(self, samples: Sequence[Sample]) -> None:
        """Give the columns their roles, unless ``samples`` have no column that is new.

        :raises DataError: it is unclear which columns hold the audio or the text.
        """
        novel = []
        for sample in samples:
            if not sample.problem and (new := self._new_columns(sample)):
                self._columns.update(new)
                self._audio_columns += [column for column in sample.audio if column not in self._audio_columns]
                novel.append(sample)
        if not novel:
            return
        self._examples += novel
        others = [sample for sample in samples[:_EXAMPLES] if not sample.problem and sample not in novel]
        self._batch = self._examples + others
        table = table_of_records(self._path, self._records, exact_keys=True)
        roles = assign_packed_roles(table, self._options, self._exists, self._audio_columns, self._code_columns)
        self._rows = _SampleRows(table, roles, self._finder, self._audio_columns)
        names = table.names or []
        used = [names[roles[role][0]] for role in AUDIO_ROLES if roles.get(role)]
        self.used_columns = [column for column in used if column in self._audio_columns]
        if unused := [column for column in self._audio_columns if column not in used]:
            _log.warning(
                f"{self._path}: reading {' and '.join(map(repr, used))}, and passing over the audio in "
                f"{', '.join(map(repr, unused))}. Choose with --column audio=NAME, or for pairs with "
                "--column source_audio=NAME and --column target_audio=NAME."
            )

    def entries(self, samples: Sequence[Sample], split: str) -> Iterator[Entry]:
        """An entry for each sample.

        :param split: the part that their shard belongs to, if any.
        """
        self.learn(samples)
        self._batch = [sample for sample in samples if not sample.problem]
        rows = self._rows
        if rows and rows.ids_are_names:
            for sample in self._batch:
                if self._names_taken[split].claim(sample.name) is not None:
                    sample.name = sample.unique_name
        cells = rows.table.rows() if rows else iter(())
        for sample in samples:
            if sample.problem or not rows:
                yield Entry(sample.name, sample.place, {}, split, sample.problem)
            else:
                yield self._finished(rows.read_sample(sample, next(cells), split), sample)

    def _new_columns(self, sample: Sample) -> list[str]:
        """JSON may have keys without end, such as words. Past a limit, only those that could have a role count."""
        new = [column for column in (*sample.audio, *sample.values) if column not in self._columns]
        room, chosen = _MOST_COLUMNS - len(self._columns), self._options.columns.values()
        return [each for index, each in enumerate(new) if index < room or role_of(each) or each in chosen]

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        cells = {column: f"<packed {index}>.wav" for index, column in enumerate(self._audio_columns)}
        for number, sample in enumerate(self._batch, start=1):
            values = {column: value for column, value in sample.values.items() if column in self._columns}
            yield number, {**values, **cells, KEY_COLUMN: sample.name}

    def _exists(self, cell: str) -> bool:
        return bool(_PACKED_CELL.fullmatch(cell)) or self._finder.exists(cell)

    def _finished(self, entry: Entry, sample: Sample) -> Entry:
        surplus = {column: value for column, value in sample.values.items() if column not in self._columns}
        times_are_chosen = any(role.endswith(("start", "end")) for role in self._options.columns)
        for side, clip in entry.clips.items():
            clip.file_id = f"{entry.id}-{side}" if side else entry.id
            if surplus:
                clip.custom = kept_values(surplus) | clip.custom
            for column in (*self._audio_columns, KEY_COLUMN):  # Their cells were our own making.
                if isinstance(clip.custom.get(column), str):
                    del clip.custom[column]
            if clip.header and not times_are_chosen:
                _ignore_times_in_original(clip, clip.header.num_samples / clip.header.sampling_rate)
        return entry


def _ignore_times_in_original(clip: Clip, seconds: float) -> None:
    """Packed audio is usually cut already, and its times say where it lay in the original recording."""
    if clip.duration is not None and clip.duration < seconds / 2:
        return  # These times cannot stand for the whole of the audio, so they must fit inside it.
    end = None if clip.duration is None else round(clip.start + clip.duration, 9)
    if end is None or end > seconds + END_TOLERANCE:
        if clip.start:
            clip.custom["original_start"] = clip.start
        if end is not None:
            clip.custom["original_end"] = end
        clip.start, clip.duration = 0.0, None


class _SampleRows(RowReader):
    """Reads rows whose audio cells stand for the audio of a sample."""

    def __init__(self, table: CorpusTable, roles: Roles, finder: AudioFinder, audio_columns: list[str]) -> None:
        super().__init__(table, roles, finder)
        self.table, self._audio_columns = table, audio_columns
        self.ids_are_names = (table.names or [])[roles["id"][0]] == KEY_COLUMN
        self._sample = Sample("", "", "")

    def read_sample(self, sample: Sample, row: Row, split: str) -> Entry:
        self._sample, self._split = sample, split
        return self.read(row)

    def place(self, row: Row) -> str:
        return self._sample.place

    def file_id(self, cell: str) -> str:
        return self._sample.name

    def clip_at(self, cell: str) -> Clip:
        if not (packed := _PACKED_CELL.fullmatch(cell)):
            return super().clip_at(cell)
        column = self._audio_columns[int(packed[1])]
        audio = self._sample.audio.get(column)
        if isinstance(audio, DataError):
            raise audio
        if not audio:
            raise DataError(f"it has nothing for {column!r}. Add the audio, or remove the sample.")
        return super().clip_at(audio) if isinstance(audio, str) else replace(audio)
