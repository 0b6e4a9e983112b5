"""What reading a corpus gives, and how its parts are named."""

from collections.abc import Collection
from dataclasses import dataclass, field

from lhotse import CutSet

from lhotse_ext.corpora.names import SIDES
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


def side_of(part: str) -> str:
    """``"source"``, ``"target"``, or empty for a part that is not half of a pair."""
    side = part.rpartition("_")[2]
    return side if side in SIDES else ""


def partner_of(part: str) -> str | None:
    """The name of the other half of a pair."""
    side = side_of(part)
    return part.removesuffix(side) + ("target" if side == "source" else "source") if side else None


def paired_parts(parts: Collection[str]) -> list[tuple[str, str]]:
    """The names of the parts that are the two sides of the same pairs, source first."""
    partners = {part: partner_of(part) for part in parts if side_of(part) == "source"}
    return [(source, target) for source, target in partners.items() if target and target in parts]
