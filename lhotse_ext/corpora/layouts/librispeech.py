"""LibriSpeech: ``<split>/<speaker>/<chapter>/<id>.flac``, beside a ``*.trans.txt`` for each chapter.

The cuts are those of Lhotse's own reader, which knows only the published splits and ends at the first bad file.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lhotse_ext.corpora.entries import Entry
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.layouts.keyed import keyed_lines, transcribed_clip
from lhotse_ext.corpora.layouts.tables import likely_tables
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.errors import DataError, Rejection

_SUFFIX = ".trans.txt"


class LibriSpeech(Reader):
    """Reads a split, or one speaker or chapter of it."""

    layout = "LibriSpeech"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        return [cls(folder.path)] if not likely_tables(folder) and _has_transcripts(folder, depth=2) else []

    def entries(self, context: Context) -> Iterator[Entry | Rejection]:
        for path in (path for chapter in Folder(self.path).walk() for path in _transcripts(chapter)):
            finder = AudioFinder(path.parent)
            try:
                for place, cut_id, text in keyed_lines(path, context.options.encoding):
                    entry = transcribed_clip(place, cut_id, text, cut_id, finder)
                    entry.clips[""].speaker, entry.clips[""].language = cut_id.partition("-")[0], "English"
                    yield entry
            except DataError as error:
                yield Rejection(path.name, str(error))


def _transcripts(folder: Folder) -> list[Path]:
    return [folder.path / name for name in sorted(name for name in folder.names() if name.endswith(_SUFFIX))]


def _has_transcripts(folder: Folder, depth: int) -> bool:
    below = folder.subfolders if depth else []
    return bool(_transcripts(folder)) or any(_has_transcripts(Folder(path), depth - 1) for path in below)
