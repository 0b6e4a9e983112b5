"""The options that say where a job runs, which ``extract`` and ``segment`` share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from lhotse_ext.errors import ConfigError
from lhotse_ext.extras import require

_OPTIONS = [
    click.option(
        "-j",
        "--num-jobs",
        type=click.IntRange(min=1),
        default=1,
        help="Worker processes, spread over the GPUs. One process already uses all the cores.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler."),
    click.option(
        "--rank",
        type=click.IntRange(min=0),
        help="This launch's place among --world-size, from 0.  [default: from torchrun or srun]",
    ),
    click.option(
        "--world-size",
        type=click.IntRange(min=1),
        help="How many launches share the work; 1 does it all here.  [default: from torchrun or srun]",
    ),
]


def launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command ``num_jobs``, ``scheduler``, ``rank`` and ``world_size``."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@contextmanager
def dask_client(address: str | None) -> Iterator[Any]:
    """A client of the scheduler at ``address``, or None without one."""
    if address is None:
        yield None
        return
    distributed = require("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot reach a Dask scheduler at {address}: {error}. Check the address.") from error
    with client:
        yield client
