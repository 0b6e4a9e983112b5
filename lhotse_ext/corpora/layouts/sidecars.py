"""Folders of audio in which each file has a transcript, a JSON object or subtitles of its own.

Those lie beside it, or at the same place in a tree of their own: ``audio/ann/1.wav`` and ``transcript/ann/1.txt``.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from lhotse_ext.audio.decoded_copies import header_and_copy
from lhotse_ext.corpora.compact import CompactMap
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.ids import FileIds, segment_id
from lhotse_ext.corpora.layouts.subtitles import spoken_cues
from lhotse_ext.corpora.layouts.tables import likely_tables, tables_in
from lhotse_ext.corpora.lines import MAX_LINE_BYTES, read_lines, read_transcript, tidy
from lhotse_ext.corpora.names import (
    AUDIO_FOLDERS,
    CONTAINER_SUFFIXES,
    VIDEO_SUFFIXES,
    fold_case,
    is_paperwork,
    list_names,
    split_audio_suffix,
)
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.corpora.records import Audio, Record
from lhotse_ext.corpora.tables.columns import labelled_values
from lhotse_ext.corpora.tables.json_rows import read_object
from lhotse_ext.errors import ConfigError, DataError, Rejection

#: Each in order of preference. LibriTTS has the first.
_TEXTS = (".normalized.txt", ".txt", ".lab")
_SUBTITLES = (".srt", ".vtt")
_JSON = (".json",)
_SUFFIXES = _TEXTS + _SUBTITLES + _JSON
# Words that say what kind of file a folder holds, and not which clips.
_KIND_OF_FILE = re.compile(
    rf"({'|'.join(AUDIO_FOLDERS)}|wav\d+|wave|sound|speech|recording|clip|ogg|opus|m4a|mp4|webm|video|txt|text|trans|"
    r"transcript(ion)?|script|lab|label|annotation|caption|subs|subtitle|srt|vtt|json|meta|metadata|file)s?|\d+k(hz)?"
)
#: What players and downloaders put before the suffix of subtitles: a language, the name of a track, and its kind.
_SUBTITLE_TAG = re.compile(
    r"(?:\.(?!(?:wav|ogg|aif|sph|aac|wma|mkv|mov|avi|sdh|cc)\.)"
    r"(?P<language>[a-z]{2,3}(?:[-_][a-z]{2}(?=\.)|(?:[-_][A-Z][a-z]{3})?(?:[-_](?:[A-Z]{2}|\d{3}))?))(?:[-_][\w-]+)?)?"
    r"(?:\.(?:sdh|cc|auto|orig|default|transcript))?(?=\.(?i:srt|vtt)$)"
)
#: Recognisers write these into the .txt file that goes with their subtitles.
_NOT_SAID = re.compile(r"\d --> \d|\[SPEAKER_\d+\]")
#: A whole recording's cut has the start, end and speaker of each of its subtitles under this key, if they name any.
TURNS_KEY = "speaker_turns"
_LONGEST_BOOK = 16 << 20  # Bytes.


class Sidecars(Reader):
    """Makes a cut of each audio file, or of each stretch of speech in its subtitles. The path may be one such file."""

    layout = "audio with a .txt, .lab, .json, .srt or .vtt file of the same name, beside it or in a folder like txt"
    options = ("columns", "encoding")

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        # Beside a table, subtitles and JSON files are more likely what it was made from.
        transcribed = _have_text(_ClipTree(folder.path), CorpusOptions(), only_plain=bool(likely_tables(folder)))
        if tables_in(folder):
            counts = Counter(transcribed)
            return [cls(folder.path)] if counts[True] > counts[False] else []
        return [cls(folder.path)] if any(transcribed) else []

    def records(self, context: Context) -> Iterator[Record | Rejection]:
        if self.path.is_file():
            folder, name = Folder(self.path.parent.resolve()), self.path.name
            audio = Audio(str(folder.path / name), tidy(split_audio_suffix(name)[0]))
            needs_text = context.options.columns.get("text", "") is not None
            yield from _records_of(audio, name, _Companions(folder, []), context, needs_text)
            return
        root, options = self.path.resolve(), context.options
        tree = _ClipTree(root)
        if any(options.columns.values()) and not any(each.find(name, _JSON) for name, each in tree.clips()):
            raise ConfigError(f"--column does not apply to {self.path}, which has no table or JSON. Leave it out.")
        needs_text = options.columns.get("text", "") is not None and any(_have_text(tree, options))
        ids = FileIds(tree.named_paths(), root)
        for folder, companions in tree.folders():
            for name in sorted(tree.clip_names(folder)):
                path = f"{folder.path}{os.sep}{name}"
                audio = Audio(path, tidy(ids[path]))
                try:
                    yield from _records_of(audio, name, companions, context, needs_text)
                except DataError as error:
                    yield Record(path, {"audio": audio}, audio.id, problem=str(error))
            for orphan in companions.orphans() if needs_text else ():
                # It gets the id that its audio would have, by which an extraction keeps the cuts of offline audio.
                stem = _SUBTITLE_TAG.sub("", orphan.name)[: -len(str(_suffix_of(orphan.name)))]
                name = ids[f"{folder.path}{os.sep}{split_audio_suffix(stem)[0]}.wav"]
                yield Rejection(tidy(name), f"{orphan} has no audio file of the same name. Add one.")


class BareAudio(Sidecars):
    """What a folder of audio is read as when nothing else fits."""

    layout = "audio alone"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        return []


def _have_text(tree: "_ClipTree", options: CorpusOptions, *, only_plain: bool = False) -> Iterator[bool]:
    """For each audio file, whether a file of its name gives it a text."""
    for name, companions in tree.clips():
        has_text = bool(companions.find(name, _TEXTS if only_plain else _TEXTS + _SUBTITLES))
        for path in () if has_text or only_plain else companions.find(name, _JSON):
            with suppress(DataError):  # If other files have text, this one is rejected when it is read.
                has_text = has_text or "text" in labelled_values(read_object(path, options.encoding), options)
        yield has_text


def _records_of(audio: Audio, name: str, companions: "_Companions", context: Context, needs_text: bool) -> list[Record]:
    options = context.options
    transcript = _only(companions.find(name, _TEXTS)) if needs_text else None
    limit = _LONGEST_BOOK if context.whole_recordings else MAX_LINE_BYTES
    text = read_transcript(transcript, options.encoding, limit) if transcript else None
    if text and _NOT_SAID.search(text):
        if not companions.subtitles(name):
            raise DataError(f"{transcript} holds times or speakers' labels. Take them out, or give an .srt file.")
        text = None
    subtitles = _only(companions.subtitles(name)) if needs_text and not text else None
    values: dict[str, Any] = {}
    if described_in := _only(companions.find(name, _JSON)):
        try:
            values = labelled_values(read_object(described_in, options.encoding), options)
        except DataError:
            is_the_text = needs_text and not (text or subtitles)
            if is_the_text or not _is_list(described_in, options.encoding):
                raise
    values["audio"] = audio
    if context.whole_recordings:
        values |= {"text": text} if text else {}
        if subtitles := subtitles or next(iter(companions.subtitles(name)), None):
            _add_subtitles(values, subtitles, _language_of(subtitles, name), needs_text and not text, options)
        return [Record(audio.path, values, audio.id)]
    if subtitles:
        return _cue_records(values, subtitles, _language_of(subtitles, name), context)
    if text:
        values["text"] = text
    if needs_text and "text" not in values:
        if described_in:
            raise DataError(f"{described_in} has no text. Add the key 'text', or name another with --column text=KEY.")
        raise DataError(f"it has no transcript. Put one in {split_audio_suffix(name)[0]}.txt beside it.")
    return [Record(audio.path, values, audio.id)]


def _is_list(path: Path, encoding: str | None) -> bool:
    """A list, such as that of a clip's words, does not describe the clip, so nothing is lost without it."""
    return next(filter(None, map(str.strip, read_lines(path, encoding))), "").startswith("[")


