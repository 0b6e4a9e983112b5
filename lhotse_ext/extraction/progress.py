"""The progress bar and the closing summary."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from lhotse_ext.errors import Rejection, describe_rejections


class Progress:
    """Counts seconds of audio. In a log file the bar is redrawn only every 30 s."""

    def __init__(self, seconds: float, show: bool) -> None:
        self.seconds_left = seconds
        self._bar = _Bar(
            total=seconds,
            disable=not show,
            bar_format="{percentage:3.0f}%|{bar}| {hours} h of audio, {speed} real time, {remaining} left",
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=60,
            miniters=0,
            smoothing=0.1,
            dynamic_ncols=True,
        )

    def advance(self, seconds: float) -> None:
        """Count audio that was worked on."""
        self.seconds_left -= seconds
        self._bar.update(max(0, min(seconds, self._bar.total - self._bar.n)))

    def skip(self, seconds: float) -> None:
        """Take audio that needs no work out of the total, where it would inflate the speed."""
        self.seconds_left -= seconds
        self._bar.total = self._bar.n + max(self.seconds_left, 0)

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
    """What one launch did. ``manifests`` is empty if other ranks were still at work when it ended."""

    folder: Path
    fields: list[str]
    computed: int = 0
    computed_seconds: float = 0
    skipped: int = 0
    elapsed: float = 0
    manifests: dict[str, tuple[Path, int]] = field(default_factory=dict)  # Path and number of cuts, by part.
    rejected: list[Rejection] = field(default_factory=list)

    def __str__(self) -> str:
        fields = " and ".join(filter(None, [", ".join(self.fields[:-1]), self.fields[-1]]))
        work = f"Extracted {fields} for {self.computed:,} cuts"
        if self.computed:
            speed = self.computed_seconds / self.elapsed
            work += f" ({_span(self.computed_seconds)} of audio) in {_span(self.elapsed)}, {speed:.1f}x real time"
        lines = [f"{work}; {self.skipped:,} already done."]
        lines += [f"Wrote {path} ({count:,} cuts)." for path, count in self.manifests.values()]
        if not self.manifests:
            lines.append(f"Other ranks are still at work. The last to finish writes the manifest in {self.folder}.")
        if self.rejected:
            lines.append(describe_rejections(self.rejected, self.folder / "rejected.jsonl"))
        return "\n".join(lines)


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
