"""Ids from file names. Stored arrays are found by id, so these rules never change."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from lhotse_ext.corpora.locating import as_posix, is_absolute
from lhotse_ext.corpora.names import AUDIO_FOLDERS, split_audio_suffix


def file_ids(references: Iterable[str], root: Path) -> dict[str, str]:
    """The id for each audio path as it is written in a corpus at ``root``.

    It is the path from ``root`` without its suffix and without folders such as ``wavs``; for a file outside
    ``root``, the bare name. Files that would share an id keep their whole paths instead.
    """
    prefix = root.as_posix().rstrip("/") + "/"
    paths = {reference: as_posix(reference).removeprefix(prefix) for reference in references}
    short = {path: _shorten(path) for path in paths.values()}
    # A name without a suffix is an id already, and may be the same file as a path with one.
    uses = Counter(name for path, name in short.items() if split_audio_suffix(path)[1] or "/" in path)
    return {reference: short[path] if uses[short[path]] < 2 else path.lstrip("/") for reference, path in paths.items()}


def segment_id(file_id: str, start: float | None) -> str:
    """The id of the stretch of a file that begins ``start`` seconds in."""
    return f"{file_id}-{round(start * 1000):08d}" if start else file_id


def pair_id(source_id: str, target_id: str) -> str:
    """The id that both cuts of a pair get if its row has none."""
    return f"{source_id}+{target_id}"


def _shorten(path: str) -> str:
    *folders, name = path.split("/")
    if is_absolute(path) or ".." in folders:
        folders = []
    kept = [folder for folder in folders if folder.lower() not in AUDIO_FOLDERS]
    return "/".join([*kept, split_audio_suffix(name)[0]])