def _only(paths: list[Path]) -> Path | None:
    if len(paths) > 1:
        names = list_names(paths) if paths[0].parent == paths[1].parent else f"{paths[0]}, {paths[1]}"
        raise DataError(f"its text could be in any of {names}. Move all but one away.")
    return paths[0] if paths else None


def _cue_records(whole: dict[str, Any], subtitles: Path, language: str | None, context: Context) -> list[Record]:
    audio = whole["audio"]
    audio.header, audio.copy = header_and_copy(audio.path, context.copies_folder)
    # Lists, such as a recogniser's segments, describe the whole recording, and would be copied to every cue.
    shared = {key: value for key, value in whole.items() if not isinstance(value, list)}
    records = []
    uses: Counter[str] = Counter()
    for cue in spoken_cues(subtitles, context.options.encoding, audio.header.num_samples / audio.header.sampling_rate):
        cut_id = segment_id(audio.id, cue.start) if cue.end else f"{subtitles.name}:{cue.line}"
        uses[cut_id] += 1
        if uses[cut_id] > 1:  # Two people may start to speak at once.
            cut_id += f"-{uses[cut_id]}"
        values = shared | {"text": cue.text, "start": cue.start, "end": cue.end}
        values |= {"speaker": cue.speaker} if cue.speaker is not None else {}
        values |= {"language": language} if language else {}
        records.append(Record(f"{subtitles}, line {cue.line}", values, cut_id, problem=cue.problem))
    if not records:
        raise DataError(f"{subtitles} has no cues with words. Put the subtitles in it.")
    return records


