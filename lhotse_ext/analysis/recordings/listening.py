"""Reading each clip's recording once, on several threads, and judging its measurements by the thresholds."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from lhotse.cut import Cut

from lhotse_ext.analysis.checks.agreement import Leaks
from lhotse_ext.analysis.clips import Clip
from lhotse_ext.analysis.dataset import UnreadablePart
from lhotse_ext.analysis.ledger import Ledger, Place
from lhotse_ext.analysis.measurements import Measurements, Thresholds
from lhotse_ext.analysis.recordings.contours import ContourMeter, Contours, as_input
from lhotse_ext.analysis.recordings.fingerprints import Copies, Fingerprint, fingerprint
from lhotse_ext.analysis.recordings.levels import clipped_share, measure_levels
from lhotse_ext.analysis.redaction import audio_error
from lhotse_ext.analysis.tallies import Distribution
from lhotse_ext.audio.cut_audio import read_blocks
from lhotse_ext.audio.samples import FaultMeter, SampleFault
from lhotse_ext.errors import DataError
from lhotse_ext.faults.catalogue import Check
from lhotse_ext.faults.fields import check_unchanged, is_local
from lhotse_ext.store.parts import is_held_out, side_of

# Each rule has a check, its measurement, whether a value under the threshold is the bad one, and words for a value.
# Where one of the first kind fails, the other measurements mean nothing, so no later rule is applied.
_WITHOUT_SPEECH = [
    (Check.SILENCE, "level_db", True, "level {:.0f} dB"),
    (Check.NO_SPEECH, "speech_likeness", True, "speech likeness {:.2f}"),
]
_OF_SPEECH = [
    (Check.LOW_LEVEL, "level_db", True, "level {:.0f} dB"),
    (Check.NOISY, "snr_db", True, "signal-to-noise ratio {:.1f} dB"),
    (Check.CLIPPING, "clipped_percent", False, "{:.1f}% of the samples"),
    (Check.LEADING_SILENCE, "leading_silence", False, "{:.2f} s"),
    (Check.TRAILING_SILENCE, "trailing_silence", False, "{:.2f} s"),
]
_SUMMED_UP = {"level_db": 1, "snr_db": 1, "leading_silence": 2, "trailing_silence": 2}  # With their decimals.
_PLOTTED_LEVELS = np.arange(-90.0, 7, 2)

# A task holds enough work to repay handing it over, and few enough clips that their arrays take little memory.
_TASK_SECONDS, _TASK_CLIPS = 60, 32


@dataclass
class _Examination:
    """What reading a recording showed.

    :param conversation: a hash of what is said about it, or 0.
    :param error: why it cannot be read. Nothing else is set then.
    """

    measured: Measurements = field(default_factory=Measurements)
    faults: list[SampleFault] = field(default_factory=list)
    fingerprint: Fingerprint | None = None
    conversation: int = 0
    error: str = ""


class Recordings:
    """It is shown the clips of all the parts."""

    def __init__(self, ledger: Ledger, thresholds: Thresholds) -> None:
        self._ledger, self._thresholds = ledger, thresholds
        self._copies = Copies()
        self._conversations: dict[int, int] = {}  # By row.
        self._counts: Counter[tuple[str, str]] = Counter()  # By part and outcome.
        self._spreads: dict[str, dict[str, Distribution]] = {}

    def close(self) -> None:
        self._copies.close()

    def examine(self, clips: Iterable[Clip], threads: int) -> Iterator[tuple[Clip, _Examination | None]]:
        """Give each clip with what :meth:`add` takes, in order. Decoders and kernels run without the GIL."""
        if threads == 1:
            for task in _tasks(clips):
                yield from _examine_all(task)
            return
        pool = ThreadPoolExecutor(threads, "lhotse-ext-analysis")
        running: deque[Future[list[tuple[Clip, _Examination | None]]]] = deque()
        broken = None
        try:
            try:
                for task in _tasks(clips):
                    running.append(pool.submit(_examine_all, task))
                    if len(running) > 2 * threads:
                        yield from running.popleft().result()
            except UnreadablePart as error:  # The clips before the break still count.
                broken = error
            while running:
                yield from running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
        if broken:
            raise broken

    def add(self, place: Place, found: _Examination | None) -> None:
        """:param found: None for a clip that has no recording."""
        if found is None:
            self._counts[place.part, "absent"] += 1
            return
        if found.error:
            self._counts[place.part, "unreadable"] += 1
            self._ledger.flag(Check.UNREADABLE_RECORDING, place, "", found.error)
            return
        self._counts[place.part, "read"] += 1
        for name, spread in self._spreads_of(place.part).items():
            if (value := getattr(found.measured, name)) is not None:
                spread.add(value)
        for fault in found.faults:
            check = Check[fault.kind.upper()]
            self._ledger.flag(check, place, "", fault.message, value=fault.value, gravity=fault.value)

        is_cancelled = any(fault.kind == "cancelling_channels" for fault in found.faults)
        if is_cancelled or any(self._apply(place, found.measured, *rule) for rule in _WITHOUT_SPEECH):
            return
        for rule in _OF_SPEECH:
            self._apply(place, found.measured, *rule)
        if found.fingerprint is not None:
            self._copies.add(place.row, found.fingerprint)
            if found.conversation:
                self._conversations[place.row] = found.conversation

    def check_copies(self, leaks: Leaks) -> None:
        """Flag the recordings that occur twice. Every part must have been read."""
        for rows in self._copies.groups():
            places = [self._ledger.place(row) for row in rows]
            leaks.add_copies(places)
            self._flag_duplicates(places)

    def summary(self, part: str) -> dict[str, Any]:
        spreads = self._spreads_of(part)
        return {
            **{outcome: self._counts[part, outcome] for outcome in ("read", "unreadable", "absent")},
            **{name: spread.summary() for name, spread in spreads.items()},
            "level_plot": spreads["level_db"].counts_between(_PLOTTED_LEVELS),
        }

    def _spreads_of(self, part: str) -> dict[str, Distribution]:
        if part not in self._spreads:
            self._spreads[part] = {name: Distribution(digits) for name, digits in _SUMMED_UP.items()}
        return self._spreads[part]

    def _apply(self, place: Place, measured: Measurements, check: Check, name: str, is_least: bool, words: str) -> bool:
        """Flag a clip if it breaks a rule, and say whether it does."""
        value, threshold = getattr(measured, name), self._thresholds[check]
        if value is None:
            return False
        excess = threshold - value if is_least else value - threshold
        if excess > 0:
            detail = f"{words.format(value)} (threshold {threshold:g})"
            self._ledger.flag(check, place, "", detail, value=value, gravity=excess)
        return excess > 0

    def _flag_duplicates(self, places: list[Place]) -> None:
        """Flag the copies that are no leak: those within the training parts, and those within the held-out ones."""
        first_of: dict[tuple[bool, str, int | None], Place] = {}
        for place in places:
            kind = (is_held_out(place.part), side_of(place.part), self._conversations.get(place.row))
            first = first_of.setdefault(kind, place)
            if (first.part, first.id) != (place.part, place.id):  # A repeated id is a finding of its own.
                where = "" if first.part == place.part else f" in {first.part}"
                detail = f"the same recording as {first.id}{where}"
                self._ledger.flag(Check.DUPLICATE_RECORDING, place, "", detail, like=first)


def _examine(clip: Clip) -> _Examination | None:
    """Read a clip's recording once. The result is None if it has none. It may be called from several threads."""
    if clip.cut is None or clip.duration is None or not clip.cut.has_recording:
        return None
    try:
        meter, contours, clipped = _read(clip.cut)
    except DataError as error:
        return _Examination(error=audio_error(clip.cut, error))
    for name in () if is_local(clip.cut) else clip.fields:  # Local audio is compared when its fields are read.
        with clip.noting():
            check_unchanged(clip.cut, name)
    measured = Measurements(peak=meter.peak, cancellation_db=meter.cancellation_db, clipped_percent=100 * clipped)
    measure_levels(contours, measured)
    return _Examination(measured, meter.faults(), fingerprint(contours), hash(clip.conversation))


def _read(cut: Cut) -> tuple[FaultMeter, Contours, float]:
    """Give the meter, the contours, and the share of samples that are clipped in the worst channel."""
    blocks = read_blocks(cut)
    first = next(blocks)  # Reading it shows that the manifest's sampling rate is the audio's.
    meter, contours = FaultMeter(), ContourMeter(round(cut.sampling_rate))
    clipped, length = 0.0, 0
    for block in chain([first], blocks):
        contours.add(meter.mix_down(block))
        clipped += block.shape[1] * max(clipped_share(as_input(channel)) for channel in block)
        length += block.shape[1]
    return meter, contours.finish(), clipped / length


def _examine_all(task: list[Clip]) -> list[tuple[Clip, _Examination | None]]:
    return [(clip, _examine(clip)) for clip in task]


def _tasks(clips: Iterable[Clip]) -> Iterator[list[Clip]]:
    task: list[Clip] = []
    seconds = 0.0
    try:
        for clip in clips:
            task.append(clip)
            seconds += clip.duration or 0
            if seconds >= _TASK_SECONDS or len(task) == _TASK_CLIPS:
                yield task
                task, seconds = [], 0.0
    except UnreadablePart:
        yield task
        raise
    yield task
