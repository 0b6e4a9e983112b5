"""One timed call of ``extract`` with stand-ins for the models. It runs under this release and under earlier ones.

Arguments: the manifest, the output folder, the rank and the number of ranks.
"""

import json
import re
import sys
import time
from pathlib import Path

from lhotse import CutSet

from lhotse_ext import SnacExtractor, extract
from lhotse_ext.extraction import run


class StandIn(SnacExtractor):
    """Has the provenance that the folder expects. It is never asked to compute, since all arrays are there."""

    sampling_rate = 24000

    def __init__(self, provenance: dict) -> None:
        super().__init__()
        self._provenance = provenance

    def provenance(self) -> dict:
        return self._provenance


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def main(manifest: str, folder: str, rank: str, world_size: str) -> None:
    measured = {"writing": 0.0}
    write_manifests = run.write_manifests

    def timed_writing(*arguments):
        began = time.perf_counter()
        result = write_manifests(*arguments)
        measured["writing"] += time.perf_counter() - began
        return result

    run.write_manifests = timed_writing
    fields = json.loads(Path(folder, "job.json").read_text())["fields"]
    extractors = {name: StandIn(provenance) for name, provenance in fields.items()}
    cuts = CutSet.from_jsonl_lazy(manifest)
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of the imports.
    before, began = peak_bytes(), time.perf_counter()
    extract(cuts, extractors, folder, rank=int(rank), world_size=int(world_size), progress=False)
    print(json.dumps({**measured, "seconds": time.perf_counter() - began, "bytes": peak_bytes() - before}))


if __name__ == "__main__":
    main(*sys.argv[1:])
