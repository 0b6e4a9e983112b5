"""Multilingual LibriSpeech: ``<split>/transcripts.txt`` and ``<split>/audio/<speaker>/<book>/<id>.flac``.

The cuts are those of Lhotse's own reader, which needs all three splits and ends at the first bad line or file.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lhotse_ext.corpora.entries import Entry
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.layouts.keyed import keyed_lines, transcribed_clip
from lhotse_ext.corpora.lines import read_lines
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.corpora.reader import Context, Reader

_TRANSCRIPTS = "transcripts.txt"
_CORPUS_NAME = re.compile(r"mls_([a-z]+)(?:_opus)?")


class MultilingualLibriSpeech(Reader):
    """Reads one split. An id starts with its speaker and its book."""

    layout = "Multilingual LibriSpeech (MLS)"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        table, audio = folder.path / _TRANSCRIPTS, folder.path / "audio"
        if not (table.is_file() and audio.is_dir()):
            return []
        with table.open("rb") as file:  # Any table may have this name, so its ids must lead to the folders.
            ids = re.findall(rb"(\w+?)_(\w+?)_\w+\t", file.read(65536))
        return [cls(folder.path)] if any(Path(audio, *map(bytes.decode, names)).is_dir() for names in ids) else []

    def entries(self, context: Context) -> Iterator[Entry]:
        corpus = self.path.resolve().parent
        name = _CORPUS_NAME.fullmatch(corpus.name)
        genders = _read_genders(corpus / "metainfo.txt", context.options.encoding)
        finder = AudioFinder(self.path, self.path / "audio")
        for place, cut_id, text in keyed_lines(self.path / _TRANSCRIPTS, context.options.encoding):
            folders = cut_id.split("_")[:2]
            entry = transcribed_clip(place, cut_id, text, "/".join([*folders, cut_id]), finder)
            clip = entry.clips[""]
            clip.speaker, clip.gender, clip.language = folders[0], genders.get(folders[0]), name[1] if name else None
            yield entry


def _read_genders(path: Path, encoding: str | None) -> dict[str, str]:
    """The first two columns of ``metainfo.txt``, if it is there."""
    rows = (line.split("|") for line in read_lines(path, encoding)) if path.is_file() else ()
    return {row[0].strip(): row[1].strip() for row in rows if len(row) > 1}
