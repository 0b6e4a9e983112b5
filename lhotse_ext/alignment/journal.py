"""The words found so far, kept in a file so that another run need not find them again."""

import hashlib
import json
from pathlib import Path

import numpy as np
from lhotse.supervision import AlignmentItem

FORMAT = 1


class Journal:
    """A file with a line for each clip. Its key covers the model, the audio, the transcript and the language."""

    def __init__(self, path: Path, model: str) -> None:
        self._path = path
        self._model = model
        self._known: dict[str, list[list]] = {}
        if self._path.exists():
            with self._path.open("rb+") as file:
                whole = [line for line in file if line.endswith(b"\n")]  # A killed run can leave half a line.
                file.truncate(sum(map(len, whole)))
            self._known = dict(filter(None, map(_entry, whole)))

    def key(self, samples: np.ndarray, text: str, language: str | None) -> str:
        digest = hashlib.sha256(json.dumps([FORMAT, self._model, text, language]).encode())
        digest.update(samples.tobytes())
        return digest.hexdigest()[:24]

    def get(self, key: str) -> list[AlignmentItem] | None:
        return [AlignmentItem(*item) for item in self._known[key]] if key in self._known else None

    def add(self, key: str, words: list[AlignmentItem]) -> None:
        with self._path.open("a") as file:
            print(json.dumps([key, words]), file=file)


def _entry(line: bytes) -> tuple[str, list[list]] | None:
    """A line's key and words, or None if a power cut has garbled it. That clip is simply aligned again."""
    try:
        key, words = json.loads(line)
    except (ValueError, TypeError):
        return None
    return key, words
