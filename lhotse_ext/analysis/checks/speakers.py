"""Speakers: how long each is heard in each part, and which of them are in several splits."""

from collections import Counter, defaultdict
from typing import Any

from lhotse_ext.analysis.clips import Clip
from lhotse_ext.analysis.ledger import Place
from lhotse_ext.store.parts import split_of

_LISTED = 1000


class Speakers:
    """It is shown the clips of all the parts. It keeps two numbers for each speaker of each."""

    def __init__(self) -> None:
        self._seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))  # By part and speaker.
        self._samples: dict[str, Counter[str]] = defaultdict(Counter)
        self._unnamed: Counter[str] = Counter()
        self._former_names: dict[str, str] = {}

    def add(self, place: Place, clip: Clip) -> None:
        self._unnamed[place.part] += not clip.speakers
        self._former_names |= clip.former_names
        for name in clip.speakers:
            self._samples[place.part][name] += 1
            self._seconds[place.part][name] += _seconds_of(name, clip)

    def summary(self, part: str) -> dict[str, Any]:
        """The lists have the thousand who speak the longest. Every part must have been read."""
        seconds = self._seconds[part]
        names = sorted(seconds, key=lambda name: (-seconds[name], name))
        heard_in: dict[str, set[str]] = defaultdict(set)
        for other, speakers in self._seconds.items():
            if split_of(other) != split_of(part):
                people = set(map(self._person, speakers))
                heard_in[split_of(other)] |= {name for name in names if self._person(name) in people}
        return {
            "count": len(names),
            "unnamed_samples": self._unnamed[part],
            "longest": [
                {"name": name, "samples": self._samples[part][name], "hours": seconds[name] / 3600}
                for name in names[:_LISTED]
            ],
            "shared": {
                split: {
                    "count": len(shared),
                    "hours": sum(seconds[name] for name in names if name in shared) / 3600,
                    "names": [name for name in names if name in shared][:_LISTED],
                }
                for split, shared in heard_in.items()
            },
        }

    def _person(self, name: str) -> str:
        """Namesakes whom ``merge`` has told apart may still be one person."""
        return self._former_names.get(name, name)


def _seconds_of(name: str, clip: Clip) -> float:
    """A clip's only speaker has all of it. Otherwise each has the time of their own supervisions."""
    seconds = clip.duration or 0.0
    if len(clip.speakers) == 1 or clip.cut is None or clip.faults:
        return seconds / len(clip.speakers)
    own = [each for each in clip.cut.supervisions if str(each.speaker) == name]
    return sum(max(min(each.end, seconds) - max(each.start, 0), 0) for each in own)
