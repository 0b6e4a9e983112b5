"""Running kernels on as many threads as torch is set to use."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def threaded_map() -> Iterator[Callable[..., Iterable[Any]]]:
    """A function like ``map``, which starts its calls in order. They are finished once its result has been read."""
    if torch.get_num_threads() == 1:
        yield map
        return
    pool = ThreadPoolExecutor(torch.get_num_threads(), "lhotse-ext-kernel")
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the rest.
