"""Finding a corpus's shards, and the subset and the split that each belongs to."""

import fnmatch
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.names import list_names, split_named
from lhotse_ext.corpora.packed.cards import choose_subset, read_card, unknown_subset
from lhotse_ext.corpora.packed.copies import holds_copies
from lhotse_ext.corpora.splits import look_like_splits, part_for
from lhotse_ext.errors import Rejection
from lhotse_ext.store.folder import cut_manifests
from lhotse_ext.store.manifests import is_shar

_MAX_DEPTH = 4
_ONE_OF_MANY = re.compile(r"(?P<name>.+?)-(?P<number>\d{4,6})-of-(?P<total>\d{4,6})\b.*")
_SUFFIX = re.compile(r"(\.tar)?\.\w+$")
_SHARD_NUMBER = re.compile(r"(?:[-_.]?(?:shard|part)?[-_.]?\d{4,})+$|[-_.]?(?:shard|part)?[-_.]?\d+$")

_log = logging.getLogger(__name__)


class Shard(NamedTuple):
    """A file of a corpus."""

    path: Path
    #: The part that it belongs to. It is empty if the corpus has only one.
    split: str = ""


def shard_files(folder: Folder, suffixes: tuple[str, ...], depth: int = _MAX_DEPTH) -> list[Path]:
    """The files with one of ``suffixes`` in a folder and below it, apart from the results of our own commands."""
    found = [folder.path / name for name in sorted(name for name in folder.names() if name.lower().endswith(suffixes))]
    for path in folder.subfolders if depth else []:
        inner = shard_files(Folder(path), suffixes, depth - 1)
        if inner and not (holds_copies(path) or is_shar(Folder(path).names()) or cut_manifests(path)):
            found += inner
    return found


def nearest_shard_files(folder: Folder, suffixes: tuple[str, ...]) -> list[Path]:
    """The files with one of ``suffixes`` in a folder itself, or else in its folder ``data``."""
    found = shard_files(folder, suffixes, depth=0)
    if not found and (folder.path / "data").is_dir():
        return shard_files(Folder(folder.path / "data"), suffixes, depth=0)
    return found


def is_numbered(path: Path) -> bool:
    """Whether a file is named as one of a series is: ``train-000017.tar`` or ``train-00000-of-00002.parquet``."""
    return bool(_ONE_OF_MANY.fullmatch(path.name) or re.search(r"\d{4}$", _SUFFIX.sub("", path.name)))


def select_shards(
    root: Path, files_in: Callable[[Folder], list[Path]], subset: str | None, *, folders_overlap: bool
) -> list[Shard]:
    """Choose among the shards under ``root`` and give each its split, by the dataset's card or else by their names.

    :param root: a corpus's folder, or one shard.
    :param files_in: lists the shards in a folder.
    :param folders_overlap: whether folders that each hold splits are alternatives, of which one must be chosen.
    :raises ConfigError: ``subset`` is unknown, or is needed and missing.
    """
    if not root.is_dir():
        if subset is not None:
            raise unknown_subset([], subset, root)
        return [Shard(root)]
    names = {path.relative_to(root).as_posix(): path for path in files_in(Folder(root))}
    splits = _by_card(root, list(names), subset) or _by_names(root, list(names), subset, folders_overlap)
    is_one_part = len(set(splits.values())) == 1
    shards = [Shard(names[name], "" if is_one_part else split) for name, split in splits.items()]
    return sorted(shards, key=lambda shard: (not shard.split.startswith("train"), shard.split))


def missing_shards(shards: Sequence[Shard]) -> Iterator[Rejection]:
    """A rejection for each set of files such as ``train-00001-of-00003`` that has gaps."""
    present: dict[tuple[Path, str, str, str], set[int]] = defaultdict(set)
    for shard in shards:
        if name := _ONE_OF_MANY.fullmatch(shard.path.name):
            present[shard.path.parent, name["name"], name["total"], shard.split].add(int(name["number"]))
    for (folder, stem, total, split), numbers in present.items():
        first = 1 if int(total) in numbers else 0  # Some writers count from one.
        absent = sorted(set(range(first, first + int(total))) - numbers)
        if missing := [Path(f"{stem}-{number:0{len(total)}d}-of-{total}") for number in absent]:
            reason = f"{folder} lacks the shards {list_names(missing)}. Download them, or go without their rows."
            yield Rejection(missing[0].name, reason, split or None)


