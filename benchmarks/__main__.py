"""Every benchmark in turn, each printing its tables of docs/benchmarks.md: ``make bench``."""

import argparse
import os
import subprocess
import sys
from functools import partial

from benchmarks.race import environment, pin

# The cores that each runs on. None leaves the choice to the benchmark.
BENCHMARKS = {
    "extraction": None,
    "whisper_rounding": None,
    "whisper_drift": None,
    "long_recording": None,
    "mimi": None,
    "gpu": None,
    "preparing": 1,
    "packed_corpora": 1,
    "bookkeeping": 1,
    "around_the_model": 1,
    "splitting": 1,
    "sampling": 1,
    "sampling.mixtures": 1,
    "packed_training": 1,
    "analysis": 1,
    "recording_checks": 1,
    "planted_faults": None,
    "whisper_batches": 1,
    "alignment": None,
    "segmenting": 1,
    "scoring": None,
    "recipes": None,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--digits", help="the Free Spoken Digit Dataset's folder")
    parser.add_argument("--ljspeech", help="the LJ Speech Dataset's folder")
    parser.add_argument("--lhotse2", help="for sampling: a folder that holds Lhotse 2")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"There is no benchmark {unknown.pop()!r}. Choose from {', '.join(BENCHMARKS)}.")

    def passed_on(*names: str) -> list[str]:
        return [f"--{name}={getattr(options, name)}" for name in names if getattr(options, name)]

    arguments = {
        "alignment": [options.digits],
        "planted_faults": passed_on("digits", "ljspeech"),
        "recipes": [options.digits],
        "segmenting": passed_on("digits", "ljspeech"),
        "sampling": passed_on("lhotse2"),
        "scoring": passed_on("digits", "ljspeech"),
        "whisper_drift": [f"--corpus={options.ljspeech}"] if options.ljspeech else [],
    }
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # They would break up the tables.
    failed = []
    for name in options.names or BENCHMARKS:
        cores = BENCHMARKS[name]
        print(f"\n## {name}\n", flush=True)
        if name in ("alignment", "recipes") and not options.digits:
            print("Not run: it needs recordings. Give DIGITS=folder.")
            continue
        if name == "segmenting" and not (options.digits and options.ljspeech):
            print("Not run: it needs recordings. Give DIGITS=folder and LJSPEECH=folder.")
            continue
        command = [sys.executable, "-m", f"benchmarks.{name}", *arguments.get(name, [])]
        limits = {"env": environment({}, cores), "preexec_fn": partial(pin, cores)} if cores else {}
        if subprocess.run(command, **limits).returncode:
            failed.append(name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
