"""Pairing each audio file with the files of the same name that hold its transcript.

Those lie beside it, or at the same place in a tree of their own: ``audio/ann/1.wav`` and ``transcript/ann/1.txt``.
"""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from lhotse_ext.corpora.compact import CompactMap
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.names import AUDIO_FOLDERS, fold_case, is_paperwork, split_audio_suffix

#: Each in order of preference. LibriTTS has the first.
TEXT_SUFFIXES = (".normalized.txt", ".txt", ".lab")
SUBTITLE_SUFFIXES = (".srt", ".vtt")
_SUFFIXES = (*TEXT_SUFFIXES, *SUBTITLE_SUFFIXES, ".json")
# Words that say what kind of file a folder holds, and not which clips.
_KIND_OF_FILE = re.compile(
    rf"({'|'.join(AUDIO_FOLDERS)}|wav\d+|wave|sound|speech|recording|clip|ogg|opus|txt|text|trans|transcript(ion)?|script|"
    r"lab|label|annotation|caption|subs|subtitle|srt|vtt|json|meta|metadata|file)s?|\d+k(hz)?"
)
_SUBTITLE_LANGUAGE = re.compile(r"\.(?!wav|ogg|aif|sph)([a-z]{2,3}(?:[-_][A-Za-z0-9]{2,4})?)(?=\.(?:srt|vtt)$)")


class Companions:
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
                    names.add(fold_case(_SUBTITLE_LANGUAGE.sub("", name)), name)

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

    def orphans(self) -> Iterator[Path]:
        """The transcripts and subtitles that no audio file is named like."""
        for folder in self._folders if self._suffixes else ():
            names = (name for name in folder.names() if _suffix_of(name) and not self._audio.belongs_to_audio(name))
            # A JSON file among text files describes the corpus, more likely than a clip that is lost.
            lost = (name for name in names if _suffix_of(name) != ".json" or self._suffixes == {".json"})
            yield from (folder.path / name for name in sorted(lost) if not is_paperwork(name))


class ClipTree:
    """The audio below a folder, with what accompanies it."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folders(self) -> Iterator[tuple[Folder, Companions]]:
        """Each folder that holds audio, in order of path."""
        for folder in Folder(self._root).walk():
            if any(folder.audio_names()):
                yield folder, Companions(folder, self._mirrors.get(self._place(folder), []))

    def audio_paths(self) -> Iterator[str]:
        """The path of every audio file, in no particular order."""
        return (f"{f.path}{os.sep}{name}" for f in Folder(self._root).walk() for name in f.audio_names())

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


def subtitle_language(path: Path) -> str | None:
    """The language in a name such as ``talk.en.vtt``."""
    language = _SUBTITLE_LANGUAGE.search(path.name)
    return language[1] if language else None


def _suffix_of(name: str) -> str | None:
    lower = name.lower()
    if not lower.endswith(_SUFFIXES):
        return None
    return next(filter(lower.endswith, _SUFFIXES))
