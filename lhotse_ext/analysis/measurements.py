"""What is measured of each clip, the thresholds that make warnings of that, and the table that is written of it."""

import csv
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeAlias

from lhotse_ext.analysis.redaction import without_secrets
from lhotse_ext.config import check_keys
from lhotse_ext.errors import ConfigError
from lhotse_ext.faults.catalogue import Check
from lhotse_ext.files import replacing, write_jsonl, writing_in

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Thresholds: TypeAlias = Mapping[Check, float]

_OF_MANIFESTS = {
    Check.TOO_LONG: 60.0,  # The most seconds. They make 5,000 of SNAC's tokens.
    Check.SPEAKING_RATE: 2.0,  # Times faster or slower than the median.
    Check.TRANSCRIPT_MISMATCH: 0.6,  # The least mean score of the aligned words.
    Check.ADDED_WORDS: 0.05,  # The least mean score of two words in a row.
    Check.MISSING_WORDS: 0.5,  # The most seconds of unexplained speech in one stretch.
}
_OF_RECORDINGS = {
    Check.SILENCE: -70.0,  # The least level, in dB of full scale.
    Check.LOW_LEVEL: -50.0,
    Check.NO_SPEECH: 0.05,  # The least speech likeness.
    Check.NOISY: 7.0,  # The least signal-to-noise ratio, in dB.
    Check.CLIPPING: 1.0,  # The most clipped samples, in percent.
    Check.LEADING_SILENCE: 1.5,  # The most seconds.
    Check.TRAILING_SILENCE: 1.5,
}
_NEEDING_AUDIO = {*_OF_RECORDINGS, Check.DUPLICATE_RECORDING}


@dataclasses.dataclass
class Measurements:
    """What was measured of one clip. None stands for what was not. docs/analysis.md describes each."""

    seconds: float | None = None
    script: str | None = None
    letters: float | None = None
    spoken_seconds: float | None = None
    alignment_score: float | None = None
    lowest_score: float | None = None
    unexplained_seconds: float | None = None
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


def table_rows(clips: Iterable[tuple[str, str, Measurements, list[str]]]) -> Iterator[dict[str, Any]]:
    """:param clips: the part, the id, the measurements and the findings of each."""
    for part, clip_id, measured, findings in clips:
        values = {name: getattr(measured, name) for name in ("letters_per_second", *NAMES)}
        rounded = {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in values.items()}
        yield {"part": part, "id": without_secrets(clip_id), "findings": findings, **rounded}


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return " ".join(value)
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # A spreadsheet would run it.
    return value


def choose_thresholds(chosen: Mapping[str, float], audio: bool) -> Thresholds:
    """The thresholds of the checks that will run, with ``chosen`` in place of the defaults.

    :param audio: whether the recordings will be read.
    """
    check_keys(chosen, [check.key for check in _OF_MANIFESTS | _OF_RECORDINGS], "The thresholds")
    thresholds = _OF_MANIFESTS | _OF_RECORDINGS if audio else dict(_OF_MANIFESTS)
    for key, value in chosen.items():
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ConfigError(f"The threshold {key} must be a finite number, not {value!r}.")
        thresholds[_available(key, audio)] = float(value)
    if thresholds[Check.SPEAKING_RATE] <= 1:
        raise ConfigError("The threshold speaking_rate is a factor from the median rate, so it must be above 1.")
    return thresholds


def choose_dropped(keys: list[str], audio: bool) -> set[Check]:
    """The warnings whose samples the clean copy leaves out. ``"all"`` stands for every warning.

    Errors may be named too, though their samples are always left out.
    """
    warnings = [check for check in Check if check.severity == "warning"]
    check_keys(keys, ["all", *(check.key for check in Check)], "The warnings to drop")
    return set(warnings) if "all" in keys else {_available(key, audio) for key in keys}


def _available(key: str, audio: bool) -> Check:
    check = Check[key.upper()]
    if check in _NEEDING_AUDIO and not audio:
        raise ConfigError(f"{key} is checked only when the recordings are read. Add --audio (audio=True in Python).")
    return check
