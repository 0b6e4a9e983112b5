"""What a merge knows of all its cuts: which are the same, whose names collide, and which are kept.

It is in a temporary database, so that memory does not grow with the datasets.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from os.path import abspath, dirname
from typing import Any, NamedTuple

import numpy as np
from lhotse.cut import Cut
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from lhotse_ext.audio.tars import OFFSET_KEY
from lhotse_ext.errors import DataError
from lhotse_ext.faults.fields import spoken_tracks
from lhotse_ext.faults.leaks import FORMER_SPEAKER_KEY
from lhotse_ext.store.fields import arrays_of
from lhotse_ext.store.freshness import recorded_digest
from lhotse_ext.store.manifests import Row, sources_of
from lhotse_ext.store.parts import HELD_OUT_KEY, SIDES, is_held_out, side_of, split_of

_ABOUT_THE_PLACE = {OFFSET_KEY, HELD_OUT_KEY}
_TABLES = """
CREATE TABLE cuts (number INTEGER PRIMARY KEY, input, part, id, place, samples, content, is_kept DEFAULT 1);
CREATE INDEX ids ON cuts (id);
CREATE TABLE lines (number INTEGER PRIMARY KEY, line);
CREATE TABLE voices (speaker, origin, input, PRIMARY KEY (speaker, origin, input)) WITHOUT ROWID;
CREATE TABLE notes (topic PRIMARY KEY, value) WITHOUT ROWID;
"""


class Entry(NamedTuple):
    """A cut of an input. The three digests tell whether it was given twice.

    :param place: of its id and of where its audio is, or its arrays if it has none.
    :param samples: of its audio, if an extraction has recorded that.
    :param content: of its supervisions, its plain values and the names of its fields.
    """

    number: int
    input: int
    part: str
    id: str
    place: int
    samples: int | None
    content: int
    is_kept: bool

    def sounds_like(self, other: "Entry") -> bool:
        return self.samples == other.samples if self.samples and other.samples else self.place == other.place


class Ledger:
    """Cuts are numbered from 0 through all the inputs.

    :param same_speakers: a speaker's name means the same person in every input.
    :ivar renamed: by kind, how many names were changed.
    """

    def __init__(self, same_speakers: bool) -> None:
        self._database, self._same_speakers = sqlite3.connect(""), same_speakers
        self._database.executescript(_TABLES)
        self._run = self._database.execute
        self.renamed: Counter[str] = Counter()

    def __enter__(self) -> "Ledger":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise DataError(
                f"Cannot write the list of the cuts to the temporary folder ({error}). It takes a little more than the "
                "unpacked manifests. Free some space there, or set TMPDIR to another folder, and run again."
            ) from error

    def add(self, number: int, index: int, part: str, cut: Cut) -> None:
        """Enter a cut of the input ``index``."""
        tracks = spoken_tracks(cut)
        arrays = [array for track in tracks for array in arrays_of(track).values()]
        sources = [each["source"] for track in tracks for each in sources_of(track)]
        spans = [(track.start, track.channel, track.has_recording and track.recording.transforms) for track in tracks]
        where = sources or [(array.storage_path, array.storage_key) for array in arrays]
        fields = sorted(name for track in tracks for name in arrays_of(track))
        samples = next(filter(None, (recorded_digest(cut, name) for name in fields)), None)
        custom = {key: value for track in tracks for key, value in (track.custom or {}).items()}
        asked = custom.get("messages")  # One recording may serve several conversations.
        place = _digest(cut.id, where, spans, cut.duration, asked)
        said = [(each.start, each.text, each.speaker, each.language, bool(each.alignment)) for each in cut.supervisions]
        plain = {key for key, value in custom.items() if isinstance(value, str | float | int | list)} - _ABOUT_THE_PLACE
        content = _digest(fields, said, [(key, custom[key]) for key in sorted(plain)])
        values = number, index, part, ascii(cut.id), place, samples and _digest(samples, asked), content
        self._run("INSERT INTO cuts VALUES (?, ?, ?, ?, ?, ?, ?, 1)", values)

        paths = [
            each for each in (*sources, *(array.storage_path for array in arrays)) if each and isinstance(each, str)
        ]
        origins = [ascii(dirname(abspath(path))) for path in paths] + ([samples] if samples else [])  # noqa: PTH100, PTH120
        speakers = {ascii(each.speaker) for each in cut.supervisions if each.speaker}
        voices = [(speaker, origin, index) for speaker in speakers for origin in origins]
        self._database.executemany("INSERT OR IGNORE INTO voices VALUES (?, ?, ?)", voices)

    def namesakes(self, number: int, cut: Cut) -> "Namesakes":
        entries = [Entry(*each) for each in self._run("SELECT * FROM cuts WHERE id = ?", [ascii(cut.id)])]
        if not (own := next((each for each in entries if each.number == number), None)):
            raise DataError("The cuts differ each time they are read. Pass a manifest file or cuts.to_eager().")
        return Namesakes(own, entries)

    def keep(self, number: int, line: bytes) -> None:
        self._run("INSERT INTO lines VALUES (?, ?)", [number, line])

    def drop(self, entries: list[Entry]) -> None:
        self._database.executemany("UPDATE cuts SET is_kept = 0 WHERE number = ?", [[each.number] for each in entries])

    def kept_lines(self) -> Iterator[tuple[str, bytes]]:
        """The part and the manifest's line of each cut that was not dropped, in their order."""
        return self._run("SELECT part, line FROM lines JOIN cuts USING (number) WHERE is_kept ORDER BY number")

    def kept_places(self) -> np.ndarray:
        return np.fromiter((place for (place,) in self._run("SELECT place FROM cuts WHERE is_kept")), np.int64)

    def recall(self, *topic: object) -> Any:
        """What was noted under ``topic``, or None."""
        return (self._run("SELECT value FROM notes WHERE topic = ?", [ascii(topic)]).fetchone() or [None])[0]

    def note(self, value: str | bytes | float, *topic: object) -> None:
        self._run("INSERT OR REPLACE INTO notes VALUES (?, ?)", [ascii(topic), value])

    def tell_apart(self, row: Row, tracks: list[Row], namesakes: "Namesakes") -> None:
        """Rename whatever in a row has the name of something else that came earlier. Partners get the same id.

        :param tracks: the plain cuts that the row is made of.
        """
        own, side = namesakes.own, side_of(namesakes.own.part)
        holder = own.input, sum(each.number < own.number and each[1:3] == own[1:3] for each in namesakes.entries)
        row["id"] = self._claim("cut", "", row["id"], holder, own.input)
        for track in tracks:
            supervisions = track.get("supervisions") or []
            for each in supervisions:
                each["id"] = self._claim("supervision", side, each["id"], holder, own.input)
                if (speaker := each.get("speaker")) and not self._same_speakers:
                    each["speaker"] = self._claim(
                        "speaker", "", speaker, self._first_with(speaker, own.input), own.input
                    )
                    if each["speaker"] != speaker:  # The name from before the first merge is the one that stays.
                        each["custom"] = {FORMER_SPEAKER_KEY: speaker} | (each.get("custom") or {})
            if recording := track.get("recording"):
                audio = _digest(recording["sources"], recording.get("transforms"))
                recording["id"] = self._claim("recording", side, recording["id"], audio, own.input)
                for each in chain(supervisions, filter(None, [track.get("features")])):
                    each["recording_id"] = recording["id"]

    def _claim(self, kind: str, side: str, name: Any, holder: object, index: int) -> Any:
        """The first free name among ``name``, ``name-2`` for the second input, and one with a digest."""
        claimant = ascii((name, holder))
        for candidate in (name, f"{name}-{index + 1}", f"{name}-{xxh3_64_hexdigest(claimant.encode())}"):
            if (present := self.recall(kind, side, str(candidate))) is None:
                self.note(claimant, kind, side, str(candidate))
                self.renamed[kind] += candidate != name
            if present in (None, claimant):
                return candidate
        return candidate

    def _first_with(self, speaker: Any, index: int) -> int:
        """The first input in which this name is known to mean the same person.

        It is where clips of that name share their samples, their folder of audio or their folder of arrays.
        """
        if (first := self.recall("voice", speaker, index)) is None:
            query = "SELECT MIN(b.input) FROM voices a JOIN voices b USING (speaker, origin) "
            query += "WHERE speaker = ? AND a.input = ?"
            (first,) = self._run(query, [ascii(speaker), index]).fetchone()
            first = index if first in (None, index) else self._first_with(speaker, first)
            self.note(first, "voice", speaker, index)
        return first


