"""The one pass over a dataset, which shows each clip to every check."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from lhotse_ext.analysis.checks.agreement import Agreement, Leaks, Models, compare_samples
from lhotse_ext.analysis.checks.codes import Codes
from lhotse_ext.analysis.checks.presence import Presence
from lhotse_ext.analysis.checks.speakers import Speakers
from lhotse_ext.analysis.checks.transcripts import Alignments, Speaking, Transcripts
from lhotse_ext.analysis.checks.values import Values
from lhotse_ext.analysis.clips import Clip
from lhotse_ext.analysis.dataset import Part, UnreadablePart
from lhotse_ext.analysis.ledger import Ledger, Place
from lhotse_ext.analysis.measurements import Measurements, Thresholds
from lhotse_ext.analysis.report.sounds import Sound, sound_of
from lhotse_ext.analysis.tallies import Distribution
from lhotse_ext.faults.catalogue import Check
from lhotse_ext.faults.leaks import HeldOut

if TYPE_CHECKING:
    from lhotse_ext.analysis.recordings.listening import Recordings

_EXAMPLES = 3  # The first samples of each part are shown in full.
_FIRST_VALUES = 7


class Survey:
    """
    :param quick: skip the alignment and cross-field sections.
    :param threads: how many read the recordings; 0 to leave them unread.
    :ivar summaries: by part, its entry in the report.
    :ivar sounds: by part, one for each of the summary's examples.
    """

    def __init__(self, ledger: Ledger, held_out: HeldOut, thresholds: Thresholds, quick: bool, threads: int) -> None:
        self._ledger, self._quick, self._threads = ledger, quick, threads
        self._models, self._leaks = Models(ledger), Leaks(ledger, held_out)
        self._speaking, self._speakers = Speaking(ledger, thresholds), Speakers()
        self._most_seconds = thresholds[Check.TOO_LONG]
        self._recordings: Recordings | None = None
        if threads:
            from lhotse_ext.analysis.recordings import listening  # It loads numba.

            self._recordings = listening.Recordings(ledger, thresholds)
        self._presences: dict[str, Presence] = {}
        self.summaries: dict[str, dict[str, Any]] = {}
        self.sounds: dict[str, list[Sound]] = {}

    def close(self) -> None:
        if self._recordings:
            self._recordings.close()

    @property
    def has_recordings(self) -> bool:
        return any(presence.with_audio for presence in self._presences.values())

    @property
    def is_before_extraction(self) -> bool:
        """Whether only recordings were checked, of a corpus that has no fields yet."""
        has_fields = any(presence.extracted for presence in self._presences.values())
        return bool(self._recordings) and self.has_recordings and not has_fields

    @property
    def trains_on_audio(self) -> bool:
        return any(presence.trains_on_audio for presence in self._presences.values())

    def read(self, part: Part, bar: tqdm) -> None:
        ledger, durations = self._ledger, Distribution(2)
        presence = self._presences[part.name] = Presence(part, ledger)
        sections: dict[str, Any] = {"fields": presence, "text": Transcripts()}
        if not self._quick:
            sections |= {"alignments": Alignments(part.words_name, ledger), "across": Agreement(part, ledger)}
        arrays: dict[tuple[str, str], Codes | Values] = {}
        examples: list[Clip] = []

        for place, clip in self._measured_clips(part):
            for fault in clip.faults:
                ledger.flag_fault(place, fault)
            for section in (*sections.values(), self._models, self._leaks, self._speakers):
                section.add(place, clip)
            for name, each in clip.fields.items():
                key = ("codes" if each.provenance.is_codes else "values", name)
                if key not in arrays:
                    arrays[key] = Codes(name, ledger) if each.provenance.is_codes else Values(name, ledger)
                arrays[key].add(place, clip, each)
            if (seconds := clip.seconds) is not None:
                durations.add(seconds)
                if seconds > self._most_seconds:
                    detail = f"{seconds:,.1f} s (threshold {self._most_seconds:g})"
                    ledger.flag(Check.TOO_LONG, place, "", detail, value=seconds, gravity=seconds)
            if clip.files:
                ledger.enter_files(clip.files)
            if len(examples) < _EXAMPLES:
                examples.append(clip)
            bar.update()
        if not presence.rows:
            ledger.flag_part(Check.EMPTY_DATASET, part.name)

        summary: dict[str, Any] = {"samples": len(presence.rows), "seconds": durations.summary()}
        summary |= {"codes": {}, "values": {}, "alignments": None, "across": None}
        summary |= {name: section.summary() for name, section in sections.items()}
        for (kind, name), section in arrays.items():
            summary[kind][name] = section.summary()
        self.summaries[part.name] = summary | {"examples": list(map(_describe, examples))}
        self.sounds[part.name] = list(map(sound_of, examples))

    def compare_parts(self) -> None:
        """Make the checks that need every part, once all are read."""
        if not self.is_before_extraction:
            for presence in self._presences.values():
                presence.compare(self._presences)
        if self._recordings:
            self._recordings.check_copies(self._leaks)
        self._leaks.check()
        if not self._quick:
            self._models.check()
            compare_samples(self._ledger, self.summaries, self._leaks)
        self._speaking.check()
        for name, summary in self.summaries.items():
            summary["speaking"] = self._speaking.summary(name)
            summary["speakers"] = self._speakers.summary(name)
            summary["recordings"] = self._recordings.summary(name) if self._recordings else None

    def fallbacks(self) -> list[str]:
        """In words, what training will do in place of optional fields that are absent."""
        if self.is_before_extraction:
            return []
        return [line for presence in self._presences.values() for line in presence.fallbacks()]

    def _measured_clips(self, part: Part) -> Iterator[tuple[Place, Clip]]:
        """Enter each clip and its measurements in the ledger, up to where the part breaks off."""
        if self._recordings:
            clips = self._recordings.examine(part.clips(), self._threads)
        else:
            clips = ((clip, None) for clip in part.clips())
        try:
            for clip, found in clips:
                place = self._ledger.enter(part.name, clip.id)
                measured = found.measured if found else Measurements()
                measured.seconds = clip.seconds
                self._speaking.add(place, clip, measured)
                if self._recordings:
                    self._recordings.add(place, found)
                self._ledger.enter_measurements(place, measured)
                yield place, clip
        except UnreadablePart as error:
            self._ledger.flag_part(Check.DAMAGED_FILE, part.name, detail=str(error))


def _describe(clip: Clip) -> dict[str, Any]:
    """An example's entry in the report."""
    return {
        "id": clip.id,
        "seconds": clip.seconds,
        "text": clip.text,
        "text_tokens": None if clip.text_tokens is None else len(clip.text_tokens),
        "fields": {
            name: {
                "dtype": each.dtype,
                "shape": [each.frames, each.width] if each.provenance.is_codes else list(each.values.shape),
                # JSON has no NaN.
                "first": [x if math.isfinite(x) else None for x in each.values.flat[:_FIRST_VALUES].tolist()],
            }
            for name, each in clip.fields.items()
        },
        "words": [{"word": word.text, "start": word.start, "end": word.end} for word in clip.words if word.is_possible],
    }
