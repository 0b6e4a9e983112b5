"""Folders of audio in which each file has a transcript, a JSON object or subtitles of its own."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.ids import FileIds, segment_id
from lhotse_ext.corpora.layouts.companions import (
    SUBTITLE_SUFFIXES,
    TEXT_SUFFIXES,
    ClipTree,
    Companions,
    subtitle_language,
)
from lhotse_ext.corpora.layouts.subtitles import read_cues
from lhotse_ext.corpora.layouts.tables import likely_tables, tables_in, warn_of_unread
from lhotse_ext.corpora.layouts.transcripts import read_record, read_transcript
from lhotse_ext.corpora.lines import tidy
from lhotse_ext.corpora.metadata import describe_clip
from lhotse_ext.corpora.names import list_names, split_audio_suffix
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.errors import ConfigError, DataError, Rejection

_JSON = (".json",)

_log = logging.getLogger(__name__)


class Sidecars(Reader):
    """Makes a cut of each audio file, or of each cue of its subtitles. If none has text, the cuts get none."""

    layout = "audio with a .txt, .lab, .json, .srt or .vtt file of the same name, beside it or in a folder like txt"
    options = ("columns", "encoding", "split_by_folder")

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        # Beside a table, subtitles and JSON files are more likely what it was made from.
        transcribed = _have_text(ClipTree(folder.path), CorpusOptions(), only_plain=bool(likely_tables(folder)))
        if tables_in(folder):
            counts = Counter(transcribed)
            if counts[True] <= counts[False]:
                return []
        elif not any(transcribed):
            return []
        warn_of_unread(likely_tables(folder), "the text files beside the audio")
        return [cls(folder.path)]

    def entries(self, context: Context) -> Iterator[Entry | Rejection]:
        root, options = self.path.resolve(), context.options
        tree = ClipTree(root)
        if options.columns and not any(_has_json(tree)):
            raise ConfigError(f"--column does not apply to {self.path}, which has no table or JSON. Leave it out.")
        needs_text = any(_have_text(tree, options))
        if not needs_text:
            _log.warning(f"{self.path} has no table, and no transcripts for its audio, so the cuts get no text.")
        ids = FileIds(tree.audio_paths(), root)
        for folder, companions in tree.folders():
            for name in sorted(folder.audio_names()):
                path = f"{folder.path}{os.sep}{name}"
                clip = Clip(path, tidy(ids[path]))
                try:
                    yield from _entries_of(clip, name, companions, options, needs_text)
                except DataError as error:
                    yield Entry(clip.file_id, path, {"": clip}, problem=str(error))
            for orphan in companions.orphans() if needs_text else ():
                yield Rejection(tidy(orphan.stem), f"{orphan} has no audio file of the same name. Add one.")


class BareAudio(Sidecars):
    """What a folder of audio is read as when nothing else fits."""

    layout = "audio alone"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        return []


def _have_text(tree: ClipTree, options: CorpusOptions, *, only_plain: bool = False) -> Iterator[bool]:
    """For each audio file, whether a file of its name gives it a text."""
    for folder, companions in tree.folders():
        for name in folder.audio_names():
            if companions.find(name, TEXT_SUFFIXES if only_plain else TEXT_SUFFIXES + SUBTITLE_SUFFIXES):
                yield True
                continue
            clip = Clip(name, name)
            with suppress(DataError):  # If other files have text, this one is rejected when it is read.
                for path in () if only_plain else companions.find(name, _JSON):
                    describe_clip(clip, read_record(path, options.encoding), options)
            yield clip.text is not None


def _has_json(tree: ClipTree) -> Iterator[bool]:
    return (bool(each.find(name, _JSON)) for folder, each in tree.folders() for name in folder.audio_names())


def _entries_of(clip: Clip, name: str, companions: Companions, options: CorpusOptions, needs_text: bool) -> list[Entry]:
    transcript = _only(companions.find(name, TEXT_SUFFIXES))
    subtitles = None if transcript else _only(companions.find(name, SUBTITLE_SUFFIXES))
    if transcript:
        clip.text = read_transcript(transcript, options.encoding)
    if record := _only(companions.find(name, _JSON)):
        try:
            describe_clip(clip, read_record(record, options.encoding), options)
        except DataError as error:
            if needs_text and not (transcript or subtitles):
                raise
            _log.warning(f"{clip.path} gets nothing from its JSON file: {error}")
    if subtitles:
        return _cue_entries(clip, subtitles, options.encoding)
    if needs_text and clip.text is None:
        if record:
            raise DataError(f"{record} has no text. Add the key 'text', or name another with --column text=KEY.")
        raise DataError(f"it has no transcript. Put one in {split_audio_suffix(name)[0]}.txt beside it.")
    return [Entry(clip.file_id, clip.path, {"": clip})]


def _only(paths: list[Path]) -> Path | None:
    if len(paths) > 1:
        names = list_names(paths) if paths[0].parent == paths[1].parent else f"{paths[0]}, {paths[1]}"
        raise DataError(f"its text could be in any of {names}. Move all but one away.")
    return paths[0] if paths else None


def _cue_entries(whole: Clip, subtitles: Path, encoding: str | None) -> list[Entry]:
    entries = []
    uses: Counter[str] = Counter()
    for cue in read_cues(subtitles, encoding):
        cut_id = segment_id(whole.file_id, cue.start) if cue.end else f"{subtitles.name}:{cue.line}"
        uses[cut_id] += 1
        if uses[cut_id] > 1:  # Two people may start to speak at once.
            cut_id += f"-{uses[cut_id]}"
        clip = replace(whole, text=cue.text, start=cue.start, duration=round(cue.end - cue.start, 9))
        clip.speaker, clip.language = cue.speaker or whole.speaker, subtitle_language(subtitles) or whole.language
        # Lists, such as a recogniser's segments, describe the whole recording, and would be copied to every cue.
        clip.custom = {key: value for key, value in whole.custom.items() if not isinstance(value, list)}
        entries.append(Entry(cut_id, f"{subtitles}, line {cue.line}", {"": clip}, problem=cue.problem))
    if not entries:
        raise DataError(f"{subtitles} has no cues. Put the subtitles in it.")
    return entries
