"""Checking a reader's entries against the audio and against each other, and making their cuts."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lhotse_ext.audio.files import Header
from lhotse_ext.audio.probing import read_headers
from lhotse_ext.corpora.compact import CompactMap
from lhotse_ext.corpora.entries import Clip, CutRow, Entry, ReadyCut, cut_row
from lhotse_ext.corpora.lines import is_undecoded
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.reader import Reader
from lhotse_ext.corpora.splits import FolderSplits
from lhotse_ext.corpora.tally import AudioTally
from lhotse_ext.errors import DataError, Rejection
from lhotse_ext.store.parts import part_name

_log = logging.getLogger(__name__)


class CutBuilder:
    """Turns the entries of one reader into cuts, a batch at a time.

    :param tally: is told of every audio file that an entry names.
    """

    def __init__(self, reader: Reader, options: CorpusOptions, tally: AudioTally) -> None:
        self._reader, self._tally = reader, tally
        self._place_prefix = str(reader.path)
        has_folders = "split_by_folder" in reader.options
        self._splits = FolderSplits(reader.path, options.split_by_folder) if has_folders else None
        self._places: dict[str, CompactMap] = defaultdict(CompactMap)  # For each split, where each id was used.
        self._warned_of_duration = False

    def build(self, entries: Sequence[Entry | ReadyCut | Rejection]) -> Iterator[tuple[str, CutRow] | Rejection]:
        """Each cut with the name of its part, or else a rejection, in the order of the entries."""
        headers = read_headers(path for entry in entries for path in _files_to_probe(entry))
        for entry in entries:
            if isinstance(entry, Rejection):
                yield self._rejection(entry.id, entry.reason, entry.part)
            elif isinstance(entry, ReadyCut):
                yield self._passed_on(entry, headers)
            else:
                yield from self._cuts_of(entry, headers)

    def _cuts_of(self, entry: Entry, headers: dict[str, Header | str]) -> list[tuple[str, CutRow] | Rejection]:
        split = self._reader.part or entry.split
        for clip in entry.clips.values():
            self._tally.add(clip.path)
        try:
            if entry.problem:
                raise DataError(entry.problem)
            if self._splits and not split:
                split = self._splits.split_of(entry)
            rows = {side: self._cut_of(entry, clip, headers) for side, clip in entry.clips.items()}
            self._claim_id(split, entry.id, entry.place)
        except DataError as error:
            return [self._rejection(entry.id, f"{entry.place}: {error}", split)]
        return [(part_name(split, side), row) for side, row in rows.items()]

    def _cut_of(self, entry: Entry, clip: Clip, headers: dict[str, Header | str]) -> CutRow:
        if is_undecoded(clip.path) or is_undecoded(entry.id):
            raise DataError(f"the name of {clip.path} is not UTF-8, so a manifest cannot hold it. Rename it.")
        header = clip.header or headers.get(clip.path)
        if isinstance(header, str):
            raise DataError(header)
        row = cut_row(entry.id, clip, header)
        listed = clip.listed_duration
        if listed is not None and abs(row["duration"] - listed) > 0.5 and not self._warned_of_duration:
            self._warned_of_duration = True
            _log.warning(
                f"{entry.place}: the duration is {listed:g}, but the file lasts {row['duration']:g} s. "
                "Whole files are used; to use parts, add an offset column."
            )
        return row

    def _passed_on(self, cut: ReadyCut, headers: dict[str, Header | str]) -> tuple[str, CutRow] | Rejection:
        for source in cut.row["recording"]["sources"]:
            self._tally.add(str(source["source"]))
        try:
            for header in map(headers.get, cut.files):
                if isinstance(header, str):
                    raise DataError(header)
            self._claim_id(self._reader.part, cut.row["id"], cut.place)
        except DataError as error:
            return self._rejection(cut.row["id"], f"{cut.place}: {error}", None)
        return self._reader.part, cut.row

    def _claim_id(self, split: str, cut_id: str, place: str) -> None:
        short_place = place.removeprefix(self._place_prefix).lstrip(", " + os.sep)
        if (earlier := self._places[split].claim(cut_id, short_place)) is not None:
            raise DataError(f"the id is already used at {earlier}. Remove one, or give each its own id.")

    def _rejection(self, name: str, reason: str, split: str | None) -> Rejection:
        return Rejection(_printable(name), _printable(reason), self._reader.part or split or None)


def _files_to_probe(entry: Entry | ReadyCut | Rejection) -> list[str]:
    if isinstance(entry, Entry) and not entry.problem:
        return [clip.path for clip in entry.clips.values() if clip.path and not clip.header]
    return entry.files if isinstance(entry, ReadyCut) else []


def _printable(text: str) -> str:
    """``text`` with each stray byte written out, as in ``caf\\xe9``."""
    return text.encode(errors="backslashreplace").decode().replace("\\udc", "\\x") if is_undecoded(text) else text