class Namesakes(NamedTuple):
    """A cut, and all the cuts that have its id."""

    own: Entry
    entries: list[Entry]

    def unit(self, entry: Entry) -> list[Entry]:
        """``entry``, or its whole pair with the source first."""
        if not side_of(entry.part):
            return [entry]
        in_input = (each for each in self.entries if each.input == entry.input and side_of(each.part))
        return sorted(
            (each for each in in_input if split_of(each.part) == split_of(entry.part)), key=lambda each: each.part
        )

    def check_pair(self) -> None:
        sides = tuple(side_of(each.part) for each in self.unit(self.own))
        if sides not in (("",), SIDES):
            raise DataError("Its id is not in each side of the pairs exactly once. Mend the manifests.")

    def earlier_copy(self) -> list[tuple[Entry, Entry]]:
        """The cut or the pair beside an earlier one that has the same audio and serves the same purpose, if any."""
        own, unit = self.own, self.unit(self.own)
        for other in self.entries:
            if other.number >= own.number or not other.is_kept or not other.sounds_like(own):
                continue
            are_for_training = other.input != own.input and not (is_held_out(own.part) or is_held_out(other.part))
            if side_of(other.part) == side_of(own.part) and (other.part == own.part or are_for_training):
                both = list(zip(unit, self.unit(other), strict=True))
                if all(one.sounds_like(two) for one, two in both):
                    return both
        return []


def _digest(*values: object) -> int:
    """It fits SQLite's signed integers."""
    return xxh3_64_intdigest(ascii(values).encode()) >> 1
