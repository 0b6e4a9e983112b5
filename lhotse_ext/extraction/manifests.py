"""The last step of a job: the input's cuts, in their order, with their committed arrays attached."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lhotse import AudioSource, CutSet, MonoCut, Recording
from lhotse.array import TemporalArray
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from lhotse.utils import fastcopy

from lhotse_ext import fields
from lhotse_ext.corpora.corpus import paired_parts
from lhotse_ext.corpora.writing import manifest_path
from lhotse_ext.errors import DataError, Rejection, describe_rejections
from lhotse_ext.extraction.job import Job
from lhotse_ext.extraction.keys import audio_key
from lhotse_ext.extraction.reading import needs_rendering
from lhotse_ext.extraction.shards import committed
from lhotse_ext.extraction.worker import Failures
from lhotse_ext.files import write_jsonl

_log = logging.getLogger(__name__)


class UnfinishedError(DataError):
    """A cut has neither its arrays nor a reason for lacking them."""


def write_manifests(
    job: Job,
    parts: Mapping[str, CutSet],
    wanted: Sequence[str],
    failures: Failures,
    earlier: Sequence[Rejection],
) -> tuple[dict[str, tuple[Path, int]], list[Rejection]]:
    """Write each part's manifest and ``rejected.jsonl``.

    :param wanted: the fields of this run. Those of earlier runs are attached to the cuts that have them.
    :param earlier: the rows that were rejected while the corpus was read.
    :return: each part's path and number of cuts, and every rejection.
    """
    stored = {name: committed(job.shard_folder(name)) for name in job.fields}
    failed, usable = _failed_cuts(parts, wanted, stored, failures) if failures else ({}, True)
    rejected = [*earlier, *failed.values()]
    counts: Counter[str] = Counter()
    lacking: Counter[str] = Counter()

    def rows(part: str) -> Iterator[dict[str, Any]]:
        for cut in parts[part]:
            if (part, cut.id) in failed:
                continue
            key = audio_key(cut)
            cut = (
                _rendered(cut, job.rendered_audio(key)) if needs_rendering(cut) else cut.drop_in_memory_data()
            )
            for name, provenance in job.fields.items():
                if array := stored[name].get(key):
                    cut = fields.attach(cut, name, array.path, key, array.shape, provenance)
                elif name in wanted:
                    raise UnfinishedError(
                        f"Cut {cut.id!r} changed during the extraction. If its file was being written, run again. "
                        "If the CutSet is random, as with lazy augmentation, pass cuts.to_eager()."
                    )
                else:
                    cut = fields.detach(cut, name)
                    lacking[name] += 1
            counts[part] += 1
            yield cut.to_dict()

    listing = job.folder / "rejected.jsonl"
    write_jsonl(listing, (each.to_dict() for each in rejected))
    if not usable:
        raise DataError(f"No cut could be extracted. {describe_rejections(rejected, listing)}")
    for part in parts:
        write_jsonl(manifest_path(job.folder, part), rows(part))
    for name, count in lacking.items():
        _log.warning(
            "%d cuts lack the field %r, which the others have. Run again with that field too.", count, name
        )
    return {part: (manifest_path(job.folder, part), counts[part]) for part in parts}, rejected


def _failed_cuts(
    parts: Mapping[str, CutSet],
    wanted: Sequence[str],
    stored: Mapping[str, Mapping[str, Any]],
    failures: Failures,
) -> tuple[dict[tuple[str, str], Rejection], bool]:
    """The cuts to leave out, by part and id, and whether any cut remains. A pair stays or goes as a whole."""
    failed, total = {}, 0
    for part, cuts in parts.items():
        for cut in cuts:
            total += 1
            key = audio_key(cut)
            if key in failures and not all(key in stored[name] for name in wanted):
                failed[part, cut.id] = Rejection(cut.id, failures[key], part or None)
    other_side = {part: other for pair in paired_parts(parts) for part, other in (pair, pair[::-1])}
    for part, cut_id in list(failed):
        if other := other_side.get(part):
            failed.setdefault((other, cut_id), Rejection(cut_id, f"Its {part} cut was rejected.", other))
    return failed, len(failed) < total


def _rendered(cut: Cut, path: Path) -> DataCut:
    """A mixed or padded cut as a plain cut of the file that holds its audio."""
    source = AudioSource("file", [0], str(path))
    recording = Recording(cut.id, [source], cut.sampling_rate, cut.num_samples, cut.duration)
    supervisions = [fastcopy(each, recording_id=cut.id, channel=0) for each in cut.supervisions]
    # What is aligned with one track's time would be misplaced on the whole.
    custom = {
        key: value
        for key, value in (cut.custom or {}).items()
        if not isinstance(value, TemporalArray | Recording)
    }
    return MonoCut(
        cut.id, 0, cut.duration, 0, supervisions, recording=recording, custom=custom
    ).drop_in_memory_data()
