"""How the parts of a dataset are named: by split, by side of a pair, or by both, as in ``train_source``."""

from collections.abc import Collection

SIDES = ("source", "target")


def part_name(*names: str) -> str:
    """Join a split and a side, either of which may be empty."""
    return "_".join(filter(None, names))


def side_of(part: str) -> str:
    """``"source"``, ``"target"``, or empty for a part that is not half of a pair."""
    side = part.rpartition("_")[2]
    return side if side in SIDES else ""


def split_of(part: str) -> str:
    """A part's name without its side: ``"train"`` for ``"train_source"``."""
    side = side_of(part)
    return part.removesuffix(side).removesuffix("_") if side else part


def is_training(part: str) -> bool:
    """Whether a part holds training data, as ``train`` and ``train-clean-100`` do."""
    return part.startswith("train")


def partner_of(part: str) -> str | None:
    """The name of the other half of a pair."""
    side = side_of(part)
    return part.removesuffix(side) + ("target" if side == "source" else "source") if side else None


def paired_parts(parts: Collection[str]) -> list[tuple[str, str]]:
    """The names of the parts that are the two sides of the same pairs, source first."""
    partners = {part: partner_of(part) for part in parts if side_of(part) == "source"}
    return [(source, target) for source, target in partners.items() if target and target in parts]
