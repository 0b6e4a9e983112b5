"""Folders of audio in which each file has its transcript in a text file beside it."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.ids import file_ids
from lhotse_ext.corpora.lines import is_undecoded, read_lines, tidy
from lhotse_ext.corpora.names import has_audio_suffix, split_audio_suffix
from lhotse_ext.errors import DataError, Rejection

#: In order of preference. LibriTTS has the first.
TRANSCRIPT_SUFFIXES = (".normalized.txt", ".txt", ".lab")

_log = logging.getLogger(__name__)


def walk_clips(folder: Path) -> Iterator[tuple[Path, Path | None]]:
    """Each audio file below ``folder`` with its transcript file, if any, in order of path."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # A link may lead back up.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        spellings = {name.casefold(): name for name in files} | {name: name for name in files}
        for name in sorted(name for name in files if has_audio_suffix(name) and not name.startswith(".")):
            wanted = [
                base + end for end in TRANSCRIPT_SUFFIXES for base in (split_audio_suffix(name)[0], name)
            ]
            found = (spellings.get(text) or spellings.get(text.casefold()) for text in wanted)
            transcript = next(filter(None, found), None)
            yield Path(parent, name), Path(parent, transcript) if transcript else None


def read_sidecars(folder: Path, encoding: str | None, split: str = "") -> list[Entry | Rejection]:
    """One entry or rejection for each audio file. If none has a transcript, the cuts get no text."""
    root = folder.resolve()
    clips = dict(walk_clips(root))
    ids = file_ids(map(str, clips), root)
    transcribed = any(clips.values())
    if not transcribed:
        _log.warning(f"{folder} has no table, and no .txt or .lab beside its audio, so the cuts get no text.")
    entries: list[Entry | Rejection] = []
    for audio, transcript in clips.items():
        cut_id = tidy(ids[str(audio)])
        try:
            text = _read_transcript(audio, transcript, encoding) if transcribed else None
            entries.append(Entry(cut_id, str(audio), {"": Clip(str(audio), cut_id, text)}, split))
        except DataError as error:
            entries.append(Rejection(cut_id, str(error), split or None))
    return entries


def _read_transcript(audio: Path, transcript: Path | None, encoding: str | None) -> str:
    if transcript is None:
        raise DataError(f"{audio} has no transcript. Put it in {audio.with_suffix('.txt').name} beside it.")
    lines = [line for line in map(tidy, read_lines(transcript, encoding)) if line]
    if not lines:
        raise DataError(f"{transcript} is empty. Put the transcript in it.")
    if any(map(is_undecoded, lines)):
        raise DataError(f"{transcript} has bytes that do not fit its encoding. Name it with --encoding.")
    if len(lines) > 1 and all(map(_is_timed_label, lines)):
        raise DataError(f"{transcript} holds timed labels. Put the plain transcript in a .txt file.")
    return " ".join(lines)


def _is_timed_label(line: str) -> bool:
    """Whether a line is ``start end label``, as HTK and Audacity write."""
    words = line.split()
    return len(words) > 2 and all(word.replace(".", "", 1).isdigit() for word in words[:2])
