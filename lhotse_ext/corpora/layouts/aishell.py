"""AISHELL-1: ``wav/<split>/<speaker>/<id>.wav`` and one file of transcripts.

The texts, speakers and language are those of Lhotse's own reader. That one ends at the first damaged file, and
does not list what it leaves out.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lhotse.recipes.aishell import text_normalize

from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.layouts.keyed import KeyedList, keyed_lines
from lhotse_ext.corpora.names import is_visible
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.errors import DataError, Rejection

_TRANSCRIPTS = Path("transcript", "aishell_transcript_v0.8.txt")
_SPLITS = ("train", "dev", "test")


class Aishell(Reader):
    """Rejects each clip that has no transcript, and each transcript that has no clip."""

    layout = "AISHELL-1"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        roots = (folder.path, folder.path / "data_aishell")
        return [cls(root) for root in roots if (root / _TRANSCRIPTS).is_file()][:1]

    def entries(self, context: Context) -> Iterator[Entry | Rejection]:
        audio, table = self.path.resolve() / "wav", self.path / _TRANSCRIPTS
        texts = KeyedList(table, context.options.encoding)
        heard = set()
        for split in _SPLITS:
            for path in sorted((audio / split).glob("*/*.wav")):
                if is_visible(path.name):
                    heard.add(path.stem)
                    yield _entry(split, path, texts)
        if not heard:
            _explain_no_audio(audio)
        for place, cut_id, _ in keyed_lines(table, context.options.encoding):
            if cut_id not in heard:
                yield Rejection(cut_id, f"{place}: no {cut_id}.wav is in {audio}. Unpack its speaker's archive.")


def _entry(split: str, path: Path, texts: KeyedList) -> Entry:
    clip = Clip(str(path), path.stem, speaker=path.parent.name, language="Chinese")
    entry = Entry(path.stem, str(path), {"": clip}, split)
    try:
        if not (words := texts.get(path.stem)):
            raise DataError(f"it has no transcript in {texts.path.name}. Add one to use the clip.")
        clip.text = text_normalize("".join(words.split()))
    except DataError as error:
        entry.problem = str(error)
    return entry


def _explain_no_audio(folder: Path) -> None:
    if any(folder.glob("*.tar.gz")):  # The download holds one more archive for each speaker.
        raise DataError(
            f"The audio in {folder} is still packed. Unpack it there: "
            'for archive in *.tar.gz; do tar -xzf "$archive"; done'
        )
    raise DataError(f"{folder} holds no train/<speaker>/<id>.wav. Unpack AISHELL-1 again.")
