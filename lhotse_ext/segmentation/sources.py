"""What is known about a recording before it is heard: its samples, its text, its language and who speaks when."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from lhotse.utils import fastcopy

from lhotse_ext.audio.cut_audio import read_cut
from lhotse_ext.corpora.layouts.sidecars import TURNS_KEY
from lhotse_ext.corpora.lines import read_lines
from lhotse_ext.corpora.scan import ORIGINAL_KEY
from lhotse_ext.errors import DataError
from lhotse_ext.segmentation.outcomes import Span
from lhotse_ext.store.keys import SampleDigest, is_offline
from lhotse_ext.store.manifests import sources_of

# The names of files and of speakers may have spaces, though the format forbids that.
_TURN = re.compile(
    r"SPEAKER\s+(?P<file>.+?)\s+\S+\s+(?P<start>\d*\.?\d+)\s+(?P<duration>\d*\.?\d+)(?:\s+[^\d\s]\S*){2}"
    r"\s+(?P<speaker>.+?)(?:\s+(?:<NA>|<na>|NA|\d\.\d+))*"
)
_OTHER_LINE = re.compile(r"$|[;#]|(?!SPEAKER\s)[A-Z][A-Z/_-]+\s")


class Turn(NamedTuple):
    """Seconds in which one person speaks, whose name may be unknown."""

    start: float
    end: float
    speaker: str | None


@dataclass(frozen=True)
class Source:
    """A cut that is to be segmented. Its times count from the cut's start."""

    cut: DataCut
    text: str | None
    language: str | None
    turns: list[Turn]

    @classmethod
    def of(cls, cut: Cut) -> "Source":
        """Timed supervisions count like subtitles: together they are the text, and their speakers are the turns.

        :raises DataError: clips cannot point into this cut, or its RTTM file is unreadable or does not fit.
        """
        if not isinstance(cut, DataCut) or not cut.has_recording or cut.recording.is_in_memory:
            raise DataError("it is a mix, or has no audio file that clips could point into. Use cuts.save_audios().")
        supervisions = sorted(cut.supervisions, key=lambda each: each.start)
        languages = {each.language for each in supervisions if each.language}
        turns = [Turn(*each) for each in (cut.custom or {}).get(TURNS_KEY, [])]
        if not turns and any(each.speaker for each in supervisions):
            turns = [Turn(each.start, each.end, each.speaker and str(each.speaker)) for each in supervisions]
        text = " ".join(each.text for each in supervisions if each.text)
        return cls(cut, text or None, languages.pop() if len(languages) == 1 else None, _rttm_turns(cut) or turns)

    def read(self, start: float, duration: float, rates: Sequence[int]) -> tuple[dict[int, np.ndarray], Span]:
        """Some seconds at each of the sampling rates, and what they are known again by."""
        piece = fastcopy(self.cut, start=self.cut.start + start, duration=duration)
        digest = SampleDigest(piece.sampling_rate)
        return read_cut(piece, rates, on_block=digest.add), Span(start, duration, str(digest))

    def still_has(self, spans: Sequence[Span]) -> bool:
        """Whether the samples are what they were. Audio that is out of reach is taken to be the same."""
        try:
            return all(self.read(span.start, span.duration, [])[1] == span for span in spans)
        except DataError:
            return is_offline(self.cut)


def _rttm_turns(cut: DataCut) -> list[Turn]:
    """The turns in ``talk.rttm`` or ``talk.wav.rttm``, if one lies beside ``talk.wav``."""
    files = [each["source"] for each in sources_of(cut) if each["type"] == "file"]
    if not files:
        return []
    audio = Path((cut.custom or {}).get(ORIGINAL_KEY) or files[0])
    names = [f"{stem}.{suffix}" for stem in (audio.stem, audio.name) for suffix in ("rttm", "RTTM")]
    if not (path := next(filter(Path.is_file, map(audio.with_name, names)), None)):
        return []
    transforms = [each if isinstance(each, dict) else each.to_dict() for each in cut.recording.transforms or []]
    if any(each["name"] in ("Speed", "Tempo") for each in transforms):
        raise DataError(
            f"its speed was changed, so the times in {path} do not fit. Segment first, and perturb the clips."
        )
    by_file: dict[str, list[Turn]] = {}
    for number, line in enumerate(read_lines(path), 1):
        if turn := _TURN.fullmatch(line.strip()):
            start = float(turn["start"]) - cut.start
            by_file.setdefault(turn["file"], []).append(Turn(start, start + float(turn["duration"]), turn["speaker"]))
        elif not _OTHER_LINE.match(line.strip()):
            raise DataError(
                f"{path}, line {number} is no turn. Write it as: SPEAKER name 1 12.5 3.25 <NA> <NA> ann <NA> <NA>"
            )
    if len(by_file) > 1 and audio.stem not in by_file:
        raise DataError(f"{path} has the turns of several recordings, and none is {audio.stem!r}. Keep only its own.")
    return by_file.get(audio.stem) or next(iter(by_file.values()), [])
