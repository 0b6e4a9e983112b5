"""What a worker says about the cuts that it was given. Tasks send it back, so it reaches every launcher's log."""

from dataclasses import dataclass, field

from lhotse_ext.audio.faults import SampleFault

_NAMED_CUTS = 5


@dataclass
class Suspects:
    """The cuts whose samples have one kind of fault: their number, the ids of the first few, and what the first has."""

    message: str
    count: int = 0
    ids: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        others = f" and {self.count - len(self.ids):,} more" if self.count > len(self.ids) else ""
        return (
            f"{self.count:,} cut(s) were extracted from audio that looks wrong: {', '.join(map(repr, self.ids))}"
            f"{others}. In the first: {self.message} `lhotse-ext analyze --audio` lists them all."
        )


@dataclass
class WorkerOutcome:
    """The results that are not arrays.

    :param failures: the reason why a cut could not be extracted, by its key.
    :param recognised: the keys whose samples turned out to have all their arrays already, as bytes end to end.
    :param suspects: the cuts whose samples look wrong, by the kind of fault.
    :param devices: what the models ran on.
    """

    failures: dict[str, str] = field(default_factory=dict)
    recognised: bytearray = field(default_factory=bytearray)
    suspects: dict[str, Suspects] = field(default_factory=dict)
    devices: set[str] = field(default_factory=set)

    def suspect(self, cut_id: str, fault: SampleFault) -> None:
        self._add_suspects(fault.kind, Suspects(fault.message, 1, [cut_id]))

    def add(self, other: "WorkerOutcome") -> None:
        self.failures |= other.failures
        self.recognised += other.recognised
        self.devices |= other.devices
        for kind, suspects in other.suspects.items():
            self._add_suspects(kind, suspects)

    def _add_suspects(self, kind: str, new: Suspects) -> None:
        suspects = self.suspects.setdefault(kind, Suspects(new.message))
        suspects.count += new.count
        suspects.ids = (suspects.ids + new.ids)[:_NAMED_CUTS]
