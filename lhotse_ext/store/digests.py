"""The digest of the samples behind each key, by which audio is recognised after it was moved, copied or touched.

Keys that have the same digest share their arrays. The samples are digested while they are in hand for the models,
so this reads nothing more, and it works alike for files, tars, pipes and mixes.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from lhotse_ext.files import replacing, unique_name
from lhotse_ext.store.keys import KEY, find_keys, pack_keys

RECORD = np.dtype([("key", KEY), ("digest", KEY)])


class SampleDigest:
    """Digests a clip's mono float32 samples, at the clip's own rate, in blocks of any size."""

    def __init__(self, sampling_rate: int) -> None:
        self._hash = xxh3_128(str(sampling_rate).encode())

    def add(self, block: np.ndarray) -> None:
        self._hash.update(np.ascontiguousarray(block, "<f4").data)

    def __str__(self) -> str:
        return self._hash.hexdigest()[:24]


def digests_folder(folder: Path) -> Path:
    return folder / "digests"


def record_digests(folder: Path, pairs: list[tuple[str, str]]) -> None:
    """Add pairs of a key and its digest to what the extraction in ``folder`` knows."""
    if not pairs:
        return
    digests_folder(folder).mkdir(exist_ok=True)
    with replacing(digests_folder(folder) / f"{unique_name()}.bin") as scratch:
        scratch.write_bytes(pack_keys(key + digest for key, digest in pairs).tobytes())


def all_records(folder: Path) -> Iterator[np.ndarray]:
    """Every record, a file at a time. A damaged one matches nothing, and then costs a second reading of its clip."""
    for path in sorted(digests_folder(folder).glob("*.bin")):
        content = path.read_bytes()
        yield np.frombuffer(content, RECORD, len(content) // RECORD.itemsize)


def records_with(folder: Path, column: str, values: np.ndarray) -> np.ndarray:
    """The records whose ``column``, which is "key" or "digest", holds one of ``values``."""
    values = np.sort(values)
    found = [records[find_keys(records[column], values)[0]] for records in all_records(folder)]
    return np.concatenate([np.empty(0, RECORD), *found])
