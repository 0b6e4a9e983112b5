"""Opening the inputs of a merge, and deciding which part of the result each of their manifests goes to."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from lhotse import CutSet
from lhotse.cut import Cut

from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path
from lhotse_ext.store.folder import MANIFEST_NAME, check_part_name, find_parts
from lhotse_ext.store.manifests import checked_cuts, manifest_kind, open_cuts, open_shar
from lhotse_ext.store.parts import HELD_OUT_KEY, is_held_out, is_training, part_name, partner_of, side_of, split_of

#: A dataset's folder, a manifest, a Shar folder, a CutSet, or CutSets by part.
Mergeable: TypeAlias = str | os.PathLike[str] | CutSet | Mapping[str, CutSet]


@dataclass
class Input:
    """One dataset.

    :param name: what messages call it.
    :param parts: its cuts, by the part of the result that they go to.
    """

    name: str
    parts: dict[str, CutSet]


def open_inputs(given: Iterable[Mergeable], output_dir: Path) -> list[Input]:
    """Manifests that are parts of one folder, such as the two sides of its pairs, count as one input.

    :raises ConfigError: one is no dataset or lies in ``output_dir``, or only some hold pairs.
    """
    inputs: list[Input] = []
    by_folder: dict[tuple[Path, str | None], Input] = {}
    for number, each in enumerate(given, start=1):
        if not isinstance(each, str | os.PathLike):
            inputs.append(Input(f"input {number}", _parts_in_memory(each)))
            continue
        given_path = user_path(each)
        parts = {part: _open(path, output_dir) for part, path in find_parts(given_path).items()}
        name = MANIFEST_NAME.fullmatch(given_path.name) if given_path.is_file() else None
        if not name or not (part := _telling_part(name["part"] or "")):
            inputs.append(Input(str(each), parts))
            continue
        folder = given_path.resolve().parent, name["corpus"]
        if folder not in by_folder or part in by_folder[folder].parts:
            inputs.append(Input(str(each), {}))
            by_folder[folder] = inputs[-1]
        by_folder[folder].parts[part] = parts[""]
    if not inputs:
        raise ConfigError("Give at least one dataset or manifest to merge.")
    _name_parts(inputs)
    if len({frozenset(map(side_of, each.parts)) for each in inputs}) > 1:
        described = "; ".join(
            f"{each.name} has {', '.join(part or 'one part' for part in each.parts)}" for each in inputs
        )
        raise ConfigError(
            f"Pairs cannot be merged with single cuts: {described}. Give one side of the pairs, such as their "
            "cuts_target.jsonl.gz, or train on a mixture."
        )
    return inputs


def cuts_of(inputs: list[Input]) -> Iterator[tuple[int, str, Cut]]:
    """Every cut, with the index of its input and its part."""
    for index, each in enumerate(inputs):
        for part, cuts in each.parts.items():
            yield from ((index, part, cut) for cut in checked_cuts(cuts))


def _parts_in_memory(cuts: object) -> dict[str, CutSet]:
    parts = dict(cuts) if isinstance(cuts, Mapping) else {"": cuts}
    for part, each in parts.items():
        check_part_name(part)
        if not isinstance(each, CutSet):
            raise ConfigError(f"An input must be a path, a CutSet or CutSets by part, not {type(each).__name__}.")
    return parts


def _open(path: Path, output_dir: Path) -> CutSet:
    if output_dir in (path.resolve(), path.resolve().parent):
        raise ConfigError(f"{path} would be both read and written. Give a new folder for the result, last of all.")
    if path.is_dir():
        return open_shar(path)
    if manifest_kind(path) != "cuts":
        raise ConfigError(f"{path} holds no Lhotse cuts. If it is a corpus, run `lhotse-ext prepare` on it first.")
    return open_cuts(path)


def _telling_part(part: str) -> str:
    """What counts in a manifest's name: ``dev`` and ``source`` do, but ``clean`` does not."""
    return part if is_training(part) or is_held_out(part) else side_of(part)


def _name_parts(inputs: list[Input]) -> None:
    """A side without its partner is no longer one. Cuts without a split are for training, unless they were held out."""
    for each in inputs:
        if not any(partner_of(part) in each.parts for part in each.parts):
            _rename(each, {part: split_of(part) for part in each.parts})
        if not any(map(split_of, each.parts)):
            first = next((cut for cuts in each.parts.values() for cut in checked_cuts(cuts)), None)
            held_out = (getattr(first, "custom", None) or {}).get(HELD_OUT_KEY, "")
            check_part_name(held_out)
            _rename(each, {part: part_name(held_out, part) for part in each.parts})
    if any(is_training(part) or is_held_out(part) for each in inputs for part in each.parts):
        for each in inputs:
            _rename(each, {part: part_name(split_of(part) or "train", side_of(part)) for part in each.parts})


def _rename(dataset: Input, names: dict[str, str]) -> None:
    if len(set(names.values())) == len(names):
        dataset.parts = {names[part]: cuts for part, cuts in dataset.parts.items()}