def broken_shard(shard: Shard, cause: object, rows_read: int = 0) -> Rejection:
    """The rejection for a shard that cannot be read, or not beyond its first ``rows_read`` rows."""
    try:
        with shard.path.open("rb") as file:
            is_pointer = file.read(23) == b"version https://git-lfs"
    except OSError as error:
        is_pointer, cause = False, error.strerror
    if is_pointer:
        reason = f"{shard.path} is a Git LFS pointer, not a shard. Run 'git lfs pull'."
    else:
        extent = f"after its first {rows_read:,} row(s)" if rows_read else "at all"
        gist = " ".join(str(cause).split()).rstrip(".")[:300]
        reason = f"The shard {shard.path} cannot be read {extent}: {gist}. Download or copy it again."
    _log.warning(reason)  # One line among the rejections would hide that thousands of clips are missing.
    return Rejection(shard.path.name, reason, shard.split or None)


def _matches(name: str, pattern: str) -> bool:
    """Whether a path fits a card's pattern, in which only ``**`` passes from one folder into another."""
    pattern = pattern.removeprefix("./")
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)


def _by_card(root: Path, names: list[str], subset: str | None) -> dict[str, str]:
    """Each chosen shard's split, if the card's patterns fit any of ``names``."""
    subsets = read_card(root / "README.md")
    files = {
        each: {name: split for split, pattern in subsets[each].patterns for name in names if _matches(name, pattern)}
        for each in subsets
    }
    downloaded = {each: subsets[each] for each in subsets if files[each]}
    if not downloaded:
        return {}
    chosen = choose_subset(downloaded, subset, root)
    if subset is None and len(downloaded) > 1:
        _log.warning(f"{root}: reading the default subset, {chosen}. For another, pass --subset NAME.")
    for split in dict.fromkeys(split for split, _ in subsets[chosen].patterns):
        if split not in files[chosen].values():
            _log.warning(f"{root}: the card lists the split {split!r}, but none of its files is here.")
    if unlisted := sorted(set(names).difference(*files.values())):
        _log.warning(f"{root}: the card does not list {list_names([*map(Path, unlisted)])}, so they are not read.")
    if not any(files[chosen].values()):
        return _splits_by_name(root, list(files[chosen]))
    return {name: part_for(split or "train") for name, split in files[chosen].items()}


def _by_names(root: Path, names: list[str], subset: str | None, folders_overlap: bool) -> dict[str, str]:
    splits = _splits_by_name(root, names)
    groups = {
        name: [each for each in name.split("/")[:-1] if each != "data" and part_for(each) != splits[name]]
        for name in names
    }
    choices = sorted({"/".join(folders) for folders in groups.values()} - {""})
    if subset is not None:
        chosen = [name for name, folders in groups.items() if subset in (*folders, "/".join(folders))]
        if not chosen:
            raise unknown_subset(choices, subset, root)
        return {name: splits[name] for name in chosen}
    if folders_overlap and len(choices) > 1 and any(splits.values()):
        raise unknown_subset(choices, None, root)
    return splits


def _splits_by_name(root: Path, names: list[str]) -> dict[str, str]:
    """Each shard's split, from its folders or its own name. All are empty if no name suggests one."""
    paths = {name: Path(name) for name in names}
    folders = {folder for path in paths.values() for folder in path.parents}
    # A folder such as "holdout" is a split too, if it lies beside one that is named like a split.
    homes = {folder.parent for folder in folders if split_named(folder.name)}
    homes |= {folder for folder in folders if (root / folder / "dataset_dict.json").is_file()}
    stated, guessed = {}, {}
    for name, path in paths.items():
        inside = [each.name for each in reversed(path.parents[:-1]) if each.parent in homes and each.name != "data"]
        if inside:
            stated[name] = part_for(inside[0])
        elif numbered := _ONE_OF_MANY.fullmatch(path.name):
            stated[name] = part_for(numbered["name"])
        else:
            guessed[name] = part_for(_SHARD_NUMBER.sub("", _SUFFIX.sub("", path.name)) or "other")
    stems = {*stated.values(), *guessed.values()}
    if guessed and not look_like_splits(stems):
        return dict.fromkeys(names, "")
    # "books-train" is just "train", unless there is a "calls-train" too.
    uses = Counter(map(split_named, stems))
    guessed |= {name: split for name, stem in guessed.items() if (split := split_named(stem)) and uses[split] == 1}
    return {name: stated.get(name) or guessed[name] for name in names}
