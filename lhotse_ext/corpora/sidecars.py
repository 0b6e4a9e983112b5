"""Folders of audio in which each file has its transcript in a text file beside it."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.ids import file_ids
from lhotse_ext.corpora.lines import is_undecoded, read_lines, tidy
from lhotse_ext.corpora.names import fold_case, has_audio_suffix, is_paperwork, is_visible, split_audio_suffix
from lhotse_ext.errors import DataError, Rejection

#: In order of preference. LibriTTS has the first.
TRANSCRIPT_SUFFIXES = (".normalized.txt", ".txt", ".lab")

_log = logging.getLogger(__name__)


class Sidecar(NamedTuple):
    """An audio file and its transcript. Either may be missing."""

    audio: str | None
    transcript: str | None


def walk_clips(folder: Path) -> Iterator[Sidecar]:
    """The audio files below ``folder`` in order of path, and the transcripts among them that have none."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # A link may lead back up.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(filter(is_visible, folders))
        for names in _match_up(sorted(filter(is_visible, files))):
            yield Sidecar(*(name and f"{parent}{os.sep}{name}" for name in names))


def _match_up(files: list[str]) -> Iterator[tuple[str | None, str | None]]:
    clips = {name: split_audio_suffix(name)[0] for name in files if has_audio_suffix(name)}
    spellings = {fold_case(name): name for name in files} | {name: name for name in files}
    for name, stem in clips.items():
        wanted = (base + suffix for suffix in TRANSCRIPT_SUFFIXES for base in (stem, name))
        found = (spellings.get(text) or spellings.get(fold_case(text)) for text in wanted)
        yield name, next(filter(None, found), None)
    stems = set(map(fold_case, clips.values()))
    for name in files if clips else ():
        if name.lower().endswith(TRANSCRIPT_SUFFIXES) and not (is_sidecar(name, stems) or is_paperwork(name)):
            yield None, name


def is_sidecar(name: str, stems: set[str]) -> bool:
    """Whether a file is named after a clip, as ``a.txt``, ``a.wav.txt`` and ``a.original.txt`` are.

    :param stems: the clips' names without their suffixes, through :func:`fold_case`.
    """
    stem = fold_case(name).rpartition(".")[0]
    return stem in stems or stem.rpartition(".")[0] in stems


def read_sidecars(folder: Path, encoding: str | None, split: str = "") -> list[Entry | Rejection]:
    """One entry or rejection for each audio file. If none has a transcript, the cuts get no text."""
    root = folder.resolve()
    clips = list(walk_clips(root))
    ids = file_ids((clip.audio for clip in clips if clip.audio), root)
    transcribed = any(map(all, clips))
    if not transcribed:
        _log.warning(f"{folder} has no table, and no .txt or .lab beside its audio, so the cuts get no text.")
    entries: list[Entry | Rejection] = []
    for audio, transcript in clips:
        cut_id = tidy(ids[audio] if audio else Path(str(transcript)).stem)
        try:
            if not audio:
                raise DataError(f"{transcript} has no audio file of the same name. Put one beside it.")
            text = _read_transcript(audio, transcript, encoding) if transcribed else None
            entries.append(Entry(cut_id, audio, {"": Clip(audio, cut_id, text)}, split))
        except DataError as error:
            entries.append(Rejection(cut_id, str(error), split or None))
    return entries


def _read_transcript(audio: str, transcript: str | None, encoding: str | None) -> str:
    if transcript is None:
        raise DataError(f"{audio} has no transcript. Put it in {Path(audio).stem}.txt beside it.")
    lines = [line for line in map(tidy, read_lines(Path(transcript), encoding)) if line]
    if not lines:
        raise DataError(f"{transcript} is empty. Put the transcript in it.")
    if any(map(is_undecoded, lines)):
        raise DataError(f"{transcript} has bytes that do not fit its encoding. Name it with --encoding.")
    if all(map(_is_timed_label, lines)):
        raise DataError(f"{transcript} holds timed labels. Put the plain transcript in a .txt file.")
    return " ".join(lines)


def _is_timed_label(line: str) -> bool:
    """Whether a line is ``start end label``, as HTK and Audacity write."""
    return bool(re.match(r"(0|\d{5,}|\d+\.\d+) +(\d{5,}|\d+\.\d+) +\S", line))
