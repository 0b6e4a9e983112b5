"""Finding the training cuts whose recording is also held out, at a cost that every run can afford.

A cut is such a leak if it shares most of its span in one file with a held-out cut, or if it has the same samples.
Only cuts of exactly one length can have the same samples, so most are never read. Copies at another gain or in a lossy
format take fingerprints of all the audio, which ``analyze --audio`` computes.
"""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from lhotse.array import TemporalArray
from lhotse.cut import Cut
from lhotse.utils import fastcopy
from xxhash import xxh3_128

from lhotse_ext.audio.cut_audio import read_blocks
from lhotse_ext.audio.samples import mean_of_channels
from lhotse_ext.audio.tars import OFFSET_KEY
from lhotse_ext.errors import DataError
from lhotse_ext.faults.catalogue import Check, Fault
from lhotse_ext.faults.fields import is_local, spoken_tracks
from lhotse_ext.faults.transcripts import check_times
from lhotse_ext.store.fields import load_field
from lhotse_ext.store.freshness import recorded_digest
from lhotse_ext.store.provenance import Provenance

#: In a supervision's ``custom``, the name that its speaker had before ``merge`` told them apart from a namesake.
FORMER_SPEAKER_KEY = "speaker_before_merge"

_OPENING_SECONDS = 0.25


class Twin(NamedTuple):
    """A held-out cut."""

    part: str
    id: str


class HeldOut:
    """The recordings of the parts that are not trained on. Their cuts are kept in memory, without supervisions.

    :param parts: the cuts of each, by its name.
    """

    def __init__(self, parts: Mapping[str, Iterable[Cut]]) -> None:
        self._by_source: dict[tuple, list[tuple[float, float, Twin]]] = defaultdict(list)
        self._by_length: dict[int, list[tuple[Speech, Twin]]] = defaultdict(list)
        self._indices: dict[tuple[int, str], dict[str | None, Twin]] = {}
        for part, cuts in parts.items():
            for cut in cuts:
                for speech in speech_in(cut):
                    twin = Twin(part, str(cut.id))
                    for source, start, end in speech.spans():
                        self._by_source[source].append((start, end, twin))
                    self._by_length[speech.length].append((speech, twin))

    def check(self, cut: Cut) -> None:
        """Raise :class:`DataError` for a training cut whose recording is held out."""
        if twin := self.twin_of(cut):
            raise Fault(Check.LEAKED_RECORDING, "", f"the same recording as {twin.id} in {twin.part}")

    def twin_of(self, cut: Cut) -> Twin | None:
        """The first held-out cut that has the same recording as ``cut``."""
        for speech in speech_in(cut) if self._by_length else ():
            if twin := self._overlapping(speech) or self._equal(speech):
                return twin
        return None

    def _overlapping(self, speech: "Speech") -> Twin | None:
        for source, start, end in speech.spans():
            for other_start, other_end, twin in self._by_source.get(source, ()):
                if mostly_overlap(start, end, other_start, other_end):
                    return twin
        return None

    def _equal(self, speech: "Speech") -> Twin | None:
        """The first kind of digest that all cuts of this length have decides. The cheapest is tried first."""
        for kind in ("recorded", "opening", "array") if speech.length in self._by_length else ():
            if (digest := getattr(speech, kind)) is None:
                continue
            index = self._index(speech.length, kind)
            twin = index.get(digest)
            if twin and kind == "opening":
                twin = self._index(speech.length, "samples").get(speech.samples) if speech.samples else None
            if twin or None not in index:
                return twin
        return None

    def _index(self, length: int, kind: str) -> dict[str | None, Twin]:
        """The held-out cuts of one length by one kind of digest, which is computed when first asked for."""
        if (length, kind) not in self._indices:
            held_out = reversed(self._by_length[length])
            self._indices[length, kind] = {getattr(speech, kind): twin for speech, twin in held_out}
        return self._indices[length, kind]


