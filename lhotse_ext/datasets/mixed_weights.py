"""Noticing a field that different models made. Its arrays all have one shape, so nothing else would fail."""

import logging

from lhotse.cut import Cut, MixedCut

from lhotse_ext.store.provenance import Provenance

_log = logging.getLogger(__name__)


class MixedWeights:
    """Warns once for each further model, or setting of a model, that a field was made with.

    No cut is refused, because which model comes first depends on the order and would differ between ranks.
    """

    def __init__(self) -> None:
        # For each field, every provenance that was seen, with the id of the first cut that has it.
        self._seen: dict[str, list[tuple[Provenance, str]]] = {}

    def watch(self, cut: Cut, field: str) -> None:
        """Compare the cut's field, which has passed ``check_field``, with those of the cuts before it."""
        if isinstance(cut, MixedCut):
            cut = next(track.cut for track in cut.tracks if track.cut.has_custom(field))
        provenance = Provenance.of(cut, field)
        seen = self._seen.setdefault(field, [])
        # Imported fields do not name their weights, so there is nothing to compare.
        if not provenance.weights or any(not earlier.differences(provenance) for earlier, _ in seen):
            return
        if seen:
            first, first_id = seen[0]
            _log.warning(
                f"The field {field!r} comes from different weights or settings: cut {first_id!r} has "
                f"{_model(first)}, but cut {cut.id!r} has {_model(provenance)} ({first.differences(provenance)}). "
                "Extract everything with one model; `lhotse-ext analyze` names the cuts."
            )
        seen.append((provenance, cut.id))


def _model(provenance: Provenance) -> str:
    return f"{provenance.weights} in {provenance.entries.get('precision', 'float32')}"
