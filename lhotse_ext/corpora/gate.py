"""What must be true of any corpus, whatever its layout. This catches the spellings and layouts that no reader knows.

- No stretch of a recording has two different transcripts by the same speaker.
- No part holds clips whose paths or columns put them in different splits.
- Times lie inside their recordings, no columns of times go unread, and no id is used twice in a part.
- If the corpus has a file that looks like transcripts, the cuts have text.
- Every audio file is a cut, a rejection or counted aloud.

The gate sees each entry once and keeps only digests. If the last entry casts doubt on the first, the corpus is read
again with that knowledge.
"""

import logging
import os
import re
import string
import zlib
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, pairwise, takewhile
from pathlib import Path

import numpy as np

from lhotse_ext.corpora.compact import CompactMap
from lhotse_ext.corpora.entries import END_TOLERANCE, Clip, Entry, OutsideAudioError, cut_row, listed_split
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.lines import looks_like_transcripts, parse_seconds
from lhotse_ext.corpora.names import AUDIO_FOLDERS, AUDIO_SUFFIXES, SPLITS, part_for, split_named
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.packed.shards import is_numbered
from lhotse_ext.corpora.packed.subsets import ARROW_SUFFIXES, TAR_SUFFIXES
from lhotse_ext.corpora.reader import Reader
from lhotse_ext.corpora.records import BY_ROLE, Audio, CutRow, ReadyCut, Record, as_text
from lhotse_ext.corpora.tables.columns import unknown_times
from lhotse_ext.errors import DataError
from lhotse_ext.store.folder import MANIFEST_NAME
from lhotse_ext.store.parts import is_held_out, part_name

#: Formats that no layout looks for are counted too, since they may be what the user came with.
_COUNTED = (*AUDIO_SUFFIXES, ".aifc", ".amr", ".ape", ".gsm", ".mp2", ".rf64", ".wave", ".wv")
#: A clip's name that begins with a split and goes on with a number, as ``train_001.wav`` or ``test-b7.wav`` does.
_NAME_WITH_SPLIT = re.compile(rf"({'|'.join(SPLITS)})(\d|[-_ .]\w*\d)", re.IGNORECASE)
_NOT_LETTERS = (string.punctuation + " ").encode()

_log = logging.getLogger(__name__)


class ReadAgain(Exception):
    """The gate has learnt something that changes cuts which have passed it already."""


class RefusalError(DataError):
    """A fault that shows in one row, but that spoils the whole corpus."""


