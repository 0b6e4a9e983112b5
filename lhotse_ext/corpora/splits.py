"""Telling a corpus's splits from the names of its files and folders."""

import logging
import os
import re
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from lhotse_ext.corpora.entries import Entry
from lhotse_ext.corpora.names import AUDIO_FOLDERS, SPLITS, split_named
from lhotse_ext.errors import DataError

_MOST_FOLDERS = 100  # A corpus that has more is divided by speaker or by source, not into splits.

_log = logging.getLogger(__name__)


def part_for(name: str) -> str:
    """The part for a split of any name: ``dev`` for ``Validation``, ``held_out`` for ``held out``."""
    return SPLITS.get(name.lower()) or re.sub(r"[^\w.-]+", "_", name.lower())


def look_like_splits(names: Collection[str]) -> bool:
    """Whether folders with these names are splits, and not speakers of whom one is called Val."""
    splits = [split for name in names if (split := split_named(name))]
    return "train" in splits or 2 * len(splits) >= len(names)


class FolderSplits:
    """The splits that the folders of a corpus's audio suggest, as ``data/train/a.wav`` does.

    :param path: the table or folder that is being read.
    :param enabled: whether to use these splits. If not, they are pointed out once.
    """

    def __init__(self, path: Path, enabled: bool) -> None:
        self._path, self._enabled = path, enabled
        self._root = (path if path.is_dir() else path.parent).resolve()
        self._seen: set[str] | None = set()
        self._split_of_folder = lru_cache(1024)(self._find_split)

    def split_of(self, entry: Entry) -> str:
        """The entry's split, which is empty unless splitting is enabled."""
        path = next(iter(entry.clips.values())).path
        split = self._split_of_folder(path.rpartition(os.sep)[0])
        if self._enabled and not split:
            raise DataError(f"{path} is in no folder that could name its split. Move it into one, such as train.")
        return split if self._enabled else ""

    def _find_split(self, folder: str) -> str:
        inner = Path(os.path.relpath(folder, self._root) if Path(folder).anchor == self._root.anchor else "")
        names = [name for name in inner.parts if name != ".." and name.lower() not in AUDIO_FOLDERS]
        named = [name for name in names if split_named(name)] or names
        split = part_for(named[0]) if named else ""
        if split and not self._enabled:
            self._point_out(split)
        return split

    def _point_out(self, split: str) -> None:
        if self._seen is None or len(self._seen) > _MOST_FOLDERS:
            return
        self._seen.add(split)
        if len(self._seen) > 1 and any(map(split_named, self._seen)) and look_like_splits(self._seen):
            _log.warning(
                f"{self._path}: the audio lies in the folders {' and '.join(sorted(self._seen)[:4])}, but is read as "
                "one part. For a part for each folder, pass --split-by-folder."
            )
            self._seen = None
