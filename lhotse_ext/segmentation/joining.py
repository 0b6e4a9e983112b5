"""The end of a job: the recordings' outcomes become the manifests, the list of rejections and the summary."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from lhotse_ext.corpora.scan import ORIGINAL_KEY
from lhotse_ext.errors import DataError, Rejection, describe_rejections
from lhotse_ext.extraction.progress import describe_waiting, time_in_words
from lhotse_ext.faults.leaks import FORMER_SPEAKER_KEY, former_names
from lhotse_ext.segmentation.outcomes import Kept, Outcome
from lhotse_ext.segmentation.pauses import STEPS_PER_SECOND, Loss
from lhotse_ext.segmentation.sources import Source
from lhotse_ext.store.folder import keep_copy, manifest_path, rejections_path, write_rejections
from lhotse_ext.store.manifests import Row, manifest_rows, row_of
from lhotse_ext.store.publishing import writing_manifest

#: What programs call the speakers of every recording.
_NUMBERED_SPEAKER = re.compile(r"(?i)(speaker|spkr?|s)[ _-]?\d+|(speaker[ _-])?[a-z]|\d")
_LONGEST_LABEL = 200
#: The names of columns that are true of a whole recording and not of its clips.
_OF_THE_WHOLE = re.compile(r"(?i)(?<![a-z])(text|transcri|translat|sentence|phone[ms]|words|tokens|duration|length)")


@dataclass
class Summary:
    """What one launch did.

    :param new: the recordings that it worked on, of ``recordings`` in the corpus.
    :param manifests: each part's path and number of cuts. It is empty while ``waiting_for`` lists other ranks.
    :param unusable: the recordings that could not be read to their end, or that hold no speech.
    """

    folder: Path
    recordings: int = 0
    new: int = 0
    new_seconds: float = 0
    elapsed: float = 0
    kept_seconds: float = 0
    lost_steps: Counter[Loss] = field(default_factory=Counter)
    manifests: dict[str, tuple[Path, int]] = field(default_factory=dict)
    waiting_for: list[int] = field(default_factory=list)
    unusable: list[Rejection] = field(default_factory=list)

    def __str__(self) -> str:
        work = f"Segmented {self.new:,} of {self.recordings:,} recordings"
        if self.new:
            work += f" ({time_in_words(self.new_seconds)} of audio) in {time_in_words(self.elapsed)}"
        if self.waiting_for:
            return f"{work}.\n{describe_waiting(self.waiting_for, self.folder)}"
        lines = [f"{work}{'' if self.new == self.recordings else '; the others needed no work'}.", self.balance()]
        lines += [f"Wrote {path} ({count:,} cuts)." for path, count in self.manifests.values()]
        return "\n".join(lines)

    def balance(self) -> str:
        """How much was kept, and why the rest was not."""
        total = self.kept_seconds + self.lost_steps.total() / STEPS_PER_SECOND
        share = self.kept_seconds / total if total else 0
        lines = [f"Kept {time_in_words(self.kept_seconds)} of {time_in_words(total)} ({share:.0%})."]
        if self.lost_steps:
            lines[0] += f" Left out (see {rejections_path(self.folder)}):"
        for loss, steps in self.lost_steps.most_common():
            lines.append(f"{time_in_words(steps / STEPS_PER_SECOND):>11}  {loss.value}")
        return "\n".join([*lines, describe_rejections(self.unusable)] if self.unusable else lines)


class Join:
    """Writes one part after the other.

    :param rejected: what the corpus has rejected.
    :param several_have_turns: whether a name such as ``SPEAKER_00`` may stand for other people in other recordings.
    """

    def __init__(self, summary: Summary, rejected: Sequence[Rejection], several_have_turns: bool) -> None:
        self._summary, self._several_have_turns = summary, several_have_turns
        self._stretches: list[Rejection] = []
        self._empty: list[Path] = []
        summary.unusable += rejected

    def add_part(self, part: str, outcomes: Iterable[tuple[Source, Outcome]]) -> None:
        """Write a part's manifest, with the user's edits of the one before. A part without clips has none."""
        rows = (row for source, outcome in outcomes for row in self._rows(source, outcome, part))
        path = manifest_path(self._summary.folder, part)
        if (first := next(rows, None)) is None:
            self._empty.append(path)
            return
        with writing_manifest(self._summary.folder, part) as write:
            for row in chain([first], rows):
                write(row)
        self._summary.manifests[part] = path, sum(1 for _ in manifest_rows(path))

    def finish(self) -> None:
        """:raises DataError: there is no clip at all. The manifests of an earlier run then stay."""
        summary = self._summary
        write_rejections(summary.folder, summary.unusable + self._stretches)
        if not summary.manifests:
            remedy = " To have Whisper write the text, pass --column text=." * (Loss.NOT_IN_TEXT in summary.lost_steps)
            raise DataError(f"No clip could be kept.{remedy}\n{summary.balance()}")
        for path in filter(Path.exists, self._empty):
            keep_copy(path)
            path.unlink()

    def _rows(self, source: Source, outcome: Outcome, part: str) -> Iterator[Row]:
        cut, summary = source.cut, self._summary
        for each in outcome.left_out:
            summary.lost_steps[loss := Loss[each.loss]] += each.end - each.start
            if loss is not Loss.NO_SPEECH:
                start, end = (cut.start + step / STEPS_PER_SECOND for step in (each.start, each.end))
                reason = f"{start:.2f} to {end:.2f} s is {loss.value}" + (f": {each.text!r}" if each.text else ".")
                self._stretches.append(Rejection(_id_of(source, each.start, each.end), reason, part or None))
        if outcome.failure:
            summary.lost_steps[Loss.UNREADABLE] += round(cut.duration * STEPS_PER_SECOND) - outcome.steps
            place = f"from {outcome.steps / STEPS_PER_SECOND:g} s on: " if outcome.steps else ""
            summary.unusable.append(Rejection(cut.id, f"{place}{outcome.failure}", part or None))
        elif not outcome.kept:
            speech = [Loss[each.loss] for each in outcome.left_out if Loss[each.loss] is not Loss.NO_SPEECH]
            loss = max(speech, key=speech.count, default=Loss.NO_SPEECH)
            summary.unusable.append(Rejection(cut.id, f"it gave no clip: it is {loss.value}.", part or None))
        whole = row_of(cut) if outcome.kept else {}
        for clip in outcome.kept:
            row = self._row(source, whole, clip)
            summary.kept_seconds += row["duration"]
            yield row

    def _row(self, source: Source, whole: Row, clip: Kept) -> Row:
        """A clip has its source's recording and labels, but no arrays and nothing else that describes the whole."""
        cut, clip_id, speaker = source.cut, _id_of(source, clip.start, clip.end), clip.speaker
        start = clip.start / STEPS_PER_SECOND
        duration = round(min(clip.end / STEPS_PER_SECOND, cut.duration) - start, 6)
        own = [each for each in cut.supervisions if speaker in (each.speaker, str(each.speaker))]
        if speaker and not own and self._several_have_turns and _NUMBERED_SPEAKER.fullmatch(speaker):
            speaker = f"{cut.recording_id}-{speaker}"
        supervision = {"id": clip_id, "recording_id": cut.recording_id, "start": 0.0, "duration": duration}
        labels = {"channel": cut.channel, "text": clip.text, "language": source.language or clip.language}
        labels |= {"speaker": speaker, "gender": own[0].gender if own else None}
        if former_name := former_names(cut).get(speaker or ""):
            labels["custom"] = {FORMER_SPEAKER_KEY: former_name}
        custom = {key: value for key, value in whole.get("custom", {}).items() if _is_label(key, value)}
        return {
            "id": clip_id,
            "start": round(cut.start + start, 6),
            "duration": duration,
            "channel": cut.channel,
            "supervisions": [supervision | {key: value for key, value in labels.items() if value is not None}],
            "recording": whole["recording"],
            "custom": custom | clip.scores,
            "type": whole["type"],
        }


def _is_label(key: str, value: object) -> bool:
    """Whether a recording's custom field holds for each of its clips too."""
    is_short = isinstance(value, str | int | float) and len(str(value)) <= _LONGEST_LABEL
    return is_short and key != ORIGINAL_KEY and not _OF_THE_WHOLE.search(key)


def _id_of(source: Source, start: int, end: int) -> str:
    """Both times are in it, in milliseconds, so that an edit of one clip is never applied to another."""
    return "-".join([source.cut.id, *(f"{step * 1000 // STEPS_PER_SECOND:08d}" for step in (start, end))])
