"""What reading a corpus gives."""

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
