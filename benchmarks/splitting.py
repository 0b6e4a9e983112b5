"""The time and memory that ``split`` takes for each cut of an extracted corpus: ``python -m benchmarks.splitting``."""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.bookkeeping import make_job, peak_bytes, timed_extract
from benchmarks.tables import machine, print_table
from lhotse_ext import split


def timed_split(folder: Path) -> tuple[float, int]:
    """The CPU seconds that one call takes, and the bytes by which it raises the peak of memory."""
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of the imports.
    before, began = peak_bytes(), time.process_time()
    split(folder, folder.with_name("parts"), dev="5%", test="5%")
    return time.process_time() - began, peak_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuts", type=int, nargs="+", default=[200_000], help="the corpus sizes")
    rows = []
    for count in parser.parse_args().cuts:
        with tempfile.TemporaryDirectory() as name:
            manifest, folder = make_job(Path(name).resolve(), count)
            timed_extract(manifest, folder, 0, 1)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, added = fresh.submit(timed_split, folder).result()
        rows.append([f"{count:,}", f"{seconds:.1f} s", f"{added / count:,.0f} B"])
    print(machine())
    print_table(["Cuts", "CPU time of `split`", "Added memory a cut"], rows)


if __name__ == "__main__":
    main()
