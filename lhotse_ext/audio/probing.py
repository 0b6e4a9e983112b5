"""Reading the headers of many audio files at once."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from lhotse_ext.audio.files import Header, read_header
from lhotse_ext.errors import DataError

_THREADS = 8  # They wait for the disk or the network, so more than the cores is right.
_FILES_PER_TASK = 128


def read_headers(paths: Iterable[str]) -> dict[str, Header | str]:
    """Each file's header, or else a sentence on why it is unusable."""
    unique = list(dict.fromkeys(paths))
    tasks = [unique[i : i + _FILES_PER_TASK] for i in range(0, len(unique), _FILES_PER_TASK)]
    headers: dict[str, Header | str] = {}
    progress = tqdm(total=len(unique), desc="Reading audio headers", unit="file", delay=2, disable=None)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for found in pool.map(lambda task: {path: _header_or_fault(path) for path in task}, tasks):
            headers |= found
            progress.update(len(found))
    finally:
        pool.shutdown(cancel_futures=True)
        progress.close()
    return headers


def _header_or_fault(path: str) -> Header | str:
    try:
        return read_header(path)
    except DataError as error:
        return str(error)