class Gate:
    """Judges the entries of one reader."""

    def __init__(self, reader: Reader, options: CorpusOptions) -> None:
        self._reader, self._options, self._place_prefix = reader, options, str(reader.path)
        self._transcripts, self._unread_times = _Transcripts(), _UnreadTimes()
        self._splits = _Splits(reader, options.split_by_folder)
        self.open()

    def open(self) -> None:
        """Begin a pass over the reader's entries."""
        self._places: dict[str, CompactMap] = defaultdict(CompactMap)  # For each split, where each id was used.
        self._cuts, self._outside, self._has_text = 0, 0, False
        self._first_outside = ""
        self._splits.seen.clear()
        self._splits.of_names.clear()

    @property
    def held_out_name(self) -> str:
        """The split such as ``test`` that an earlier pass has found all the clips in, though they make no part."""
        return self._splits.held_out

    def admit(self, record: Record, entry: Entry) -> list[tuple[str, CutRow]]:
        """The entry's cuts, each with the name of its part.

        :raises DataError: if the entry is rejected.
        """
        split = self._splits.split_of(record, entry.split, next(iter(entry.clips.values())).audio)
        try:
            rows = {side: cut_row(entry.id, side, clip) for side, clip in entry.clips.items()}
        except OutsideAudioError as error:
            self._outside += record.columns is not BY_ROLE
            self._first_outside = self._first_outside or f"{record.place}: {error}"
            raise
        self._transcripts.check(record, entry)
        self._unread_times.note(record)
        if entry.has_own_id:
            self._claim_id(split, entry.id, record.place)
        elif (cut_id := self._derived_id(split, entry, record.place)) != entry.id:
            rows = {side: cut_row(cut_id, side, clip) for side, clip in entry.clips.items()}
        self._cuts += 1
        self._has_text = self._has_text or bool(entry.conversation) or any(clip.text for clip in entry.clips.values())
        return [(part_name(split, side) if side else split, row) for side, row in rows.items()]

    def admit_ready(self, cut: ReadyCut) -> list[tuple[str, CutRow]]:
        """The same for a cut of Lhotse's own manifests, which say for themselves what overlaps and what is a part."""
        if problem := cut.problem or next(filter(None, (audio.problem for audio in cut.files)), None):
            raise DataError(problem)
        self._claim_id(self._reader.part, cut.row["id"], cut.place)
        return [(self._reader.part, cut.row)]

    def turn_away(self, record: Record) -> str:
        """The split of a record that is rejected. It counts, or the parts would change while some audio is away."""
        with suppress(DataError):  # The record has been rejected already, and for this very reason perhaps.
            return self._splits.split_of(record, listed_split(record), next(iter(record.audio()), Audio("")))
        return record.split

    def close(self) -> None:
        """End the pass.

        :raises DataError: if the corpus is refused.
        :raises ReadAgain: if another pass is needed.
        """
        self._places.clear()
        if self._outside > self._cuts:  # Then the few segments that fit do so by chance.
            raise DataError(
                f"Most segments lie outside their audio. {self._first_outside} If they are in another unit, pass "
                "--time-unit ms or --time-unit samples. To use whole files, pass --column start= --column end=."
            )
        if columns := self._unread_times.columns():
            raise unknown_times(self._reader.path, " and ".join(map(repr, columns)))
        if self._splits.need_another_pass() | self._transcripts.need_another_pass():
            raise ReadAgain
        wants_text = self._cuts and not self._has_text and "text" not in self._options.columns
        if wants_text and self._reader.path.is_dir() and (path := _unread_transcripts(self._reader.path)):
            raise DataError(
                f"{path} looks like transcripts, but not in a layout that is known, so the cuts would get no text. If "
                "it is a table of audio files and texts, give it as CORPUS. To go without text, pass --column text=."
            )

    def _claim_id(self, split: str, cut_id: str, place: str) -> None:
        if (earlier := self._places[split].claim(cut_id, self._shorten(place))) is not None:
            raise _used_twice(earlier)

    def _derived_id(self, split: str, entry: Entry, place: str) -> str:
        """Claim an id that comes from the audio. It gets a suffix if another speaker or conversation starts there."""
        traits = entry.instruction + entry.conversation
        for clip in entry.clips.values():
            traits += f"|{clip.speaker}|{clip.language}|{clip.duration}"
        digest = f"{zlib.crc32(traits.encode(errors='replace')):08x}"
        earlier = self._places[split].claim(entry.id, f"{self._shorten(place)}\0{digest[:5]}")
        if earlier is None:
            return entry.id
        if earlier.partition("\0")[2] in ("", digest[:5]):
            raise _used_twice(earlier)
        self._claim_id(split, f"{entry.id}-{digest}", place)
        return f"{entry.id}-{digest}"

    def _shorten(self, place: str) -> str:
        return place.removeprefix(self._place_prefix).lstrip(", " + os.sep)


def _used_twice(claim: str) -> DataError:
    place = claim.partition("\0")[0]
    return DataError(f"the id is already used at {place}. Remove one, or give each its own id.")


class _UnreadTimes:
    """Finds two neighbouring columns without a role whose numbers are, in every row, a stretch of its audio."""

    def __init__(self) -> None:
        self._excluded: set[tuple[str, str]] = set()
        self._telling: set[tuple[str, str]] = set()

    def note(self, record: Record) -> None:
        """Compare the numbers in one more record with the length of its audio."""
        for pair in pairwise(record.columns.possible_times):
            if pair not in self._excluded and (header := record.audio()[0].header):
                start, end = (parse_seconds(as_text(record.values.get(column))) for column in pair)
                seconds = header.num_samples / header.sampling_rate
                if start is None or end is None or not start < end <= seconds + END_TOLERANCE:
                    self._excluded.add(pair)
                elif 5 < end < seconds - 1 or start > 5:  # Scores go up to five, and a length reaches the end.
                    self._telling.add(pair)

    def columns(self) -> tuple[str, str] | None:
        """Two such columns, if the records so far have any."""
        return min(self._telling - self._excluded, default=None)


