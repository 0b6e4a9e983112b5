"""Reading whatever the user calls a corpus: its readers' records become entries, pass the gate and become cuts."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from lhotse import CutSet
from tqdm import tqdm

from lhotse_ext.audio.decoded_copies import headers_and_copies
from lhotse_ext.audio.tars import OFFSET_KEY
from lhotse_ext.corpora.entries import entry_of, name_of
from lhotse_ext.corpora.gate import AudioTally, Gate, ReadAgain, RefusalError
from lhotse_ext.corpora.hub import local_corpus
from lhotse_ext.corpora.layouts import PACKED_LAYOUTS
from lhotse_ext.corpora.layouts.finding import find_readers
from lhotse_ext.corpora.layouts.lhotse_manifests import StoredCuts
from lhotse_ext.corpora.layouts.sidecars import Sidecars
from lhotse_ext.corpora.layouts.tables import MAIN_TABLES
from lhotse_ext.corpora.lines import is_undecoded
from lhotse_ext.corpora.names import has_audio_suffix
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.corpora.records import Audio, CutRow, ReadyCut, Record
from lhotse_ext.errors import ConfigError, DataError, Rejection, describe_rejections
from lhotse_ext.store.parts import HELD_OUT_KEY, is_held_out

_BATCH_SIZE = 256
#: With ``whole_recordings``, a cut of a decoded copy has the original's path under this key.
ORIGINAL_KEY = "decoded_from"

_log = logging.getLogger(__name__)

#: Cuts, each with the name of its part.
Rows = Iterator[tuple[str, CutRow]]
T = TypeVar("T")


@dataclass
class Corpus:
    """The usable cuts of a corpus, and what was left out.

    :param parts: the cuts by part. The key is ``""`` if there is one part; otherwise the keys are
        ``"source"`` and ``"target"`` (with equal ids in equal order), splits such as ``"train"``, or both,
        as in ``"train_source"``.
    :param rejected: the rows or files that gave no cut, each with its place, cause and remedy.
    """

    parts: dict[str, CutSet] = field(default_factory=dict)
    rejected: list[Rejection] = field(default_factory=list)


def read_corpus(path: str | Path, options: CorpusOptions | None = None) -> Corpus:
    """Read a corpus into CutSets in memory, leaving out the rows that cannot be used.

    :param path: a corpus folder, a table or a Lhotse manifest. Cut manifests and Shar folders are opened
        lazily and passed through unchecked.
    :param options: overrides for what is otherwise inferred.
    :raises DataError: if the corpus is ambiguous or none of it is usable.
    :raises ConfigError: if ``path`` does not exist or an option does not fit the corpus.
    """

    def collect(rows: Rows) -> dict[str, CutSet]:
        by_part = defaultdict(list)
        for part, row in rows:
            by_part[part].append(row)
        return {part: CutSet.from_dicts(each) for part, each in by_part.items()}

    scan = CorpusScan(path, options)
    return Corpus(scan.read(collect) | {reader.part: reader.open() for reader in scan.stored}, scan.rejected)


class CorpusScan:
    """A corpus whose layout is known, and which is read a batch of rows at a time.

    :param output_dir: where audio may be copied if it cannot be read in place.
    :param keep_held_out_name: whether the only split keeps its name if that is one such as ``test``. Otherwise its
        part is ``""``, and its cuts record the name.
    :param whole_recordings: see :class:`Context`. The corpus may then also be one audio file.
    """

    def __init__(
        self,
        corpus: str | Path,
        options: CorpusOptions | None,
        output_dir: Path | None = None,
        *,
        keep_held_out_name: bool = False,
        whole_recordings: bool = False,
    ) -> None:
        self._options, self._output_dir = options or CorpusOptions(), output_dir
        self._path, subset = local_corpus(corpus, self._options.subset)
        self._options = replace(self._options, subset=subset)
        self._whole_recordings = whole_recordings
        is_audio = whole_recordings and has_audio_suffix(self._path.name) and self._path.is_file()
        together = self._options.split_by_folder is False
        self.readers: list[Reader] = [Sidecars(self._path)] if is_audio else find_readers(self._path, together)
        self._keep_held_out_name, self._held_out_name = keep_held_out_name, ""
        if len(self.readers) == 1 and self._drops_name(self.readers[0].part):
            self.readers = [replace(self.readers[0], part="")]
        _refuse_unused(self._options, self.readers)
        #: The parts that are cuts already. :meth:`read` leaves them out.
        self.stored = [reader for reader in self.readers if isinstance(reader, StoredCuts)]
        #: What :meth:`read` has rejected so far.
        self.rejected: list[Rejection] = []

    def read(self, consume: Callable[[Rows], T]) -> T:
        """Hand the cuts to ``consume``, and return its result.

        It must keep nothing unless the cuts run out. The gate may refuse the corpus after the last one, or have it
        read again, and then ``consume`` is called again too.

        :raises DataError: if the corpus is refused or has nothing usable.
        """
        gates = {reader: Gate(reader, self._options) for reader in self.readers if reader not in self.stored}
        while True:
            try:
                return consume(self._rows(gates))
            except ReadAgain:
                self.rejected.clear()

    def _drops_name(self, only_split: str) -> bool:
        if not is_held_out(only_split):
            return True
        self._held_out_name = "" if self._keep_held_out_name else only_split
        return not self._keep_held_out_name

    def _rows(self, gates: dict[Reader, Gate]) -> Rows:
        tally, empty = AudioTally(), []
        with tqdm(desc="Reading the corpus", unit=" rows", unit_scale=True, delay=2, disable=None) as progress:
            for reader, gate in gates.items():
                row = None
                for row in self._rows_of(reader, gate, tally, progress):
                    yield row
                if row is None:
                    empty.append(reader)
        if len(empty) == len(self.readers):
            if self.rejected:
                raise DataError(f"Nothing in {self._path} is usable. {describe_rejections(self.rejected)}")
            raise DataError(f"{empty[0].path} has no rows of data. Export or download it again.")
        for reader in empty:
            _log.warning(f"{reader.path} has no usable rows, so there is no {reader.part} part.")
        # Any other table that is given by name is a selection, and the audio around it is not its concern.
        if not self.stored and (self._path.is_dir() or self._path.name.lower() in MAIN_TABLES):
            reads_shards = any(isinstance(reader, PACKED_LAYOUTS) for reader in self.readers)  # They count their own.
            tally.report(self._path if self._path.is_dir() else self._path.parent, count_shards=not reads_shards)

    def _rows_of(self, reader: Reader, gate: Gate, tally: AudioTally, progress: tqdm) -> Rows:
        def expect(count: int) -> None:
            progress.total = (progress.total or 0) + count

        context = Context(self._options, self._output_dir, expect, self._drops_name, self._whole_recordings)
        records = iter(reader.records(context))
        gate.open()
        while batch := list(islice(records, _BATCH_SIZE)):
            audio = [(row, each) for row in batch if not isinstance(row, Rejection) for each in row.audio()]
            for _, each in audio:
                tally.add(each.path)
            _read_headers([(row, each) for row, each in audio if not row.problem], context)
            for row in batch:
                for part, cut in self._cuts_of(row, reader, gate):
                    if held_out := self._held_out_name or gate.held_out_name:
                        cut["custom"] = {**(cut.get("custom") or {}), HELD_OUT_KEY: held_out}
                    yield part, cut
            progress.update(len(batch))
        gate.close()

    def _cuts_of(self, row: Record | ReadyCut | Rejection, reader: Reader, gate: Gate) -> list[tuple[str, CutRow]]:
        """The cuts of a row. If it has none, it is added to the rejections."""
        if not isinstance(row, Rejection):
            try:
                return gate.admit(row, entry_of(row)) if isinstance(row, Record) else gate.admit_ready(row)
            except RefusalError:
                raise
            except DataError as error:
                name, split = (name_of(row), gate.turn_away(row)) if isinstance(row, Record) else (row.row["id"], "")
                place = "" if str(error).startswith(row.place) else f"{row.place}: "
                row = Rejection(name, f"{place}{error}", split)
        part = reader.part or row.part or None
        self.rejected.append(replace(row, id=_spelled_out(row.id), reason=_spelled_out(row.reason), part=part))
        return []


def _read_headers(audio: Sequence[tuple[Record | ReadyCut, Audio]], context: Context) -> None:
    """Give each recording its header, and its decoded copy if it needs one, or else its problem."""
    unread = [(row, each) for row, each in audio if each.path and not (each.header or each.problem)]
    found = headers_and_copies({each.path: each.custom.get(OFFSET_KEY) for _, each in unread}, context.copies_folder)
    for row, each in unread:
        if isinstance(outcome := found[each.path], str):
            each.problem = outcome
            continue
        each.header, each.copy = outcome
        if each.copy:
            each.custom = {key: value for key, value in each.custom.items() if key != OFFSET_KEY}
            if context.whole_recordings:
                each.custom[ORIGINAL_KEY] = each.path
            if isinstance(row, ReadyCut):  # Its manifest is passed on as it is.
                each.problem = f"{each.path} cannot be read in place. List it in a table, or give its folder as CORPUS."


def _spelled_out(text: str) -> str:
    """``text`` with each stray byte written out, as in ``caf\\xe9``."""
    return text.encode(errors="backslashreplace").decode().replace("\\udc", "\\x") if is_undecoded(text) else text


def _refuse_unused(options: CorpusOptions, readers: list[Reader]) -> None:
    """Raise ConfigError if an option is set that would do nothing to this corpus."""
    defaults = vars(CorpusOptions())
    # Any manifest may need the permission to run commands later on. The gate obeys the others, in every layout.
    anywhere = ["run_commands", *([] if options.split_by_folder else ["split_by_folder"])]
    if not all(isinstance(reader, StoredCuts) for reader in readers):
        anywhere += ["split_by_folder", *([] if any(options.columns.values()) else ["columns"])]
    for name, value in vars(options).items():
        if value != defaults[name] and name not in anywhere and not any(name in each.options for each in readers):
            flag = "--column" if name == "columns" else f"--{name.replace('_', '-')}"
            raise ConfigError(f"{flag} does not apply to {readers[0].path}, {readers[0].layout}. Leave it out.")
