"""One indexed corpus of single cuts or of pairs, and which of them are kept."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from lhotse.cut import Cut, MixedCut

from lhotse_samplers.budget import Length
from lhotse_samplers.cut_index import CutIndex, join
from lhotse_samplers.index import row_blocks
from lhotse_samplers.position import Fingerprint
from lhotse_samplers.selection import Selection


class Corpus:
    """One index, or two that are joined by id. A row is a row of the first.

    :param name: the corpus's name in a mixture, which its cuts then carry as ``cut.corpus``.
    """

    def __init__(self, sides: list[CutIndex], name: str | None = None) -> None:
        self.sides, self.name = sides, name
        self._target_rows = join(*sides) if len(sides) == 2 else None
        #: Whether each row has passed every filter and selection.
        self.kept = np.ones(len(sides[0]), dtype=bool)

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def num_kept(self) -> int:
        return int(np.count_nonzero(self.kept))

    def measure(self, rows: np.ndarray, length: Length) -> np.ndarray:
        return self.sides[length.side].column(length)[self._rows_of(length.side, rows)]

    def read(self, rows: np.ndarray) -> list[list[Cut]]:
        """Return the cuts of each side."""
        return [self._named(index.read(self._rows_of(side, rows)), index) for side, index in enumerate(self.sides)]

    def passing(self, rule: Selection | Callable[[Cut], bool]) -> np.ndarray:
        """Return :attr:`kept` as it would be after a selection, or after a filter that is asked about every cut."""
        if isinstance(rule, Selection):
            return self.kept & rule.mask(self.sides[0].id_hashes(), self.measure)
        kept = self.kept.copy()
        for block in row_blocks(len(kept)):
            rows = block[kept[block]]
            kept[rows] = [all(map(rule, example)) for example in zip(*self.read(rows), strict=True)]
        return kept

    def fingerprint(self, lengths: Sequence[Length]) -> Fingerprint:
        """Identify the ids, these lengths and the kept rows. Paths and formats play no part."""
        columns = (self.measure(np.arange(len(self)), length).astype("<f8", copy=False) for length in lengths)
        return {
            "number of cuts": len(self),
            "ids or their order": _digest([self.sides[0].id_hashes()]),
            "durations or other lengths": _digest(columns),
            "cuts that pass filter()": "all" if self.kept.all() else f"{self.num_kept}/{_digest([self.kept])}",
        }

    def _rows_of(self, side: int, rows: np.ndarray) -> np.ndarray:
        return rows if side == 0 or self._target_rows is None else self._target_rows[rows]

    def _named(self, cuts: list[Cut], index: CutIndex) -> list[Cut]:
        if self.name is None:
            return cuts
        if index.holds_cuts:  # They are the user's own objects, and may belong to another corpus too.
            cuts = [_copy(cut) for cut in cuts]
        for cut in cuts:
            cut.corpus = self.name
        return cuts


def _copy(cut: Cut) -> Cut:
    """Copy as much of the cut as setting a custom field would change."""
    if isinstance(cut, MixedCut):
        return copy.deepcopy(cut)
    twin = copy.copy(cut)
    twin.custom = copy.copy(cut.custom)
    return twin


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()[:16]