class _Transcripts:
    """Finds the stretches that have two transcripts, in twelve bytes a clip. Nothing shows which of them is right.

    Other speakers, other files and other instructions do not count, so meetings, retakes and microphones pass.
    """

    def __init__(self) -> None:
        self._stretches, self._digests = array("q"), array("I")
        self._recent: deque[tuple[int, int, Clip]] = deque(maxlen=8)
        self._contested: set[int] = set()
        self._is_known = self._is_common = False

    def check(self, record: Record, entry: Entry) -> None:
        """Note an entry in the first pass, and in a later one reject it if it is contested."""
        paths = tuple([clip.audio.path for clip in entry.clips.values()])
        for side, clip in entry.clips.items():
            if not clip.text or not clip.audio.path:
                continue
            voice = hash((paths, side, clip.speaker, clip.language, entry.instruction))
            is_whole = clip.duration is None and (clip.start is None or record.columns is BY_ROLE)
            if clip.start is not None and clip.duration is not None:
                stretch = hash((voice, round(clip.start, 2), round(clip.duration, 2)))
            elif is_whole and not record.columns.possible_times:
                stretch = voice
            else:  # Where an edge may have gone unread, other speakers are more likely turns than a mixture.
                stretch = hash((paths, side, clip.language, entry.instruction, clip.start is None))
            if self._is_known:
                if stretch in self._contested:
                    raise self._explain(record, clip)
                continue
            self._stretches.append(stretch)
            self._digests.append(zlib.crc32(clip.text.lower().encode().translate(None, _NOT_LETTERS)))
            if clip.speaker and clip.start is not None and clip.duration:
                for other_voice, other_stretch, other in self._recent:
                    if other_voice == voice and _contradict(clip, other):
                        self._contested |= {stretch, other_stretch}
                self._recent.append((voice, stretch, clip))

    def need_another_pass(self) -> bool:
        """Whether the first pass has just ended, and has admitted entries that are contested."""
        if self._is_known:
            return False
        stretches, digests = np.asarray(self._stretches), np.asarray(self._digests)
        ordered = np.sort(stretches)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            chosen = np.flatnonzero(np.isin(stretches, repeated))
            chosen = chosen[np.argsort(stretches[chosen])]
            keys, texts = stretches[chosen], digests[chosen]
            self._contested.update(keys[1:][(keys[1:] == keys[:-1]) & (texts[1:] != texts[:-1])].tolist())
        self._is_common = bool(self._contested) and np.isin(stretches, list(self._contested)).mean() > 0.05
        self._is_known, self._stretches, self._digests = True, array("q"), array("I")
        return bool(self._contested)

    def _explain(self, record: Record, clip: Clip) -> DataError:
        speaker = "" if record.columns.possible_times else " by the same speaker"
        fault = f"another row gives the same stretch of {clip.audio.path} a different transcript{speaker}"
        unknown = record.values.keys() - chain.from_iterable(record.columns.roles.values())
        if self._is_common and unknown and record.columns is not BY_ROLE:
            return RefusalError(
                f"{record.place}: {fault}. If one of the columns {', '.join(map(repr, sorted(unknown)[:20]))} tells "
                "the rows apart, give it its role with --column start=NAME, or likewise end, duration, speaker or "
                "instruction. If several speakers talk throughout each file, pass --column start=."
            )
        return DataError(f"{fault}. Remove the wrong one, or give each its times.")


def _contradict(first: Clip, second: Clip) -> bool:
    """Whether two segments share most of the shorter one, but not its words. An interjection is too short to count."""
    (start, length), (other_start, other_length) = ((each.start or 0, each.duration or 0) for each in (first, second))
    shared = min(start + length, other_start + other_length) - max(start, other_start)
    if shared < max(1, 0.6 * min(length, other_length)):
        return False
    texts = ("".join(re.findall(r"\w", (each.text or "").lower())) for each in (first, second))
    shorter, longer = sorted(texts, key=len)
    runs = [shorter[index : index + 4] for index in range(max(1, len(shorter) - 3))]
    return sum(run in longer for run in runs) < 0.2 * len(runs)


