"""Telling whether a stored cut's audio is still there, and still what its fields were computed from."""

import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import platformdirs
from lhotse.array import Array, TemporalArray
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from xxhash import xxh3_128

from lhotse_ext.audio.cut_audio import read_cut
from lhotse_ext.errors import ConfigError, DataError, Rejection
from lhotse_ext.store.folder import manifest_path
from lhotse_ext.store.keys import (
    KEY,
    RECORD,
    SampleDigest,
    Stamp,
    all_records,
    digests_folder,
    is_offline,
    stamp_of,
    unpack_key,
)
from lhotse_ext.store.manifests import Row, manifest_rows
from lhotse_ext.store.parts import split_of

_LOADING = threading.Lock()
_RECORDS: dict[Path, tuple[int, np.ndarray]] = {}  # By folder, a version and what :func:`_records` gives.
_VERDICT_BYTES, _VERDICT_PLACES = 8, 1 << 24


def audio_changed(cut: Cut, field: str) -> bool:
    """Whether the cut's audio is known to have been replaced since ``field`` was extracted. It never raises.

    This costs a ``stat`` if the file was left alone. Otherwise, and always for a command or a URL, the samples decide,
    so that a file that was only moved, copied or touched has not changed. Such a file is read only once. The answer is
    False where it cannot be known: for imported fields, Shar, offline audio, cuts that were truncated or transformed,
    commands that may not be run, and arrays that were stored without a digest.
    """
    if (array := _array_of_whole_cut(cut, field)) is None:
        return False
    folder, stored_key = _folder_of(array.storage_path), array.storage_key
    stamp = stamp_of(cut, folder, time.time_ns())
    if _is_stored_under(array, stamp):
        return False
    then = digests_of(folder, stored_key)
    if not then or then & digests_of(folder, stamp.key):
        return False
    verdict = _Verdict(stamp.key, then)
    if verdict.is_remembered():
        return False
    with suppress(ConfigError):  # Its command may not be run.
        if samples_differ(cut, then):
            return True
    if not is_offline(cut):
        verdict.remember()
    return False


def _is_stored_under(array: Array, stamp: Stamp) -> bool:
    """An array may also be stored under the base of its stamp alone."""
    key = array.storage_key
    return key == stamp.key or (key == stamp.base and stamp.changed <= written_at(Path(array.storage_path)))


class PresentAudio:
    """Proves that arrays were computed from exactly the samples that a plain cut has now.

    This is stricter than :func:`audio_changed`, which gives a cut the benefit of any doubt.
    """

    def __init__(self, cut: DataCut) -> None:
        self._cut = cut

    def digest_if_it_made(self, array: Array) -> str | None:
        """The digest of the cut's samples, or None without proof. Files that were left alone are seldom read."""
        if array.storage_type != "numpy_hdf5" or not self._cut.has_recording:
            return None
        folder, then = _folder_of(array.storage_path), digests_behind(array)
        stamp = stamp_of(self._cut, folder, time.time_ns())
        if _is_stored_under(array, stamp):
            return min(then) if then else self._digest
        if known := then & digests_of(folder, stamp.key):
            return min(known)
        return self._digest if then and self._digest in then else None

    def digest_if_offline(self, field: str) -> str | None:
        """Audio that is out of reach is taken to be what it was, if the cut still has the span of ``field``."""
        return recorded_digest(self._cut, field) if is_offline(self._cut) and not self._digest else None

    @cached_property
    def _digest(self) -> str | None:
        digest = SampleDigest(self._cut.sampling_rate)
        try:
            read_cut(self._cut, [], on_block=digest.add)
        except DataError:  # Audio that cannot be read proves nothing.
            return None
        return str(digest)


def digests_behind(array: Array) -> set[str]:
    """What its extraction has recorded of the samples that an array was computed from."""
    return (
        digests_of(_folder_of(array.storage_path), array.storage_key) if array.storage_type == "numpy_hdf5" else set()
    )


class _Verdict:
    """That the samples behind ``key`` have one of ``digests``, as the user's cache remembers it for every process.

    The file is a hash table of a fixed size, so it needs no lock and no cleaning. An entry that is lost, or that cannot
    be written, only costs another reading.
    """

    def __init__(self, key: str, digests: set[str]) -> None:
        hashed = xxh3_128(" ".join([key, *sorted(digests)]).encode())
        self._path = platformdirs.user_cache_path("lhotse-ext") / "unchanged-audio.bin"
        self._offset = hashed.intdigest() % _VERDICT_PLACES * _VERDICT_BYTES
        self._entry = hashed.digest()[:_VERDICT_BYTES]

    def is_remembered(self) -> bool:
        with suppress(OSError), self._path.open("rb", buffering=0) as file:
            file.seek(self._offset)
            return file.read(_VERDICT_BYTES) == self._entry
        return False

    def remember(self) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            with self._path.open("r+b", buffering=0) as file:
                file.seek(self._offset)
                file.write(self._entry)