def _add_subtitles(
    values: dict[str, Any], subtitles: Path, language: str | None, as_text: bool, options: CorpusOptions
) -> None:
    """Give a whole recording its subtitles' speakers, and with ``as_text`` their words."""
    cues = [cue for cue in spoken_cues(subtitles, options.encoding, math.inf) if not cue.problem]
    if any(cue.speaker for cue in cues):
        values["audio"].custom[TURNS_KEY] = [[cue.start, cue.end, cue.speaker or None] for cue in cues]
    if as_text and not cues:
        raise DataError(f"{subtitles} has no cues with words. Put the subtitles in it.")
    if as_text:
        values["text"] = " ".join(cue.text for cue in sorted(cues, key=lambda cue: cue.start))
        values |= {"language": language} if language else {}


def _language_of(subtitles: Path, audio_name: str) -> str | None:
    """The language in a name such as ``talk.en.vtt``, unless that word is a part of the audio's name too."""
    tag = _SUBTITLE_TAG.search(subtitles.name, len(split_audio_suffix(audio_name)[0]))
    return tag["language"] if tag else None


class _Companions:
    """The transcripts, subtitles and JSON files for the audio in one folder."""

    def __init__(self, audio: Folder, mirrors: list[Path]) -> None:
        self._audio = audio
        self._folders = [audio, *map(Folder, mirrors)]
        self._names = [CompactMap() for _ in self._folders]
        self._suffixes: set[str] = set()
        for folder, names in zip(self._folders, self._names, strict=True):
            for name in folder.names():
                if suffix := _suffix_of(name):
                    self._suffixes.add(suffix)
                    tagged = suffix in _SUBTITLES and not audio.has_clip(name[: -len(suffix)])
                    names.add(fold_case(_SUBTITLE_TAG.sub("", name) if tagged else name), name)

    def find(self, audio_name: str, suffixes: tuple[str, ...]) -> list[Path]:
        """The files for a clip that have the first of ``suffixes`` for which there are any.

        There are several if it is unclear which one is meant, as with subtitles in two languages.
        """
        for suffix in filter(self._suffixes.__contains__, suffixes):
            for wanted in (split_audio_suffix(audio_name)[0] + suffix, audio_name + suffix):
                found = []
                for folder, listing in zip(self._folders, self._names, strict=True):
                    names = listing.values(fold_case(wanted))
                    found += [folder.path / name for name in ([wanted] if wanted in names else sorted(names))]
                    if found and folder is self._audio:
                        break
                if found:
                    return found
        return []

    def subtitles(self, audio_name: str) -> list[Path]:
        """The subtitles that a clip's words could be in. YouTube marks the track that is no translation as orig."""
        found = self.find(audio_name, (".srt",))
        found += [vtt for vtt in self.find(audio_name, (".vtt",)) if vtt.stem not in {srt.stem for srt in found}]
        untagged = [path for path in found if not _language_of(path, audio_name)]
        return untagged or [path for path in found if path.stem.endswith("-orig")] or found

    def orphans(self) -> Iterator[Path]:
        """The transcripts and subtitles that no audio file is named like."""
        for folder in self._folders if self._suffixes else ():
            names = (name for name in folder.names() if _suffix_of(name) and not self._audio.belongs_to_audio(name))
            # A JSON file among text files describes the corpus, more likely than a clip that is lost.
            lost = (name for name in names if _suffix_of(name) != ".json" or self._suffixes == {".json"})
            for name in sorted(lost):
                if not is_paperwork(name) and not self._audio.belongs_to_audio(_SUBTITLE_TAG.sub("", name)):
                    yield folder.path / name


