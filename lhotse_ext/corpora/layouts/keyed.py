"""Lists in which each line is an id and then a value, as Kaldi, LibriSpeech, MLS and AISHELL-1 keep them."""

from collections.abc import Iterator
from pathlib import Path

from lhotse_ext.corpora.compact import CompactMap
from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.lines import is_undecoded, read_lines, tidy
from lhotse_ext.corpora.locating import AudioFinder
from lhotse_ext.errors import DataError


def keyed_lines(path: Path, encoding: str | None) -> Iterator[tuple[str, str, str]]:
    """For each line that is not blank: the file and line, its first word, and the rest, which may be empty."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if words := line.split(maxsplit=1):
            yield f"{path}, line {number}", words[0], words[1].strip() if len(words) > 1 else ""


class KeyedList:
    """The values of such a list by id. If the file does not exist, there are none."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.exists = path, path.is_file()
        self._values = CompactMap()
        for _, key, value in keyed_lines(path, encoding) if self.exists else ():
            earlier = self._values.claim(key, value)
            if earlier not in (None, value) and len(self._values.values(key)) == 1:
                self._values.add(key, value)

    def get(self, key: str) -> str | None:
        """The value for ``key``, or None if it has none.

        :raises DataError: if it has two, or one with stray bytes.
        """
        values = self._values.values(key)
        if len(values) > 1:
            raise DataError(f"{self.path} gives {key} another text on a second line. Remove one of them.")
        return _checked(values[0]) if any(values) else None


def transcribed_clip(place: str, cut_id: str, text: str, reference: str, finder: AudioFinder) -> Entry:
    """The entry for a line of transcripts, whose audio is the file that ``finder`` finds for ``reference``."""
    clip = Clip(finder.find(reference) or "", cut_id)
    entry = Entry(cut_id, place, {"": clip})
    try:
        if not clip.path:
            raise DataError(f"no audio file {finder.root / reference}.flac, nor in another format. Restore it.")
        if not (text := tidy(_checked(text))):
            raise DataError("the text is empty. Fill it in.")
        clip.text = text
    except DataError as error:
        entry.problem = str(error)
    return entry


def _checked(value: str) -> str:
    if is_undecoded(value):
        raise DataError(f"{value[:40]!r} has bytes that do not fit the encoding. Retype it, or pass --encoding.")
    return value
