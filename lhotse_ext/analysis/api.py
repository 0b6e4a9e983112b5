"""``analyze``: open a dataset, survey its parts and gather the report."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

from lhotse_ext.analysis import cleaning
from lhotse_ext.analysis.catalogue import Check
from lhotse_ext.analysis.clips import Dataset, Place
from lhotse_ext.analysis.inputs import CutsOrPath, failed_checksum, open_dataset, rejections
from lhotse_ext.analysis.ledger import Ledger
from lhotse_ext.analysis.report import Report
from lhotse_ext.analysis.sections.agreement import compare_samples
from lhotse_ext.analysis.sections.models import Models
from lhotse_ext.analysis.survey import survey
from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path
from lhotse_ext.store.parts import partner_of, side_of


def analyze(
    data: CutsOrPath,
    target_cuts: CutsOrPath | None = None,
    *,
    max_samples: int | None = None,
    quick: bool = False,
    allow_untrained: bool = False,
    write_clean: str | os.PathLike[str] | None = None,
) -> Report:
    """Read every array of a dataset once, and say whether it is ready to train on.

    :param data: a CutSet, or the path of a cut manifest, an extraction folder, a Shar folder or a
        speech-to-speech ``.pt`` list.
    :param target_cuts: the other half of a pair, joined to ``data`` by id.
    :param max_samples: read only the first samples of each part.
    :param quick: skip the alignment and cross-field sections.
    :param allow_untrained: make untrained weights a warning, not an error.
    :param write_clean: where to write the dataset without the samples that have errors: a folder, a ``.jsonl``
        or ``.jsonl.gz`` file for a single CutSet, or a ``.pt`` file for a ``.pt`` list.
    :return: the report. Faults in the samples are its findings, not exceptions.
    :raises ConfigError: a path does not exist or is no dataset, or the options conflict.
    :raises DataError: a file cannot be opened at all, or is a ``.pt`` file that would run code.
    """
    if max_samples is not None and (not isinstance(max_samples, int) or max_samples < 1):
        raise ConfigError(f"max_samples must be a whole number from 1 up, not {max_samples!r}.")
    if write_clean is not None and (quick or max_samples):
        raise ConfigError("A clean copy needs every check of every sample. Drop --quick and --max-samples.")
    dataset = open_dataset(data, target_cuts, max_samples)
    outputs = None if write_clean is None else cleaning.output_paths(dataset, user_path(write_clean))

    with closing(Ledger([Check.UNTRAINED_WEIGHTS] if allow_untrained else [])) as ledger:
        models = Models(ledger)
        surveys = {part.name: survey(part, ledger, models, quick) for part in dataset.parts}
        if not quick:
            models.check()
            compare_samples(ledger, surveys)
        _check_files(dataset, ledger, thorough=not (quick or dataset.shortened))
        findings = ledger.findings()
        parts = {name: each.summary for name, each in surveys.items()}
        halves = {name for name in parts if side_of(name) == "target" and partner_of(name) in parts}
        samples = sum(parts[name]["samples"] for name in parts.keys() - halves)  # A pair counts once.
        size = _size(dataset, ledger, samples)
        try:
            written = None if outputs is None else cleaning.write(dataset, outputs, ledger, findings)
        except OSError as error:
            raise ConfigError(f"Cannot write {write_clean} ({error}). Choose another place.") from error

    left_out = [f"every sample after the first {max_samples:,}"] if dataset.shortened else []
    if quick:
        left_out += ["the alignment section", "the cross-field section (duplicates, pairs, mixed models, lengths)"]
    return Report(
        dataset=dataset.name,
        samples=samples,
        findings=findings,
        fallbacks=[line for each in surveys.values() for line in each.fallbacks],
        left_out=left_out,
        parts=parts,
        size=size,
        written=written,
        _sounds={name: each.sounds for name, each in surveys.items()},
    )


def _check_files(dataset: Dataset, ledger: Ledger, thorough: bool) -> None:
    for number, rejection in enumerate(rejections(dataset)):
        ledger.flag(Check.REJECTED_ROWS, Place(number, "", str(rejection.id)), detail=rejection.reason)
    if thorough and isinstance(dataset.contents, list) and (record := failed_checksum(dataset.files[0])):
        ledger.flag_part(Check.DAMAGED_FILE, "", detail=f"the checksum of {record} does not match")


def _size(dataset: Dataset, ledger: Ledger, samples: int) -> dict[str, Any]:
    """The size of the manifests and of the files that hold the arrays. Audio is not counted."""
    for path in dataset.files:
        ledger.enter_files(path.iterdir() if path.is_dir() else [path])
    files = total = 0
    for path in map(Path, filter(os.path.isfile, ledger.files())):
        files, total = files + 1, total + path.stat().st_size
    if isinstance(dataset.contents, list):
        samples = len(dataset.contents)
    elif dataset.shortened:  # The files also hold samples that were not counted.
        samples = 0
    return {"files": files, "bytes": total, "bytes_per_sample": total / samples if samples else None}
