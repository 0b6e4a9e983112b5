"""Every benchmark in turn, each printing the tables that the docs hold: ``make bench``."""

import argparse
import os
import subprocess
import sys
from functools import partial

from benchmarks.race import environment, pin

# Where the figures stand, and the cores to run on. None leaves the choice to the benchmark.
BENCHMARKS = {
    "extraction": ("docs/benchmarks.md", None),
    "mimi": ("docs/extractors.md", None),
    "gpu": ("docs/benchmarks.md", None),
    "whisper_rounding": ("docs/benchmarks.md", None),
    "whisper_fit": ("docs/benchmarks.md", None),
    "long_recording": ("docs/benchmarks.md", None),
    "sampling": ("docs/sampler-benchmarks.md", 1),
    "analysis": ("docs/analysis.md", 1),
    "whisper_batches": ("recipes/whisper_finetuning/README.md", 1),
    "alignment": ("docs/alignment.md", None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--digits", help="for alignment: a folder of the Free Spoken Digit Dataset's recordings")
    parser.add_argument("--lhotse2", help="for sampling: a folder that holds Lhotse 2")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"There is no benchmark {unknown.pop()!r}. Choose from {', '.join(BENCHMARKS)}.")

    arguments = {"alignment": [options.digits], "sampling": ["--lhotse2", options.lhotse2] if options.lhotse2 else []}
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # They would break up the tables.
    failed = []
    for name in options.names or BENCHMARKS:
        page, cores = BENCHMARKS[name]
        print(f"\n## {name}, for {page}\n", flush=True)
        if name == "alignment" and not options.digits:
            print("Not run: it needs recordings. Give DIGITS=folder.")
            continue
        command = [sys.executable, "-m", f"benchmarks.{name}", *arguments.get(name, [])]
        limits = {"env": environment({}, cores), "preexec_fn": partial(pin, cores)} if cores else {}
        if subprocess.run(command, **limits).returncode:
            failed.append(name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
