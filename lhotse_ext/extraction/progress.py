"""The progress bar and the closing summary."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from lhotse_ext.errors import Rejection, describe_rejections
from lhotse_ext.store.folder import rejections_path

_NAMED_RANKS = 8


def writing_bar(cuts: int, show: bool) -> tqdm:
    """A bar for writing the manifests. It appears only if that takes a while."""
    return tqdm(desc="Writing", total=cuts, unit=" cuts", disable=not show, delay=3, mininterval=_redraw_seconds())


def _redraw_seconds() -> float:
    """How often a bar is redrawn. In a log file that is only every 30 s."""
    return 0.2 if sys.stderr.isatty() else 30


class Progress:
    """A bar that counts seconds of audio."""

    def __init__(self, seconds: float, show: bool) -> None:
        self.seconds_left = seconds
        self._bar = _Bar(
            total=seconds,
            disable=not show,
            bar_format="{percentage:3.0f}%|{bar}| {hours} h of audio, {speed} real time, {remaining} left",
            mininterval=_redraw_seconds(),
            maxinterval=60,
            miniters=0,
            smoothing=0.1,
            dynamic_ncols=True,
        )

    def advance(self, seconds: float) -> None:
        """Count audio that was worked on."""
        self.seconds_left -= seconds
        self._bar.update(max(0, min(seconds, self._bar.total - self._bar.n)))

    def close(self) -> None:
        self._bar.leave = self._bar.n > 0
        self._bar.close()


class _Bar(tqdm):
    @property
    def format_dict(self) -> dict[str, object]:
        values = super().format_dict
        done, total = values["n"], values["total"] or 0
        digits = 3 if total < 3600 else 1
        speed = done / values["elapsed"] if values["elapsed"] else 0
        return {**values, "hours": f"{done / 3600:.{digits}f}/{total / 3600:.{digits}f}", "speed": f"{speed:.1f}x"}


@dataclass
class Summary:
    """What one launch did.

    :param computed: the cuts that got a field. Of those, ``sharing`` have the same audio as another.
    :param skipped: the cuts that had their fields. Of those, ``recognised`` had to be read to find that out.
    :param without_audio: the cuts that stay as they came.
    :param offline: the finished cuts that stay in the manifests though their audio is out of reach. Of those,
        ``unfinished`` lack a field that was asked for.
    :param manifests: each part's path and number of cuts. It is empty while ``waiting_for`` lists other ranks.
    :param removed: the number of unused files and of bytes that were deleted, if that was asked for.
    """

    folder: Path
    fields: list[str]
    computed: int = 0
    computed_seconds: float = 0
    sharing: int = 0
    skipped: int = 0
    recognised: int = 0
    taken_over: int = 0
    without_audio: int = 0
    offline: int = 0
    unfinished: int = 0
    elapsed: float = 0
    devices: set[str] = field(default_factory=set)
    manifests: dict[str, tuple[Path, int]] = field(default_factory=dict)
    has_written: bool = False
    waiting_for: list[int] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    removed: tuple[int, int] | None = None

    def __str__(self) -> str:
        work = f"Extracted {_in_words(self.fields)} for {self.computed:,} cuts"
        if self.computed:
            work += f" ({time_in_words(self.computed_seconds)} of audio) in {time_in_words(self.elapsed)}"
            work += f" on {_in_words(sorted(self.devices))}, {self.computed_seconds / self.elapsed:.1f}x real time"
        lines = [f"{work}; {self.skipped:,} already done."]
        if self.sharing:
            lines.append(f"{self.sharing:,} of the extracted cuts share the audio, and so the arrays, of another.")
        if self.recognised:
            lines.append(f"{self.recognised:,} cuts were recognised by their samples, as after a move or a copy.")
        if self.taken_over:
            lines.append(f"{self.taken_over:,} cuts came with arrays of the same model, which were copied.")
        if self.without_audio:
            lines.append(f"{self.without_audio:,} cuts have no audio, and stay as they came.")
        if self.offline:
            lines.append(f"The audio of {self.offline:,} finished cuts is offline. They stay as they were.")
        if self.unfinished:
            lines.append(f"{self.unfinished:,} of those lack a field that was asked for. Run again with their audio.")
        for path, count in self.manifests.values():
            lines.append(f"{'Wrote' if self.has_written else 'Nothing new for'} {path} ({count:,} cuts).")
        if self.waiting_for:
            lines.append(describe_waiting(self.waiting_for, self.folder))
        if self.removed:
            lines.append(f"Removed {self.removed[0]:,} unused files ({self.removed[1] / 1e6:,.1f} MB).")
        if self.rejected:
            lines.append(describe_rejections(self.rejected, rejections_path(self.folder)))
        return "\n".join(lines)


def describe_waiting(ranks: list[int], folder: Path) -> str:
    """What a rank says when it has finished before ``ranks``."""
    names = [str(rank) for rank in ranks[:_NAMED_RANKS]]
    if len(ranks) > _NAMED_RANKS:
        names.append(f"{len(ranks) - _NAMED_RANKS:,} more")
    return (
        f"Other ranks are still at work ({_in_words(names)}), or have yet to run. "
        f"The last to finish writes the manifest in {folder}."
    )


def _in_words(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def time_in_words(seconds: float) -> str:
    """Seconds, minutes or hours, as fits."""
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
