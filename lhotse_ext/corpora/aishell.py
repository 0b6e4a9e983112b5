"""AISHELL-1: ``wav/<split>/<speaker>/<id>.wav`` and one file of transcripts.

The texts, speakers and language are those of Lhotse's own reader. That one ends at the first damaged file, and
does not list what it leaves out.
"""

from pathlib import Path

from lhotse.recipes.aishell import text_normalize

from lhotse_ext.corpora.entries import Clip, Entry
from lhotse_ext.corpora.lines import is_undecoded, read_lines
from lhotse_ext.corpora.names import is_visible
from lhotse_ext.errors import DataError, Rejection

_TRANSCRIPTS = Path("transcript", "aishell_transcript_v0.8.txt")
_SPLITS = ("train", "dev", "test")


def find_aishell(folder: Path) -> Path | None:
    """The ``data_aishell`` folder, if ``folder`` is one or holds one."""
    return next((root for root in (folder, folder / "data_aishell") if (root / _TRANSCRIPTS).is_file()), None)


def read_aishell(root: Path, encoding: str | None) -> list[Entry | Rejection]:
    """An entry or a rejection for each clip, and a rejection for each transcript that has no clip."""
    root = root.resolve()
    table = root / _TRANSCRIPTS
    lines: dict[str, list[tuple[int, str]]] = {}
    for number, line in enumerate(read_lines(table, encoding), 1):
        if words := line.split():
            lines.setdefault(words[0], []).append((number, text_normalize("".join(words[1:]))))

    clips = [
        (split, path)
        for split in _SPLITS
        for path in sorted((root / "wav" / split).glob("*/*.wav"))
        if is_visible(path.name)
    ]
    _check_unpacked(root / "wav", {path.parent.name for _, path in clips})
    entries = [_entry(split, path, table, lines.get(path.stem, [])) for split, path in clips]
    heard = {path.stem for _, path in clips}
    for cut_id, ((number, _), *_) in lines.items():
        if cut_id not in heard:
            reason = f"{table}, line {number}: no {cut_id}.wav is in {root / 'wav'}. Unpack its speaker's archive."
            entries.append(Rejection(cut_id, reason))
    return entries


def _entry(split: str, path: Path, table: Path, lines: list[tuple[int, str]]) -> Entry | Rejection:
    cut_id = path.stem
    texts = {text for _, text in lines}
    if not any(texts):
        return Rejection(cut_id, f"{path} has no transcript in {table.name}. Add one to use the clip.", split)
    place = f"{table}, line {lines[-1][0]}"
    if len(texts) > 1:
        return Rejection(cut_id, f"{place}: line {lines[0][0]} gives this id another text. Remove one.", split)
    if is_undecoded(text := texts.pop()):
        return Rejection(cut_id, f"{place}: bytes that do not fit the encoding. Mend the line.", split)
    return Entry(cut_id, place, {"": Clip(str(path), cut_id, text, path.parent.name, "Chinese")}, split)


def _check_unpacked(folder: Path, speakers: set[str]) -> None:
    """The download holds one more archive for each speaker."""
    if not speakers and any(folder.glob("*.tar.gz")):
        raise DataError(
            f"The audio in {folder} is still packed. Unpack it there: "
            'for archive in *.tar.gz; do tar -xzf "$archive"; done'
        )
    if not speakers:
        raise DataError(f"{folder} holds no train/<speaker>/<id>.wav. Unpack AISHELL-1 again.")
