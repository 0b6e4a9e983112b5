"""``split``: parts for validation and testing that share nothing with the training data. Only manifests are written."""

import os
import tempfile
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import get_args

import numpy as np
from lhotse import CutSet

from lhotse_ext.errors import ConfigError, DataError, Rejection, read_rejection_list
from lhotse_ext.files import (
    compressing,
    json_line,
    refuse_to_replace,
    same_content,
    scratch_in,
    sync,
    user_path,
    write_jsonl,
    writing_in,
)
from lhotse_ext.reshaping.holding_out import By, Draw, Size
from lhotse_ext.reshaping.ties import Census, is_shared, lines_in
from lhotse_ext.store.folder import find_parts, manifest_path, refuse_other_manifests, rejections_path, write_rejections
from lhotse_ext.store.manifests import checked_cuts, decode_row, manifest_kind, open_cuts
from lhotse_ext.store.mixtures import with_held_out_name
from lhotse_ext.store.parts import HELD_OUT_KEY, VALIDATION_WORD, is_held_out, part_name, partner_of, side_of, split_of
from lhotse_ext.store.pruning import note_use

_LEFT_OUT = -1


@dataclass
class Split:
    """What :func:`split` wrote.

    :param kept_apart: ``"speakers"``, ``"the questions' speakers"``, ``"recordings"`` or ``"clips"``.
    :param manifests: the file of each part.
    :param sizes: the number of cuts in each part, and their seconds.
    :param rejected: the training cuts that were left out, as a part that was held out already has their recording.
    """

    kept_apart: str
    manifests: dict[str, Path] = field(default_factory=dict)
    sizes: dict[str, tuple[int, float]] = field(default_factory=dict)
    rejected: list[Rejection] = field(default_factory=list)

    @property
    def parts(self) -> dict[str, CutSet]:
        """The cuts of each part, read lazily."""
        return {part: open_cuts(path) for part, path in self.manifests.items()}


