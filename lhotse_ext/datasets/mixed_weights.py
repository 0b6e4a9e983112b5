"""Noticing a field that different weights made. Its arrays have one shape, so nothing else would fail."""

import logging

from lhotse.cut import Cut

_log = logging.getLogger(__name__)


class MixedWeights:
    """Warns once for each further set of weights, or precision, in a field.

    No cut is refused: which weights come first depends on the order, and would differ between ranks.
    """

    def __init__(self) -> None:
        self._seen: dict[str, dict[str, str]] = {}  # By field, then by weights: the first cut that has them.

    def watch(self, cut: Cut, field: str) -> None:
        """:param cut: one whose field has passed ``check_field``."""
        info = getattr(cut, f"{field}_info", {})
        seen = self._seen.setdefault(field, {})
        weights = " in ".join(filter(None, [info.get("weights"), info.get("precision")]))
        if not weights or weights in seen:  # Imported fields do not name their weights.
            return
        seen[weights] = f"cut {cut.id!r} has {weights} ({info.get('model')})"
        if len(seen) > 1:
            _log.warning(
                f"The field {field!r} comes from different weights: {next(iter(seen.values()))}, but {seen[weights]}. "
                "Extract everything with one model; `lhotse-ext analyze` names the cuts."
            )
