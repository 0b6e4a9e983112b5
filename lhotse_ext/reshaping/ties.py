"""Which cuts of a dataset must stay in one part: copies, the halves of a pair, and those of a recording or a speaker.

Only a few numbers are kept of each cut. Cuts are numbered through all the manifests, and a *grouping* is an array that
gives each cut the lowest number in its group.
"""

import sys
from array import array
from collections.abc import Iterator, Mapping
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut
from tqdm import tqdm
from xxhash import xxh3_64_intdigest

from lhotse_ext.errors import DataError
from lhotse_ext.faults.leaks import Speech, former_names, mostly_overlap, speakers_of, speech_in
from lhotse_ext.store.hdf5 import close_files
from lhotse_ext.store.manifests import UNREADABLE, as_cut, checked_cuts, lines_of

_CUTS_PER_REOPENING = 256  # HDF5 caches the index of every array that was read, until the file is closed.


class Marks:
    """A table that grows by rows, each with the number of a ``cut`` and with ``columns`` of :mod:`array`'s types."""

    def __init__(self, **columns: str) -> None:
        self._columns = {name: array(kind) for name, kind in {"cut": "i", **columns}.items()}

    def add(self, *row: Any) -> None:
        for column, value in zip(self._columns.values(), row, strict=True):
            column.append(value)

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self._columns[name])


class Census:
    """What a dataset's cuts have in common, from one pass and a look at the audio of equally long cuts.

    :param manifests: JSON Lines files or CutSets, by part.
    :param seed: goes into the hashes of the ids.
    :ivar ranges: by part, the numbers of its cuts.
    :ivar copies: the grouping of the cuts that :mod:`~lhotse_ext.faults.leaks` takes for one recording.
    :ivar recordings: the hash of each file that a cut takes its speech from, in the column ``key``.
    :ivar speakers: likewise, the hash of each speaker's name, and of any that they had before a merge.
    """

    def __init__(self, manifests: Mapping[str, Path | CutSet], seed: int, progress: bool) -> None:
        self._manifests, self._shows_progress = manifests, progress and sys.stderr.isatty()
        self.ranges: dict[str, slice] = {}
        self.recordings, self.speakers = Marks(key="Q", channels="H", start="d", end="d"), Marks(key="Q")
        ids, seconds, speeches = array("Q"), array("f"), Marks(length="q", recorded="Q")
        for part, manifest in manifests.items():
            first = len(ids)
            for line in self._progress(_entries(manifest), f"Reading {part or 'the'} cuts"):
                try:
                    cut = as_cut(line)
                    self._mark(len(ids), cut, speeches)
                    seconds.append(cut.duration if 0 < cut.duration < np.inf else 0)
                except UNREADABLE as error:
                    raise DataError(
                        f"{manifest}: cut {len(ids) - first + 1} is damaged ({error!r}). Write the manifest again."
                    ) from error
                ids.append(_hash(f"{seed}/{cut.id}"))
            self.ranges[part] = slice(first, len(ids))
        self.ids, self.seconds = np.asarray(ids), np.asarray(seconds)
        self.copies = np.arange(len(ids), dtype=np.int32)
        self._tie_equal_samples(speeches)
        del speeches
        self._tie_overlaps()

    def leaks(self, held_out: np.ndarray) -> np.ndarray:
        """A mask of the other cuts whose recording is among those that the mask ``held_out`` marks."""
        has_held_out = np.zeros(len(held_out), bool)
        has_held_out[self.copies[held_out]] = True
        return has_held_out[self.copies] & ~held_out

    def _mark(self, number: int, cut: Cut, speeches: Marks) -> None:
        for speaker in {*speakers_of(cut), *former_names(cut).values()}:
            self.speakers.add(number, _hash(speaker))
        for speech in speech_in(cut):
            speeches.add(number, speech.length, _hash(speech.recorded))
            channels: dict[tuple[int, float, float], int] = {}  # A bit for each channel of a file.
            for (*file, channel), start, end in speech.spans():
                span = _hash(str(file)), start, end
                channels[span] = channels.get(span, 0) | 1 << channel % 16
            for (key, start, end), bits in channels.items():
                self.recordings.add(number, key, bits, start, end)
            if excerpt := (speech.cut.custom or {}).get("excerpt_of"):  # ``merge`` has given it a file of its own.
                self.recordings.add(number, _hash(str(excerpt["recording"])), 0, 0, 0)
            elif not channels:  # Its audio was dropped, so only the supervisions remember where it came from.
                for name in {str(each.recording_id) for each in cut.supervisions}:
                    self.recordings.add(number, _hash(name), 0, 0, 0)

    def _tie_equal_samples(self, speeches: Marks) -> None:
        """As in :class:`~lhotse_ext.HeldOut`, the first kind of digest that all cuts of a length have decides."""
        cuts, lengths = speeches["cut"], speeches["length"].view(np.uint64)
        undecided = is_shared(lengths)
        for kind in ("recorded", "opening", "array"):
            digests = speeches["recorded"] if kind == "recorded" else self._digests(cuts, undecided, kind)
            undecided &= np.isin(lengths, np.unique(lengths[undecided & (digests == 0)]))
            if kind == "opening":
                digests = self._digests(cuts, (digests != 0) & is_shared(digests + lengths), "samples")
            known = digests != 0
            tie_equal(self.copies, cuts[known], digests[known] + lengths[known])

    def _digests(self, cuts: np.ndarray, wanted: np.ndarray, kind: str) -> np.ndarray:
        """For each stretch of speech, the hash of a digest of :class:`Speech`, or 0 if it has none or is not wanted."""
        digests, chosen = np.zeros(len(cuts), np.uint64), np.zeros(len(self.ids), bool)
        chosen[cuts[wanted]] = True
        if not chosen.any():
            return digests
        lines = compress(chain.from_iterable(map(_entries, self._manifests.values())), chosen)
        speeches: Iterator[Speech] = chain.from_iterable(speech_in(as_cut(line)) for line in lines)
        places = np.flatnonzero(chosen[cuts])
        for count, speech in enumerate(self._progress(speeches, "Looking for copies", len(places))):
            if count % _CUTS_PER_REOPENING == 0:
                close_files()
            if wanted[place := places[count]]:
                digests[place] = _hash(getattr(speech, kind))
        return digests

    def _tie_overlaps(self) -> None:
        cut, key, channels, start, end = (self.recordings[name] for name in ("cut", "key", "channels", "start", "end"))
        order = np.flatnonzero(is_shared(key) & (channels != 0)).astype(np.int32)
        order = order[np.lexsort([column[order] for column in (channels, end, start, key)])]
        # One answer may serve a million questions. Equal spans go first, or each would be compared with all the rest.
        repeats = np.ones(max(len(order) - 1, 0), bool)
        for column in (key, channels, start, end):
            repeats &= column[order[1:]] == column[order[:-1]]
        tie(self.copies, cut[order[1:][repeats]], cut[order[:-1][repeats]])
        order = np.delete(order, np.flatnonzero(repeats) + 1)

        # Each span is compared with the next one, then with the one after that, for as long as those begin within it.
        places, distance, found = np.arange(len(order), dtype=np.int32), 1, []
        while len(places := places[places + distance < len(order)]):
            own, other = order[places], order[places + distance]
            touch = (key[own] == key[other]) & (start[other] < end[own])
            places, own, other, distance = places[touch], own[touch], other[touch], distance + 1
            same = mostly_overlap(start[own], end[own], start[other], end[other]) & (
                channels[own] & channels[other] > 0
            )
            found.append((cut[own[same]], cut[other[same]]))
        if found:
            tie(self.copies, *map(np.concatenate, zip(*found, strict=True)))

    def _progress(self, items: Iterator, title: str, total: int | None = None) -> tqdm:
        return tqdm(items, title, total, leave=False, unit=" cuts", disable=not self._shows_progress)


