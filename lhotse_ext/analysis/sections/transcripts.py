"""Text: how long the transcripts are, in any script."""

import re
from operator import itemgetter
from typing import Any

from lhotse_ext.analysis.clips import Clip, Place
from lhotse_ext.analysis.tallies import Distribution
from lhotse_ext.text.transcripts import UNSPACED

_WORD_CHARACTER = re.compile(r"[^\W_]")
_EXAMPLE_CHARACTERS = 200


def count_words(text: str) -> int:
    """Count what stands between spaces and has a letter or digit. In a script without spaces each letter counts."""
    return sum(1 for word in UNSPACED.sub(r" \g<0> ", text).split() if _WORD_CHARACTER.search(word))


def count_letters(text: str) -> int:
    """The number of letters and digits."""
    return len(_WORD_CHARACTER.findall(text))


class Transcripts:
    def __init__(self) -> None:
        self._lengths = {name: Distribution() for name in ("characters", "words", "tokens")}
        self._unspaced = 0
        self._examples: dict[str, dict[str, Any]] = {}

    def add(self, place: Place, clip: Clip) -> None:
        if clip.text_tokens is not None:
            self._lengths["tokens"].add(len(clip.text_tokens))
        if not clip.text:
            return
        self._lengths["characters"].add(len(clip.text))
        self._lengths["words"].add(count_words(clip.text))
        self._unspaced += bool(UNSPACED.search(clip.text))
        example = {"id": place.id, "characters": len(clip.text), "text": clip.text[:_EXAMPLE_CHARACTERS]}
        for name, choose in (("shortest", min), ("longest", max)):
            self._examples[name] = choose(self._examples.get(name, example), example, key=itemgetter("characters"))

    def summary(self) -> dict[str, Any]:
        lengths = {name: each.summary() for name, each in self._lengths.items()}
        return {**lengths, "unspaced": self._unspaced, "examples": self._examples}