def recorded_digest(cut: Cut, field: str) -> str | None:
    """The digest of the samples that ``field`` was computed from, if it is known and the cut is still whole."""
    if (array := _array_of_whole_cut(cut, field)) is None:
        return None
    return min(digests_behind(array), default=None)


def samples_differ(cut: Cut, digests: set[str]) -> bool:
    """Read a cut, and tell whether its audio is another than it was. Offline audio is taken to be the same.

    :param digests: what is recorded of its samples. It is empty if they could not be read.
    """
    now = SampleDigest(cut.sampling_rate if cut.has_recording else 0)
    try:
        read_cut(cut, [], on_block=now.add, allow_faults=bool(digests))
    except DataError:
        return bool(digests) and not is_offline(cut)
    return str(now) not in digests


def digests_of(folder: Path, key: str) -> set[str]:
    """The digests that the extraction in ``folder`` has recorded of the samples behind ``key``."""
    try:
        packed = bytes.fromhex(key)
        with _LOADING:
            records = _records(folder)
    except (OSError, ValueError):  # There are none, or the array came with its corpus and its key is not one of ours.
        return set()
    first, last = np.searchsorted(records, np.array([packed, packed + b"\xff" * KEY.itemsize], records.dtype))
    found = records[first:last].view(RECORD)["digest"] if len(packed) == KEY.itemsize else np.empty(0, KEY)
    return set(map(unpack_key, found.tolist())) - {key}  # A key is its own digest where the true one is not known.


def written_at(shard: Path) -> int:
    """When a shard was committed, in nanoseconds, or 0 if it is missing."""
    try:
        return shard.stat().st_mtime_ns
    except OSError:
        return 0


def offline_rows(folder: Path, part: str, rejected: Iterable[Rejection], known: Collection[str] = ()) -> Iterator[Row]:
    """The cuts of a part's manifest that the corpus may still list, but whose audio is out of reach.

    Nobody knows which rows a rejected shard has, so then any cut may be one of them. The caller takes out those that
    the corpus has given.

    :param rejected: the rows that the corpus has rejected.
    :param known: the ids of further cuts, which are known to be offline.
    """
    rejected = [each for each in rejected if each.part in (None, part, split_of(part))]
    ids, has_lost_shard = {each.id for each in rejected}, any(each.is_shard for each in rejected)
    for row in present_rows(folder, part) if rejected or known else ():
        is_rejected = bool(names_of(row) & ids)
        lacks_audio = is_rejected and "recording" in row and is_offline(row)
        if lacks_audio or (has_lost_shard and not is_rejected) or row["id"] in known:
            yield row


def present_rows(folder: Path, part: str) -> Iterator[Row]:
    """The rows of a part's manifest, as far as there is one that can be read. It is about to be written again."""
    with suppress(DataError):
        yield from (row for row in manifest_rows(manifest_path(folder, part)) if isinstance(row, dict) and "id" in row)


def names_of(row: Row) -> set[str]:
    """The ids under which a corpus may reject a cut: its own, or that of its whole recording."""
    return {row["id"], (row.get("recording") or row)["id"]}


def _array_of_whole_cut(cut: Cut, field: str) -> Array | None:
    """The field's array, if the cut still has the span and the channels that it was computed for."""
    if not isinstance(cut, DataCut) or not cut.has_recording or cut.recording.transforms:
        return None
    custom = cut.custom or {}
    array, info = custom.get(field), custom.get(f"{field}_info")
    then = info.get("audio") if isinstance(info, dict) else None
    if not then or then.get("transforms") or then.get("channels") != cut.num_channels:
        return None
    start, duration = 0, cut.recording.duration  # An array without frames does not record its span.
    if isinstance(array, TemporalArray):
        start, duration, array = array.start, array.duration, array.array
    is_whole = abs(cut.start - start) + abs(cut.duration - duration) < 1e-6
    is_in_shard = isinstance(array, Array) and array.storage_type == "numpy_hdf5"
    return array if is_whole and is_in_shard else None


@lru_cache(1024)
def _folder_of(shard: str) -> Path:
    """The extraction's folder, in which a shard lies three levels deep."""
    return Path(shard).parent.parent.parent


def forget_digests() -> None:
    """Free the memory in which :func:`digests_of` keeps the records of each folder."""
    with _LOADING:
        _RECORDS.clear()


def _records(folder: Path) -> np.ndarray:
    """All the records of a folder as sorted strings. A manifest may mix the cuts of any number of folders."""
    version = digests_folder(folder).stat().st_mtime_ns
    if folder not in _RECORDS or _RECORDS[folder][0] != version:
        content = bytearray()
        for records in all_records(folder):
            content += records.tobytes()
        (strings := np.frombuffer(content, f"S{RECORD.itemsize}")).sort()
        _RECORDS[folder] = version, strings
    return _RECORDS[folder][1]
