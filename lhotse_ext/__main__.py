"""The ``lhotse-ext`` process. torchrun starts it as ``python -m lhotse_ext``."""

import gc
import io
import sys

from lhotse_ext.cli import main


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file name or a transcript may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Searching torch's and numba's modules for garbage would take a second, most of it on the way out.
    gc.freeze()
    try:
        main(prog_name="lhotse-ext")
    finally:
        gc.freeze()


if __name__ == "__main__":
    run()