def split(
    data: CutSet | str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    dev: str | float | None = None,
    test: str | float | None = None,
    by: By | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Split:
    """Write a dataset's cuts as the parts ``train``, ``dev`` and ``test``. They point at its audio and its arrays.

    Speakers are kept apart if that brings each part within a factor of 1.5 of its size. Otherwise recordings are, if
    each new part then has at least half of its size, and ``train`` two thirds. Pairs and copies of one recording
    always stay together.

    Parts that the dataset has already keep their cuts. Only those for training are drawn from, and a single one of
    these becomes ``train``. An id that two of them bring into one new part gets its old part's name in front.

    :param data: a folder of cut manifests, one manifest or a CutSet, before or after extraction.
    :param dev: a share of the hours, as in ``"5%"``; a time, as in ``"2h"`` or ``"30min"``; or a number of samples.
    :param test: likewise.
    :param by: keep ``"speakers"``, ``"recordings"`` or only ``"clips"`` apart, and come as near to the sizes as that
        allows.
    :param seed: the same seed gives the same parts, whatever the order of the cuts.
    :param overwrite: replace manifests in ``output_dir`` that hold other cuts.
    :param progress: show progress bars on a terminal.
    :raises ConfigError: a path or a size is wrong, or the dataset has such a part already.
    :raises DataError: the dataset is damaged, or has too few recordings for these sizes.
    """
    sizes = {name: Size.parse(name, given) for name, given in (("dev", dev), ("test", test)) if given is not None}
    if not sizes:
        raise ConfigError("Say what to hold out, as in --dev 5% or --test 2h (dev='5%' in Python).")
    if by not in (None, *get_args(By)):
        raise ConfigError(f"by must be one of {', '.join(get_args(By))}, not {by!r}.")
    output_dir = user_path(output_dir)
    with tempfile.TemporaryDirectory() as scratch:
        manifests = _manifests(data, Path(scratch))
        routes = _routes(manifests, sizes, "The CutSet" if isinstance(data, CutSet) else str(data))
        _check_output(output_dir, {part for parts in routes.values() for part in parts}, manifests.values())

        census = Census(manifests, seed, progress)
        drawn, held_out = np.zeros(len(census.ids), bool), np.zeros(len(census.ids), bool)
        for part, numbers in census.ranges.items():
            drawn[numbers], held_out[numbers] = len(routes[part]) > 1, is_held_out(part)
        leaks = _leaks(census, held_out)
        if not (drawn := drawn & ~leaks).any():
            cause = "All of its training cuts are held out too" if leaks.any() else "It has no cuts to train on"
            raise DataError(f"{data} cannot be split. {cause}; `lhotse-ext analyze` says more.")
        draw = Draw(census, drawn, sizes)
        kept_apart, choices = draw.choose(by)
        choices[leaks] = _LEFT_OUT

        result = Split(kept_apart)
        with writing_in(output_dir), ExitStack() as stack:
            drafts = {part: stack.enter_context(scratch_in(output_dir)) for parts in routes.values() for part in parts}
            _write(manifests, census, routes, choices, _colliding(census, draw.counted, choices), drafts, result)
            _publish(drafts, output_dir, result, overwrite)
    return result


def _manifests(data: CutSet | str | os.PathLike[str], scratch: Path) -> dict[str, Path]:
    """The parts as JSON Lines files. Cuts in any other form are written to ``scratch`` first."""

    def written(cuts: CutSet, part: str) -> Path:
        write_jsonl(path := manifest_path(scratch, part), (cut.to_dict() for cut in checked_cuts(cuts)))
        return path

    if isinstance(data, CutSet):
        return {"": written(data, "")}
    found = find_parts(path := user_path(data))
    if found.get("") == path and manifest_kind(path) != "cuts":
        raise ConfigError(
            f"{path} is not a manifest of cuts. Run `lhotse-ext prepare` or `lhotse-ext extract` on a corpus first, "
            "and split the folder that this writes. Split cuts before exporting them to Shar."
        )
    if path.is_dir() and all(any(lines_in(each)) for each in found.values()):
        found = with_held_out_name(found)
    return {part: each if ".jsonl" in each.suffixes else written(open_cuts(each), part) for part, each in found.items()}


def _routes(parts: Collection[str], sizes: Collection[str], name: str) -> dict[str, list[str]]:
    """For each part, where its cuts go: first where they stay, and then, if it is drawn from, the new parts."""
    splits = list(dict.fromkeys(map(split_of, parts)))
    trained = [each for each in splits if not is_held_out(each)]
    drawn = [each for each in trained if not each or "train" in each] or trained
    if not drawn:
        raise ConfigError(f"{name} has no part for training, only {', '.join(splits)}. Give the manifest to split.")
    for each in filter(is_held_out, splits):
        if (new := "dev" if VALIDATION_WORD.search(each) else "test") in sizes:
            raise ConfigError(
                f"{name} has the part {each} already. Leave out --{new}; or to make a new one, split the dataset "
                "that this was made from, or give the manifest of the training cuts."
            )
    routes = {}
    for part in parts:
        own = split_of(part)
        stays = "train" if drawn == [own] or not (own or "train" in splits) else own
        routes[part] = [part_name(each, side_of(part)) for each in (stays, *sizes)] if own in drawn else [part]
    return routes


def _check_output(output_dir: Path, parts: Collection[str], inputs: Collection[Path]) -> None:
    if output_dir.resolve() in {path.resolve().parent for path in inputs}:
        raise ConfigError(f"{output_dir} holds the cuts to split, so they would be there twice. Give another folder.")
    refuse_other_manifests(output_dir, parts)


def _leaks(census: Census, held_out: np.ndarray) -> np.ndarray:
    """A mask of :meth:`Census.leaks`, and of the other halves of their pairs."""
    leaks = census.leaks(held_out)
    for part, numbers in census.ranges.items():
        if other := census.ranges.get(partner_of(part) or "?"):
            leaks[numbers] |= np.isin(census.ids[numbers], census.ids[other][leaks[other]])
    return leaks


def _colliding(census: Census, counted: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """A mask of the cuts that bring the same id into the new parts."""
    ids = census.ids[counted & (choices > 0)]
    return np.isin(census.ids, ids[is_shared(ids)]) & (choices > 0)


def _write(
    manifests: Mapping[str, Path],
    census: Census,
    routes: Mapping[str, list[str]],
    choices: np.ndarray,
    colliding: np.ndarray,
    drafts: Mapping[str, Path],
    result: Split,
) -> None:
    """Copy each cut's line to the draft of its part, and enter the sizes and the rejections in ``result``."""
    with ExitStack() as stack:
        files = {part: stack.enter_context(path.open("wb")) for part, path in drafts.items()}
        streams = {part: stack.enter_context(compressing(file)) for part, file in files.items()}
        for part, manifest in manifests.items():
            numbers, route = census.ranges[part], routes[part]
            for line, choice, collides in zip(lines_in(manifest), choices[numbers], colliding[numbers], strict=True):
                if choice != _LEFT_OUT:
                    streams[route[choice]].write(_moved(line, split_of(part) if collides else ""))
            for line in compress(lines_in(manifest), choices[numbers] == _LEFT_OUT) if _LEFT_OUT in choices else ():
                reason = "its recording, or that of its pair, is in a part that was held out already."
                result.rejected.append(Rejection(decode_row(line)["id"], reason, route[0]))
            for choice, new in enumerate(route):
                chosen, (count, seconds) = choices[numbers] == choice, result.sizes.get(new, (0, 0.0))
                result.sizes[new] = (
                    count + int(chosen.sum()),
                    seconds + float(census.seconds[numbers][chosen].sum(None, float)),
                )


def _moved(line: bytes, prefix: str) -> bytes:
    """A cut's line in its new part: with ``prefix`` before its id, and without the name of a split that it was in."""
    if not prefix and HELD_OUT_KEY.encode() not in line:
        return line if line.endswith(b"\n") else line + b"\n"
    row = decode_row(line)
    (row.get("custom") or {}).pop(HELD_OUT_KEY, None)
    return json_line(row | {"id": f"{prefix}-{row['id']}"} if prefix else row)


def _publish(drafts: Mapping[str, Path], output_dir: Path, result: Split, overwrite: bool) -> None:
    """Old parts go first, and training data comes last, so that a killed run leaves nothing that could leak."""
    paths = {manifest_path(output_dir, part): draft for part, draft in drafts.items()}
    refuse_to_replace(paths, lambda path: same_content(path, paths[path]), overwrite)
    rejections = rejections_path(output_dir)
    if result.rejected:
        refuse_to_replace([rejections], lambda path: read_rejection_list(path) == result.rejected, overwrite)
        write_rejections(output_dir, result.rejected)
    for path, draft in paths.items():
        sync(draft)
        path.unlink(missing_ok=True)
    result.sizes = {part: size for part, size in result.sizes.items() if size[0]}
    result.manifests = {part: manifest_path(output_dir, part) for part in result.sizes}
    for part in sorted(result.manifests, key=is_held_out, reverse=True):
        drafts[part].replace(result.manifests[part])
        note_use(result.manifests[part])
    sync(output_dir)
