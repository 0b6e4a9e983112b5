"""The two kinds of failure that a user can mend, and the record of one item that was left out."""

from dataclasses import dataclass


class DataError(ValueError):
    """The data cannot be used as it is. The command exits with status 1."""


class ConfigError(ValueError):
    """An argument, a setting or a model name is wrong. The command exits with status 2."""


@dataclass(frozen=True)
class Rejection:
    """A row or cut that was left out while the rest went on: one line of ``rejected.jsonl``."""

    id: str
    reason: str
    #: The corpus part (``source``, ``train`` and so on), or None when it applies to every part.
    part: str | None = None

    def to_dict(self) -> dict[str, str]:
        return {"id": self.id, "reason": self.reason} | ({"part": self.part} if self.part else {})
