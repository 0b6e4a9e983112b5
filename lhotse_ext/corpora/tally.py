"""The rule that no audio is passed over in silence: each file is in a cut, in a rejection, or counted here."""

import logging
import os
from array import array
from bisect import bisect_left
from collections import Counter
from functools import lru_cache
from pathlib import Path

import numpy as np

from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.names import AUDIO_SUFFIXES
from lhotse_ext.errors import DataError

#: Formats that no layout looks for are counted too, since they may be what the user came with.
_SUFFIXES = (*AUDIO_SUFFIXES, ".aifc", ".amr", ".ape", ".gsm", ".m4b", ".mka", ".mp2", ".mp4", ".rf64", ".wave", ".wv")

_log = logging.getLogger(__name__)


class AudioTally:
    """Remembers which audio files a corpus names, in eight bytes each."""

    def __init__(self) -> None:
        self._named = array("q")
        self._real_folder = lru_cache(1024)(os.path.realpath)

    def add(self, path: str) -> None:
        """Note a file that a cut or a rejection accounts for."""
        folder, _, name = path.rpartition(os.sep)
        if "\0" not in folder:
            self._named.append(hash((self._real_folder(folder), name)))

    def report(self, root: Path) -> None:
        """Warn of the audio files under ``root`` that were never noted."""
        np.asarray(self._named).sort()
        counts: Counter[Path] = Counter()
        example = None
        try:
            for folder in Folder(root).walk():
                real = os.path.realpath(folder.path)
                for name in folder.names():
                    if name.lower().endswith(_SUFFIXES) and not self._has(hash((real, name))):
                        counts[folder.path] += 1
                        example = example or folder.path / name
        except DataError as error:
            _log.warning(f"{error} Audio that the corpus does not list may lie there, or further on.")
        if example:
            _log.warning(_describe(root, counts, example))

    def _has(self, key: int) -> bool:
        position = bisect_left(self._named, key)
        return position < len(self._named) and self._named[position] == key


def _describe(root: Path, counts: Counter[Path], example: Path) -> str:
    by_top_folder: Counter[Path] = Counter()
    for folder, count in counts.items():
        by_top_folder[Path(root, *folder.relative_to(root).parts[:1])] += count
    places = ", ".join(f"{count:,} in {folder}" for folder, count in by_top_folder.most_common(5))
    files = "1 audio file is" if counts.total() == 1 else f"{counts.total():,} audio files are"
    return (
        f"{files} passed over: {places} (such as {example.name!r}). To use such audio, list it in the corpus "
        "or give its folder as CORPUS; it must be in a supported format."
    )