class _Splits:
    """Gives each entry its split, and sees to it that no part mixes splits.

    :param by_folder: whether the audio's folders make the parts; None if they do where they are named after splits.
    """

    def __init__(self, reader: Reader, by_folder: bool | None) -> None:
        self._path, self._part, self._by_folder = reader.path, reader.part, by_folder
        self._root = (reader.path if reader.path.is_dir() else reader.path.parent).resolve()
        self._root_steps = [self._root.drive, *self._root.parts[1:]]
        self._split_of_folder = lru_cache(1024)(self._find_split)
        self._holds_splits = lru_cache(1024)(_holds_splits)
        #: For each part, the kinds of split that its clips' folders name, each with a folder to show for it.
        self.seen: dict[str, dict[str, str]] = defaultdict(dict)
        self._listed: dict[str, str] = {}
        #: How many clips' own names begin with each split, or with none. A folder that names a split comes first.
        self.of_names: Counter[str] = Counter()
        self._by_name = False
        #: The split, such as ``test``, whose folder holds all the audio of a corpus without parts.
        self.held_out = ""

    def split_of(self, record: Record, listed: str, audio: Audio) -> str:
        """A record's split: by its table's or shard's name, or else as its column lists it, or else by its folder."""
        split = self._part or record.split or listed
        kind = split_named(listed) if listed != split else ""
        if kind and self._listed.setdefault(split, split_named(split) or kind) != kind:
            raise RefusalError(
                f"{record.place}: its column of splits says {listed!r}, but it would go to the part {split}. "
                "Move the row, or pass --column split= to go by the names of the files alone."
            )
        if self._by_folder is False or audio.source_type == "command":
            return split
        # Where audio is missing, its id still has the folders that the corpus gave.
        folder, _, file = (audio.path or f"{self._root}{os.sep}{audio.id.replace('/', os.sep)}").rpartition(os.sep)
        name = self._split_of_folder(folder)
        if not split:
            found = None if name else _NAME_WITH_SPLIT.match(file)
            named = SPLITS[found[1].lower()] if found else ""
            if self._by_name:
                return named
            self.of_names[named] += 1
        if self._by_folder and not split:
            if not name:
                raise DataError(f"{audio.path} is in no folder that could name its split. Move it into one.")
            return name
        if audio.path or _kind_of_folder(name):
            self.seen[split].setdefault(_kind_of_folder(name) or name, folder)
        return split

    def need_another_pass(self) -> bool:
        """Whether the folders, or else the clips' names, turn out to show splits.

        :raises DataError: if they are, but cannot make the parts.
        """
        for part, kinds in self.seen.items():
            named = [kind for kind in kinds if kind in SPLITS]
            if len(named) > 1 if part else named and len(kinds) > 1:
                if not part and "" not in kinds:
                    self._by_folder = True
                    return True
                first, second = [kinds[kind] for kind in dict.fromkeys([*named, *kinds])][:2]
                remedy = "" if part else " For a part for each folder, pass --split-by-folder."
                raise DataError(
                    f"{self._path}: {f'the part {part}' if part else 'one part'} would hold the audio of both {first} "
                    f"and {second}, which look like different splits.{remedy} If they belong together, pass "
                    "--no-split-by-folder."
                )
        return self._by_folder is None and (self._names_are_splits() or self._is_newly_held_out())

    def _names_are_splits(self) -> bool:
        named = sorted(self.of_names.keys() - {""})
        if len(named) < 2 or 5 * self.of_names[""] > self.of_names.total():  # Then they are trains and test tones.
            return False
        if self.of_names[""]:
            raise DataError(
                f"{self._path}: the clips' names put them in {' and '.join(named)}, but {self.of_names['']:,} name no "
                "split. Rename those or, if all belong together, pass --no-split-by-folder."
            )
        self._by_name = True
        return True

    def _is_newly_held_out(self) -> bool:
        if self.held_out or list(self.seen) != [""] or len(self.seen[""]) != 1:
            return False
        [(kind, folder)] = self.seen[""].items()
        if is_held_out(kind) and Path(folder).is_relative_to(self._root):
            self.held_out = kind
        return bool(self.held_out)

    def _find_split(self, folder: str) -> str:
        """The first folder on the way from the corpus to ``folder`` that is a split, or that lies among splits."""
        steps = folder.split(os.sep)  # noqa: PTH206 (pathlib is slow, and each clip may have a folder of its own)
        shared = len(list(takewhile(bool, map(str.__eq__, steps, self._root_steps))))
        parent, names = os.sep.join(steps[:shared]), []  # noqa: PTH118
        for name in steps[shared:]:
            if name.lower() not in AUDIO_FOLDERS:
                # Dev and Val may be speakers, and "night_train" a book.
                if (name.lower() in SPLITS and len(name) > 3) or self._holds_splits(parent or os.sep):
                    return part_for(name)
                names.append(name)
            parent += os.sep + name
        if ".tar" + os.sep in folder and names and names[-1].lower() in SPLITS:  # A tar's folders cannot be listed.
            return part_for(names[-1])
        return part_for(names[0]) if self._by_folder and names else ""


