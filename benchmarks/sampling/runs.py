"""Running each measurement in a process of its own."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.sampling.corpus import write_manifest


class Entrant(NamedTuple):
    kind: str
    paths: list[Path]
    lhotse: Path | None = None


@dataclass
class Bench:
    folder: Path
    cuts: int
    repeats: int
    #: The module that holds the measurements.
    cases: str = "benchmarks.sampling.cases"

    def manifest(self, side: str = "source", scale: int = 1, suffix: str = ".jsonl.gz") -> Path:
        median, seed = {"source": (6, 0), "target": (9, 1)}[side]
        count = self.cuts * scale
        return write_manifest(self.folder / f"{side}-{count}{suffix}", count, median, seed)

    def run(self, case: str, kind: str, paths: list[Path], lhotse: Path | None = None) -> dict:
        """One measurement in a new process, optionally with another Lhotse first on its path."""
        cache = self.folder / f"cache-{kind}-{paths[0].name}"
        env = {**os.environ, "LHOTSE_SAMPLERS_CACHE": str(cache)}
        if lhotse:
            env["PYTHONPATH"] = str(lhotse)
        if case == "first_read" and cache.exists():
            shutil.rmtree(cache)
        command = [sys.executable, "-m", self.cases, case, kind, *map(str, paths)]
        return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)

    def race(self, case: str, *entrants: Entrant) -> list[dict]:
        """Each entrant's best run. They take turns, so that a slow spell of the machine hits them all."""
        rounds = [[self.run(case, *entrant) for entrant in entrants] for _ in range(self.repeats)]
        return [min(runs, key=lambda result: result["seconds"]) for runs in zip(*rounds, strict=True)]


def timing(result: dict) -> str:
    text = f"{result['seconds']:.3f} s"
    if "exact" in result:
        text += f" ({'exact' if result['exact'] else 'NOT exact'}, state of {result['state_bytes']:,} bytes)"
    return text
