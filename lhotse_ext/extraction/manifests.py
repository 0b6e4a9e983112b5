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

from lhotse_ext.errors import DataError, Rejection, describe_rejections
from lhotse_ext.extraction.reading import needs_rendering
from lhotse_ext.extraction.worker import Failures
from lhotse_ext.files import write_jsonl
from lhotse_ext.store import fields
from lhotse_ext.store.folder import manifest_path, read_rejections, rejections_path, write_rejections
from lhotse_ext.store.job import Job
from lhotse_ext.store.keys import audio_key, rendered_path
from lhotse_ext.store.parts import partner_of
from lhotse_ext.store.shards import Stored, committed

_Stored = Mapping[str, Mapping[str, Stored]]  # By field, then by key.

_log = logging.getLogger(__name__)


class UnfinishedError(DataError):
    """A cut has neither its arrays nor a reason for lacking them."""


def write_manifests(
    job: Job, parts: Mapping[str, CutSet], wanted: Sequence[str], failures: Failures, earlier: Sequence[Rejection]
) -> tuple[dict[str, tuple[Path, int]], list[Rejection]]:
    """Write each part's manifest and ``rejected.jsonl``.

    :param wanted: the fields of this run. Those of earlier runs are attached to the cuts that have them.
    :param earlier: the rows that were rejected while the corpus was read.
    :return: each part's path and number of cuts, and every rejection.
    """
    stored = {name: committed(job.shard_folder(name)) for name in job.fields}
    failed, usable = _failed_cuts(job, parts, wanted, stored, failures) if failures else ({}, True)
    listing = rejections_path(job.folder)
    rejected = [*earlier, *_left_out_of_the_input(job, parts), *failed.values()]
    counts: Counter[str] = Counter()
    notices: Counter[str] = Counter()

    def rows(part: str) -> Iterator[dict[str, Any]]:
        for cut in parts[part]:
            if (part, cut.id) not in failed:
                counts[part] += 1
                yield _finished(cut, job, wanted, stored, notices).to_dict()

    write_rejections(job.folder, rejected)
    if not usable:
        raise DataError(f"No cut could be extracted. {describe_rejections(rejected, listing)}")
    for part in parts:
        write_jsonl(manifest_path(job.folder, part), rows(part))
    for notice, count in notices.items():
        _log.warning("%d cut(s) %s", count, notice)
    return {part: (manifest_path(job.folder, part), counts[part]) for part in parts}, rejected


def _finished(cut: Cut, job: Job, wanted: Sequence[str], stored: _Stored, notices: Counter[str]) -> DataCut:
    """``cut`` as it goes into the manifest. What the user should know about it is counted in ``notices``."""
    key = audio_key(cut, job.folder)
    if needs_rendering(cut):
        cut = _rendered(cut, rendered_path(job.folder, key))
    if cut.is_in_memory:
        notices["came with audio or arrays in memory, as from Shar. The manifest has placeholders for those."] += 1
        cut = cut.drop_in_memory_data()
    for name, provenance in job.fields.items():
        if array := stored[name].get(key):
            cut = fields.attach(cut, name, array.path, key, array.shape, provenance)
        elif name in wanted:
            raise UnfinishedError(
                f"Cut {cut.id!r} changed during the extraction. If its file was being written, run again. "
                "If the CutSet is random, as with lazy augmentation, pass cuts.to_eager()."
            )
        elif cut.has_custom(name):
            raise DataError(
                f"Cut {cut.id!r} would lose its field {name!r}: its audio has changed, moved or been copied since "
                "that was extracted. Run again with that field too. What was just computed is kept."
            )
        else:
            notices[f"lack the folder's field {name!r}. Run again with that field too."] += 1
    return cut


def _left_out_of_the_input(job: Job, parts: Mapping[str, CutSet]) -> list[Rejection]:
    """If the input is this folder's own manifest, the cuts that it already lacks stay listed."""
    sources = {part: getattr(cuts.data, "path", None) for part, cuts in parts.items()}
    own = [path and Path(path).resolve() == manifest_path(job.folder, part) for part, path in sources.items()]
    if not any(own):
        return []
    listed = list(read_rejections(job.folder))
    present = {cut.id for cuts in parts.values() for cut in cuts} if listed else set()
    if absent := [each for each in listed if each.id not in present]:
        _log.warning(
            "%d cut(s) were rejected earlier, so this manifest lacks them. To try them again, extract from the "
            "corpus, or from before-extraction/ if the folder has that.",
            len(absent),
        )
    return absent


def _failed_cuts(
    job: Job, parts: Mapping[str, CutSet], wanted: Sequence[str], stored: _Stored, failures: Failures
) -> tuple[dict[tuple[str, str], Rejection], bool]:
    """The cuts to leave out, by part and id, and whether any cut remains. A pair stays or goes as a whole."""
    failed, total = {}, 0
    for part, cuts in parts.items():
        for cut in cuts:
            total += 1
            key = audio_key(cut, job.folder)
            if key in failures and not all(key in stored[name] for name in wanted):
                failed[part, cut.id] = Rejection(cut.id, failures[key], part or None)
    for part, cut_id in list(failed):
        if (other := partner_of(part)) and other in parts:
            failed.setdefault((other, cut_id), Rejection(cut_id, f"Its {part} cut was rejected.", other))
    return failed, len(failed) < total


def _rendered(cut: Cut, path: Path) -> DataCut:
    """A mixed or padded cut as a plain cut of the file that holds its audio."""
    source = AudioSource("file", [0], str(path))
    recording = Recording(cut.id, [source], cut.sampling_rate, cut.num_samples, cut.duration)
    supervisions = [fastcopy(each, recording_id=cut.id, channel=0) for each in cut.supervisions]
    # What is aligned with one track's time would be misplaced on the whole.
    custom = {
        key: value for key, value in (cut.custom or {}).items() if not isinstance(value, TemporalArray | Recording)
    }
    return MonoCut(cut.id, 0, cut.duration, 0, supervisions, recording=recording, custom=custom)
