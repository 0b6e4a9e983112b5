"""Check and time the models on a GPU, within eight minutes: ``python -m benchmarks.gpu``, or ``make gpu-check``.

It needs no network and no weights. It prints two tables, and exits with status 1 if a check failed or was left out.
"""

import argparse
import faulthandler
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import checks, speeds, transcribing
from benchmarks.gpu.trial import RELEASED, Sizes, Trial
from benchmarks.tables import SPEED_HEADS, machine, print_table
from lhotse_ext import ConfigError
from lhotse_ext.models.devices import choose_device

_LAST_START = 360  # Seconds after which no further step is begun.
_HARD_STOP = 450  # A step that hangs ends the program here, with a traceback of where it was.


def run(device: torch.device, sizes: Sizes, seconds: float) -> list[str]:
    """Print the tables, and return what went wrong."""
    print(machine())
    if device.type == "cuda":
        print(
            f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        )
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        trial = Trial(device, sizes, Path(scratch), seconds)
        print_table(["Check", "Result"], trial.rows(checks.steps(trial) | transcribing.steps(trial)))
        print_table(SPEED_HEADS, (row.cells() for row in trial.rows(speeds.steps(trial))))
    return trial.problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cuda or cuda:1; without it, a machine that has no GPU is no error")
    name = parser.parse_args().device
    if name is None and not torch.cuda.is_available():
        print("Not run: torch sees no CUDA device.")
        return
    try:
        device = choose_device(name or "cuda")
    except ConfigError as error:
        raise SystemExit(str(error)) from error
    faulthandler.dump_traceback_later(_HARD_STOP, exit=True)
    if problems := run(device, RELEASED, _LAST_START):
        raise SystemExit("\n".join(["", *problems]))
    print("\nEvery check passed.")


if __name__ == "__main__":
    main()
