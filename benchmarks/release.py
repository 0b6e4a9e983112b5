"""A checkout of an earlier release, for the benchmarks that run beside it."""

import os
import shutil
import subprocess
from pathlib import Path

RELEASE = "ac78dc9"
ROOT = Path(__file__).parents[1]


def release_checkout(given: Path | None, scratch: Path) -> Path:
    """The folder that the user gave, or else one under ``scratch`` that is filled from this repository's history."""
    if given is not None:
        return given.resolve()
    archive = scratch.resolve() / f"{RELEASE}.tar"
    if subprocess.run(["git", "archive", "--output", archive, RELEASE], cwd=ROOT).returncode:
        raise SystemExit(f"This repository has no commit {RELEASE}. Give a checkout of it with --release FOLDER.")
    shutil.unpack_archive(archive, archive.with_suffix(""))
    return archive.with_suffix("")


def importing_from(checkout: Path) -> dict[str, str]:
    """The environment in which a script imports both packages from ``checkout``.

    Start the script by its path: ``python -m`` and ``python -c`` would put the current folder first.
    """
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "samplers")])}