def _kind_of_folder(name: str) -> str:
    return split_named(name.rstrip(string.digits))  # As in ``eval92``.


def _holds_splits(folder: str) -> bool:
    names = []
    with suppress(OSError, ValueError), os.scandir(folder) as entries:  # What cannot be listed shows no splits.
        names = [entry.name for entry in islice((entry for entry in entries if entry.is_dir()), 200)]
    splits = [split for name in names if (split := _kind_of_folder(name))]
    return bool(splits) and (2 * len(splits) >= len(names) or {"train", "test"} <= {name.lower() for name in names})


def _unread_transcripts(root: Path) -> Path | None:
    """A file under ``root`` that may hold what is said in its audio."""
    for folder in Folder(root).walk():
        for path in (folder.path / name for name in folder.names() if not name.lower().endswith(_COUNTED)):
            if path.is_file() and not MANIFEST_NAME.fullmatch(path.name):
                with suppress(OSError), path.open("rb") as file:  # An unreadable file gives no sign.
                    if looks_like_transcripts(path.name, file.read(1 << 16)):
                        return path
    return None


class AudioTally:
    """Remembers which audio files a corpus names, in eight bytes each, in order to count the others aloud."""

    def __init__(self) -> None:
        self._named = array("q")
        self._real_folder = lru_cache(1024)(os.path.realpath)

    def add(self, path: str) -> None:
        """Note a file that a cut or a rejection accounts for."""
        folder, _, name = path.rpartition(os.sep)
        if "\0" not in folder:
            self._named.append(hash((self._real_folder(folder), name)))

    def report(self, root: Path, count_shards: bool) -> None:
        """Warn of the audio files under ``root`` that were never noted, and of the shards there if none was read."""
        np.asarray(self._named).sort()
        counts: Counter[Path] = Counter()
        shards: list[Path] = []
        example = ""
        try:
            for folder in Folder(root).walk():
                real, top = os.path.realpath(folder.path), Path(root, *folder.path.relative_to(root).parts[:1])
                for name in folder.names():
                    if name.lower().endswith(_COUNTED) and not self._has(hash((real, name))):
                        counts[top] += 1
                        example = example or name
                    elif count_shards and name.lower().endswith((*TAR_SUFFIXES, *ARROW_SUFFIXES)):
                        # A lone archive beside audio is what that audio was unpacked from.
                        shards += filter(is_numbered, [folder.path / name])
        except DataError as error:
            _log.warning(f"{error} Audio that the corpus does not list may lie there, or further on.")
        if shards:
            _log.warning(
                f"{len(shards):,} shard(s), such as {shards[0]}, are passed over. If they hold more "
                "clips, give them or their folder as CORPUS."
            )
        if example:
            places = ", ".join(f"{count:,} in {folder}" for folder, count in counts.most_common(5))
            files = "1 audio file is" if counts.total() == 1 else f"{counts.total():,} audio files are"
            _log.warning(
                f"{files} passed over: {places} (such as {example!r}). To use such audio, list it in the corpus "
                "or give its folder as CORPUS; it must be in a supported format."
            )

    def _has(self, key: int) -> bool:
        position = bisect_left(self._named, key)
        return position < len(self._named) and self._named[position] == key
