"""Printing results as the Markdown tables that the docs hold."""

import platform
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from lhotse_ext.models.cpu.vectors import LANES

SPEED_HEADS = ("Work", "lhotse-ext", "Peers", "Ratio to the best", "Notes")


class Row(NamedTuple):
    """One piece of work. Speeds are in ``unit``, and higher is better."""

    work: str
    ours: float
    peers: Mapping[str, float]
    notes: str
    unit: str = "x"

    def cells(self) -> list[str]:
        ranked = sorted(self.peers.items(), key=lambda peer: -peer[1])
        peers = ", ".join(f"{name} {self._speed(speed)}" for name, speed in ranked)
        return [self.work, self._speed(self.ours), peers, f"**{self.ours / ranked[0][1]:.2f}**", self.notes]

    def _speed(self, value: float) -> str:
        if value < 1:
            return f"{value:.2f}{self.unit}"
        return f"{value:,.{1 if value < 100 else 0}f}{self.unit}"


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Each row is printed as soon as it is known."""
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def print_speeds(*benchmarks: Callable[[Path], Iterable[Row]]) -> None:
    """One table of the rows of ``benchmarks``, each of which gets an empty folder."""

    def rows() -> Iterable[list[str]]:
        for benchmark in benchmarks:
            with tempfile.TemporaryDirectory() as scratch:
                yield from (row.cells() for row in benchmark(Path(scratch)))

    print(machine())
    print_table(SPEED_HEADS, rows())


def machine() -> str:
    """The processor and the versions that the figures depend on."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "lhotse"))
    return f"{processor}, vectors of {LANES} lanes, Python {platform.python_version()}, {versions}"