def mostly_overlap(start: Any, end: Any, other_start: Any, other_end: Any) -> Any:
    """Whether two spans, or arrays of them, share over half of the shorter one, whose middle the other then holds.

    Neighbouring segments of a long recording often overlap a little, which leaks nothing.
    """
    middle, other_middle = (start + end) / 2, (other_start + other_end) / 2
    return ((other_start < middle) & (middle < other_end)) | ((start < other_middle) & (other_middle < end))


def speakers_of(cut: Cut) -> frozenset[str]:
    """The speakers that a cut's supervisions name."""
    names = (str(each.speaker) for each in cut.supervisions if each.speaker is not None)
    return frozenset(name for name in names if name.strip())


def former_names(cut: Cut) -> dict[str, str]:
    """For each of a cut's speakers whom ``merge`` has told apart from a namesake, the name that the two had."""
    renamed = (each for each in cut.supervisions if FORMER_SPEAKER_KEY in (each.custom or {}))
    return {str(each.speaker): str(each.custom[FORMER_SPEAKER_KEY]) for each in renamed}


def speech_in(cut: Cut) -> Iterator["Speech"]:
    """The speech in a cut. Noise that was mixed in has no supervisions, and may well be in every split."""
    tracks = spoken_tracks(cut)
    for track in [each for each in tracks if each.supervisions] or tracks[:1]:
        try:
            check_times(track)
        except DataError:  # That is an error of its own.
            continue
        yield Speech(fastcopy(track, supervisions=[]))


@dataclasses.dataclass
class Speech:
    """A plain cut and its digests. Each is None if it cannot be had."""

    cut: Cut

    @property
    def length(self) -> int:
        """In tenths of a millisecond."""
        return round(self.cut.duration * 10_000)

    def spans(self) -> Iterator[tuple[tuple, float, float]]:
        """Each channel of a source, with the cut's start and end as shares of it, which a change of speed keeps."""
        cut = self.cut
        if not cut.has_recording or not cut.recording.duration:
            return
        wanted = cut.channel if isinstance(cut.channel, list) else [cut.channel]
        start, end = cut.start / cut.recording.duration, (cut.start + cut.duration) / cut.recording.duration
        for source in cut.recording.sources:
            if source.type in ("file", "url", "command"):
                name = os.path.normpath(source.source) if source.type == "file" else source.source
                for channel in set(wanted) & set(source.channels):
                    yield (name, (cut.custom or {}).get(OFFSET_KEY), source.channels.index(channel)), start, end

    @cached_property
    def recorded(self) -> str | None:
        """Of all the samples, as an extraction recorded it."""
        return next(filter(None, (recorded_digest(self.cut, name) for name in self._fields())), None)

    @cached_property
    def opening(self) -> str | None:
        """Of the first samples, which tell nearly all clips apart."""
        return self._digest(min(self.cut.duration, _OPENING_SECONDS), "silent")

    @cached_property
    def samples(self) -> str | None:
        """Of all the samples. Silence is no recording of anything, so it has none."""
        return self._digest(self.cut.duration, None)

    @cached_property
    def array(self) -> str | None:
        """Of the narrowest extracted array, for cuts whose samples cannot be had."""
        name = min(self._fields(), key=lambda name: (self.cut.custom[name].shape[1:], name), default="")
        try:
            values = load_field(self.cut, name)
        except (ValueError, OSError):  # It has none, or that is an error of its own.
            return None
        return xxh3_128(values.tobytes()).hexdigest() if values.size and values.min() < values.max() else None

    def _fields(self) -> list[str]:
        """The extracted fields that have frames."""
        names = [name for name, value in (self.cut.custom or {}).items() if isinstance(value, TemporalArray)]
        return [name for name in names if Provenance.of(self.cut, name).extractor]

    def _digest(self, seconds: float, of_silence: str | None) -> str | None:
        if not is_local(self.cut):
            return None
        digest, is_silent = xxh3_128(), True
        try:
            for block in read_blocks(fastcopy(self.cut, duration=seconds)):
                digest.update(mean_of_channels(block).tobytes())
                is_silent = is_silent and not block.any()
        except DataError:  # Whatever reads the audio reports that.
            return None
        return of_silence if is_silent else digest.hexdigest()
