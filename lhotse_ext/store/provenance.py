"""What a field is and where it came from. Every stage asks this, and never the field's name."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from lhotse.array import Array, TemporalArray
from lhotse.cut import Cut

# These keys describe a model or a cut, but do not decide what the model computes.
_LABELS = ("model", "untrained", "import_path", "slots")
_ABOUT_THE_CUT = ("format", "audio")


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A typed view of the dict that is stored in ``job.json`` and in a cut's ``<field>_info``.

    The dict is kept as it was written, because a digest of it names the folder of the field's shards. Any entry may
    be missing, as in imported data, and then reads as None.

    The entries are ``format``, ``extractor``, ``model``, ``weights`` (a hash), ``frame_shift`` and the extractor's
    settings. Codes add ``codebook_size`` and ``slots``, and other packages' extractors ``config`` and ``import_path``.
    On a cut, ``audio`` holds the recording's duration, its number of channels and a digest of any transforms, by which
    a stale field is noticed.
    """

    entries: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, cut: Cut, field: str) -> "Provenance":
        """The provenance of a cut's field. It is empty if the cut has none."""
        custom = cut.custom or {}
        info = custom.get(f"{field}_info")
        entries = {key: info[key] for key in info if key not in _ABOUT_THE_CUT} if isinstance(info, dict) else {}
        array = custom.get(field)
        if "codebook_size" in entries and isinstance(array, Array | TemporalArray) and array.ndim == 2:
            entries.setdefault("slots", array.shape[1])  # Format 1 leaves this to the array's shape.
        return cls(entries)

    @property
    def extractor(self) -> str | None:
        """The name under which the extractor is registered with Lhotse."""
        return self.entries.get("extractor")

    @property
    def import_path(self) -> str | None:
        """``module:Class`` of an extractor that another package defines."""
        return self.entries.get("import_path")

    @property
    def model(self) -> str | None:
        """The hub name or path that the model was loaded from."""
        return self.entries.get("model")

    @property
    def config(self) -> dict[str, Any]:
        """The extractor's own settings, without ``model`` and ``device``."""
        return dict(self.entries.get("config") or {})

    @property
    def weights(self) -> str | None:
        """A hash of the model's weights."""
        return self.entries.get("weights")

    @property
    def untrained(self) -> bool:
        """Whether the weights were random, so that the field does not represent the audio."""
        return bool(self.entries.get("untrained"))

    @property
    def precision(self) -> str:
        """What the model computed in. Only a lowered precision is recorded."""
        return self.entries.get("precision", "float32")

    @property
    def frame_shift(self) -> float | None:
        """The model's true seconds between frames. It is None for one value that describes a whole cut."""
        return self.entries.get("frame_shift")

    @property
    def codebook_size(self) -> int | None:
        """For codes, how many different ones a slot can hold."""
        return self.entries.get("codebook_size")

    @property
    def slots(self) -> int | None:
        """For codes, how many make up one frame."""
        return self.entries.get("slots")

    @property
    def is_codes(self) -> bool:
        """Whether the field holds a codec's codes, as opposed to embeddings or other values."""
        return self.codebook_size is not None

    def to_dict(self) -> dict[str, Any]:
        """The entries, as they are stored."""
        return dict(self.entries)

    def digest(self) -> str:
        """Eight hexadecimal digits that differ between any two models or settings that give different arrays."""
        return hashlib.sha256(json.dumps(self._decisive(), sort_keys=True).encode()).hexdigest()[:8]

    def same_weights(self, other: "Provenance") -> bool:
        """Whether one model made both fields, whatever its settings. Weights that were not recorded match any."""
        return not (self.weights and other.weights) or self.weights == other.weights

    def differences(self, new: "Provenance") -> str:
        """Say what would make ``new`` give other arrays than this one. The text is empty if nothing would."""
        before, after = ({"precision": each.precision} | each._decisive() | each.config for each in (self, new))
        changes = []
        for key in before | after:
            if key == "config" or before.get(key) == after.get(key):
                continue
            if key == "weights":
                changes.append(
                    f"the weights were {self.weights} ({self.model}) and are now {new.weights} ({new.model})"
                )
            else:
                changes.append(f"{key} was {before.get(key)!r} and is now {after.get(key)!r}")
        return "; ".join(changes)

    def _decisive(self) -> dict[str, Any]:
        return {key: value for key, value in self.entries.items() if key not in _LABELS + _ABOUT_THE_CUT}
