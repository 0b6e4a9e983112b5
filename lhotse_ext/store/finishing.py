"""The last step of a job: the input's cuts, in their order, with their committed arrays attached."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lhotse_ext.errors import DataError, Rejection, describe_rejections
from lhotse_ext.files import scratch_in
from lhotse_ext.store.drafts import Drafts, changed_meanwhile
from lhotse_ext.store.edits import publish
from lhotse_ext.store.folder import (
    keep_copy,
    manifest_path,
    read_rejections,
    rejections_path,
    write_rejections,
    written_folder,
)
from lhotse_ext.store.inputs import Input
from lhotse_ext.store.job import Job
from lhotse_ext.store.kept import INCOMPLETE, is_kept
from lhotse_ext.store.keys import pack_keys, unpack_key
from lhotse_ext.store.lookup import Locations
from lhotse_ext.store.parts import partner_of
from lhotse_ext.store.rows import outline


@dataclass
class Work:
    """What became of the cuts of an input. The arrays have one element for each.

    :param wanted: the fields of this run. Those of earlier runs are attached to the cuts that have them.
    :param failures: why some keys have no arrays.
    :param own: a mask of the cuts whose keys this process worked out.
    """

    wanted: Sequence[str]
    keys: np.ndarray
    failures: Mapping[str, str]
    own: np.ndarray


def write_manifests(
    job: Job, cuts: Input, work: Work, earlier: Sequence[Rejection], advance: Callable[[int], object]
) -> tuple[dict[str, int], list[str]]:
    """Write each part's manifest and the list of rejections.

    :param earlier: the rows that were rejected while the corpus was read.
    :param advance: is told each number of cuts that have been written.
    :return: each part's number of cuts, and what the user should be warned of.
    """
    locations = {name: Locations(job, name, work.keys) for name in job.fields}
    kept, incomplete = is_kept(work.keys), work.keys == pack_keys([INCOMPLETE])[0]
    included = kept | np.logical_and.reduce([locations[name].found for name in work.wanted])
    failed = _reject(cuts, work, included)
    own_parts = [part for part, path in cuts.manifests.items() if path.resolve() == manifest_path(job.folder, part)]
    absent = _left_out_of_the_input(job.folder, cuts) if own_parts else []
    rejected = [*earlier, *absent, *failed]
    write_rejections(job.folder, rejected)
    if not (included & ~incomplete).any():
        reasons = describe_rejections(rejected, rejections_path(job.folder)) if rejected else ""
        no_audio = f"{incomplete.sum():,} cut(s) have no audio, or it is offline. " if incomplete.any() else ""
        raise DataError(f"No cut could be extracted. {no_audio}{reasons}".rstrip())

    for part in own_parts if failed else []:  # The rejected cuts are about to leave the only manifest that has them.
        keep_copy(manifest_path(job.folder, part))
    drafts = Drafts(job, cuts, work.keys, locations, included, work.own)
    _write(drafts, advance)

    notices = {
        "came with audio or arrays in memory, as from Shar. The manifest has placeholders for those.": drafts.in_memory,
        "have no audio, or it is offline. They keep their fields, but do not get all the new ones.": incomplete.sum(),
        "were rejected earlier, so this manifest lacks them. To try them again, extract from the corpus, or from "
        "before-extraction/ if the folder has that.": len(absent),
    }
    for name, stored in locations.items():
        lacking = included & ~kept & ~stored.found
        notices[f"lack the folder's field {name!r}. Run again with that field too."] = lacking.sum()
    counts = {part: int(included[numbers.start : numbers.stop].sum()) for part, numbers in cuts.numbers.items()}
    return counts, [f"{count:,} cut(s) {notice}" for notice, count in notices.items() if count]


def _write(drafts: Drafts, advance: Callable[[int], object]) -> None:
    """No manifest is replaced until the drafts of all parts are whole."""
    folder = drafts.job.folder
    written_folder(folder).mkdir(exist_ok=True)
    with ExitStack() as stack:
        paths = {part: stack.enter_context(scratch_in(folder)) for part in drafts.cuts.numbers}
        for part, path in paths.items():
            drafts.write(part, path, advance)
        for part, path in paths.items():
            publish(drafts.job, part, path, drafts.comes_from_folder(part))
    drafts.remove_pieces()


def _reject(cuts: Input, work: Work, included: np.ndarray) -> list[Rejection]:
    """Say why each cut is not ``included``, and take its partner out too: a pair stays or goes as a whole."""
    failed: dict[str, list[Rejection]] = {part: [] for part in cuts.numbers}
    for part in cuts.numbers:
        for number, cut in cuts.read(outline, ~included, part):
            if (reason := work.failures.get(unpack_key(work.keys[number]))) is None:
                raise changed_meanwhile(cut.id)
            failed[part].append(Rejection(cut.id, reason, part or None))
    rejected = [each for part in failed for each in failed[part]]
    for part in cuts.numbers:
        partner, ids = partner_of(part), {each.id for each in failed[part]}
        if not ids or partner not in cuts.numbers:
            continue
        for number, cut in cuts.read(outline, included, partner):
            if cut.id in ids:
                included[number] = False
                rejected.append(Rejection(cut.id, f"Its {part} cut was rejected.", partner))
    return rejected


def _left_out_of_the_input(folder: Path, cuts: Input) -> list[Rejection]:
    """When the input is this folder's own manifest, the cuts that it already lacks stay listed."""
    listed = list(read_rejections(folder))
    absent = {each.id for each in listed}
    if absent:
        absent.difference_update(cut.id for _, cut in cuts.read(outline, cuts.everything()))
    return [each for each in listed if each.id in absent]