class _ClipTree:
    """The audio below a folder, with what accompanies it."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folders(self) -> Iterator[tuple[Folder, _Companions]]:
        """Each folder that holds audio, in order of path."""
        for folder in Folder(self._root).walk():
            if any(folder.audio_names()):
                yield folder, _Companions(folder, self._mirrors.get(self._place(folder), []))

    def clips(self) -> Iterator[tuple[str, _Companions]]:
        """Each clip's name, with the files that accompany its folder's audio."""
        return ((name, each) for folder, each in self.folders() for name in self.clip_names(folder))

    def clip_names(self, folder: Folder) -> Iterator[str]:
        """The names of a folder's audio files, but for those that the corpus also has converted, as to WAV."""
        return (name for name in folder.audio_names() if not self._is_converted(folder, name))

    def named_paths(self) -> Iterator[str]:
        """The files that ids must tell apart, in no particular order. A video does not change its audio's id."""
        for folder in Folder(self._root).walk():
            for name in folder.audio_names():
                if not (name.lower().endswith(VIDEO_SUFFIXES) and self._is_converted(folder, name)):
                    yield f"{folder.path}{os.sep}{name}"

    def _is_converted(self, folder: Folder, name: str) -> bool:
        return name.lower().endswith(CONTAINER_SUFFIXES) and self._clip_key(folder, name) in self._read_in_place

    @cached_property
    def _read_in_place(self) -> CompactMap:
        keys = CompactMap()
        for folder in Folder(self._root).walk():
            for name in folder.audio_names():
                if not name.lower().endswith(CONTAINER_SUFFIXES):
                    keys.add(self._clip_key(folder, name))
        return keys

    def _clip_key(self, folder: Folder, name: str) -> str:
        return "/".join([*self._place(folder), fold_case(split_audio_suffix(name)[0])])

    @cached_property
    def _mirrors(self) -> dict[tuple[str, ...], list[Path]]:
        """The folders that hold transcripts and no audio, by their place."""
        mirrors: dict[tuple[str, ...], list[Path]] = {}
        for folder in Folder(self._root).walk():
            if not any(folder.audio_names()) and any(map(_suffix_of, folder.names())):
                mirrors.setdefault(self._place(folder), []).append(folder.path)
        return mirrors

    def _place(self, folder: Folder) -> tuple[str, ...]:
        """The words of a folder's path that say which clips it is about: ``ann`` for ``wav_files/ann``."""
        words = re.findall(r"[^\W_]+", fold_case(str(folder.path.relative_to(self._root))))
        return tuple(word for word in words if not _KIND_OF_FILE.fullmatch(word))


def _suffix_of(name: str) -> str | None:
    lower = name.lower()
    if not lower.endswith(_SUFFIXES):
        return None
    return next(filter(lower.endswith, _SUFFIXES))
