"""What reading a corpus gives."""

from collections.abc import Collection
from dataclasses import dataclass, field

from lhotse import CutSet

from lhotse_ext.errors import Rejection


@dataclass
class Corpus:
    """The usable cuts of a corpus, and what was left out.

    :param parts: the cuts by part. The key is ``""`` if there is one part; otherwise the keys are
        ``"source"`` and ``"target"`` (with equal ids in equal order), splits such as ``"train"``, or both,
        as in ``"train_source"``.
    :param rejected: the rows or files that gave no cut, each with its place, cause and remedy.
    """

    parts: dict[str, CutSet] = field(default_factory=dict)
    rejected: list[Rejection] = field(default_factory=list)


def part_name(*names: str) -> str:
    """Join a split and a side, either of which may be empty."""
    return "_".join(filter(None, names))


def paired_parts(parts: Collection[str]) -> list[tuple[str, str]]:
    """The names of the parts that are the two sides of the same pairs, source first."""
    splits = [part.removesuffix("source") for part in parts if part == "source" or part.endswith("_source")]
    return [(f"{split}source", f"{split}target") for split in splits if f"{split}target" in parts]