def lines_in(manifest: Path) -> Iterator[bytes]:
    """The lines of a manifest, each of which is one cut."""
    try:
        with manifest.open("rb") as file:
            yield from lines_of(file)
    except UNREADABLE as error:
        raise DataError(f"{manifest} is damaged ({error}). Copy it again, or write it again.") from error


def _entries(cuts: Path | CutSet) -> Iterator[bytes | Cut]:
    return checked_cuts(cuts) if isinstance(cuts, CutSet) else lines_in(cuts)


def is_shared(keys: np.ndarray) -> np.ndarray:
    """A mask of the ``keys`` that occur more than once."""
    order, shared = np.argsort(keys), np.zeros(len(keys), bool)
    ordered = keys[order]
    repeats = ordered[1:] == ordered[:-1]
    shared[order[1:][repeats]] = shared[order[:-1][repeats]] = True
    return shared


def tie_equal(groups: np.ndarray, cuts: np.ndarray, keys: np.ndarray) -> None:
    """Join the groups of the ``cuts`` that have equal ``keys``."""
    order = np.argsort(keys)
    cuts, keys = cuts[order], keys[order]
    del order
    repeats = keys[1:] == keys[:-1]
    tie(groups, cuts[1:][repeats], cuts[:-1][repeats])


def tie(groups: np.ndarray, cuts: np.ndarray, others: np.ndarray) -> None:
    """Join the group of each of ``cuts`` with that of its counterpart in ``others``."""
    while (apart := groups[cuts] != groups[others]).any():
        cuts, others = groups[cuts[apart]], groups[others[apart]]
        np.minimum.at(groups, np.maximum(cuts, others), np.minimum(cuts, others))
        while ((further := groups[groups]) != groups).any():
            groups[:] = further


def _hash(text: str | None) -> int:
    return 0 if text is None else xxh3_64_intdigest(text.encode(errors="surrogatepass"))
