"""Each clip's measurements, and the table that is written of them."""

import csv
import dataclasses
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from lhotse_ext.analysis.clips import Place
from lhotse_ext.errors import ConfigError
from lhotse_ext.files import replacing, write_jsonl, writing_in

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclasses.dataclass
class Measurements:
    """What was measured of one clip. None stands for what was not. docs/analysis.md describes each."""

    seconds: float | None = None
    script: str | None = None
    letters: float | None = None
    spoken_seconds: float | None = None
    alignment_score: float | None = None
    level_db: float | None = None
    peak: float | None = None
    snr_db: float | None = None
    speech_likeness: float | None = None
    clipped_percent: float | None = None
    cancellation_db: float | None = None
    leading_silence: float | None = None
    trailing_silence: float | None = None

    @property
    def letters_per_second(self) -> float | None:
        return self.letters / self.spoken_seconds if self.letters and self.spoken_seconds else None


NAMES = [field.name for field in dataclasses.fields(Measurements)]
as_tuple = attrgetter(*NAMES)


def check_table_path(path: Path) -> None:
    """Refuse a path before the pass, so that it does not cost one."""
    if not path.name.endswith((".csv", ".tsv", ".jsonl", ".jsonl.gz")):
        raise ConfigError(f"The table's name must end in .csv, .tsv, .jsonl or .jsonl.gz, and {path} does not.")
    if path.exists():  # A corpus's own table has such a name too.
        raise ConfigError(f"{path} exists already. Delete it, or choose another name for the table.")
    with writing_in(path.parent):
        pass  # This makes the folder, or says why it cannot be made.


def write_table(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write rows that all have the same keys, in the format that the name of ``path`` gives."""
    with writing_in(path.parent):
        if path.suffix not in (".csv", ".tsv"):
            write_jsonl(path, rows)
            return
        with (
            replacing(path) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
            for number, row in enumerate(rows):
                if number == 0:
                    writer.writerow(row)
                writer.writerow(map(_cell, row.values()))


def table_rows(clips: Iterable[tuple[Place, Measurements, list[str]]]) -> Iterator[dict[str, Any]]:
    """:param clips: the place, the measurements and the findings of each."""
    for place, measured, findings in clips:
        values = {name: getattr(measured, name) for name in ("letters_per_second", *NAMES)}
        rounded = {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in values.items()}
        yield {"part": place.part, "id": place.id, "findings": findings, **rounded}


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return " ".join(value)
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # A spreadsheet would run it.
    return value
