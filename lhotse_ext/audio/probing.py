"""Reading the headers of many audio files at once."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from lhotse_ext.audio.files import Header, read_header
from lhotse_ext.errors import DataError

_THREADS = 8  # They wait for the disk or the network, so more than the cores is right.
_FILES_PER_TASK = 16
_TIMED_FILES = 9
#: Below this time for a file, threads lose more by taking turns in the interpreter than they gain.
_SLOW_SECONDS = 0.0003


def read_headers(paths: Iterable[str]) -> dict[str, Header | str]:
    """Each file's header, or else a sentence on why it is unusable. Slow storage is read on several threads."""
    unique = list(dict.fromkeys(paths))
    headers: dict[str, Header | str] = {}
    times = []
    for path in unique[:_TIMED_FILES]:
        began = time.perf_counter()
        headers |= _read_each([path])
        times.append(time.perf_counter() - began)
    rest = unique[_TIMED_FILES:]
    if not rest or median(times) < _SLOW_SECONDS:
        return headers | _read_each(rest)
    tasks = [rest[first : first + _FILES_PER_TASK] for first in range(0, len(rest), _FILES_PER_TASK)]
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for found in pool.map(_read_each, tasks):
            headers |= found
    finally:
        pool.shutdown(cancel_futures=True)
    return headers


def _read_each(paths: list[str]) -> dict[str, Header | str]:
    headers: dict[str, Header | str] = {}
    for path in paths:
        try:
            headers[path] = read_header(path)
        except DataError as error:
            headers[path] = str(error)
    return headers
