"""Committing arrays in shards, and finding what is committed.

A shard is ``<name>.h5`` and ``<name>.json``, which lists its arrays. The HDF5 file is synced first, so a shard
whose list exists is whole. Neither changes afterwards. Arrays are looked up by :mod:`.keys`, many at once, in memory
that follows the number of keys asked for.
"""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from lhotse_ext.files import replacing, unique_name
from lhotse_ext.store.fields import FORMAT, NewerFormatError, check_format
from lhotse_ext.store.freshness import written_at
from lhotse_ext.store.hdf5 import writing_arrays
from lhotse_ext.store.keys import KEY, RECORD, find_keys, is_among, keys_of, pack_keys, record_digests, records_with

_MOST_BYTES, _MOST_ARRAYS = 256 << 20, 5000
_WAITING_BYTES, _WAITING_ARRAYS = 16 << 20, 64  # Arrays are written faster some at a time.
_PLACE = np.dtype([("shard", "<i4"), ("shape", "<i4"), ("key", KEY)])

_log = logging.getLogger(__name__)


_Shape = Annotated[tuple[Annotated[int, msgspec.Meta(gt=0)], ...], msgspec.Meta(min_length=1)]


class _ShardList(msgspec.Struct):
    """The arrays are parsed later, because a newer format may list them in another way."""

    format: int
    bytes: int = -1
    arrays: msgspec.Raw = msgspec.Raw()


class ShardWriter:
    """Writes one field's arrays, and commits them when told to or when they grow large."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._open = folder, ExitStack()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._waiting: dict[str, np.ndarray] = {}

    def add(self, key: str, array: np.ndarray) -> Path:
        """Give the shard that the array will be in. A failure loses the arrays that are not committed."""
        if not self._shapes:
            # A name is never used twice, because readers may hold a deleted shard open under its path.
            self._path, self._bytes, self._written_bytes = self._folder / f"{unique_name()}.h5", 0, 0
            self._write = self._open.enter_context(writing_arrays(self._path))
        self._shapes[key], self._waiting[key] = array.shape, array
        self._bytes += array.nbytes
        if self._bytes >= _MOST_BYTES or len(self._shapes) >= _MOST_ARRAYS:
            self.commit()
        elif self._bytes - self._written_bytes >= _WAITING_BYTES or len(self._waiting) >= _WAITING_ARRAYS:
            self._write_waiting()
        return self._path

    def commit(self) -> None:
        if not self._shapes:
            return
        self._write_waiting()
        shapes, self._shapes = self._shapes, {}
        self._open.close()
        with replacing(self._path.with_suffix(".json")) as scratch:
            scratch.write_text(json.dumps({"format": FORMAT, "bytes": self._path.stat().st_size, "arrays": shapes}))

    def _write_waiting(self) -> None:
        arrays, self._waiting, self._written_bytes = self._waiting, {}, self._bytes
        try:
            self._write(arrays)
        except BaseException:
            self._shapes = {}
            with self._open:  # It hears of the failure, and deletes the file.
                raise


def ready_made_shard(folder: Path, name: str) -> Path:
    """Where the dataset in ``folder`` keeps a file of arrays that came with its corpus.

    :param name: a digest of the arrays, so that a second run finds the file and no name is ever used twice.
    """
    return folder / "shards" / "ready-made" / f"{name}.h5"


def store_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write ``arrays`` under their keys into the HDF5 file ``path``, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing_arrays(path) as add:
        add(arrays)


def shard_contents(folder: Path) -> Iterator[tuple[Path, dict[str, tuple[int, ...]]]]:
    """Each committed shard in ``folder``, oldest first, with the shapes of its arrays by key.

    A shard that was deleted or cut short, or whose list is damaged, counts as not done, and its list is deleted.
    """
    for listing in sorted(folder.glob("*.json")):
        path = listing.with_suffix(".h5")
        try:
            arrays = _read_list(listing, path)
        except NewerFormatError:
            raise
        except (FileNotFoundError, msgspec.DecodeError, ValueError, RecursionError) as error:
            if listing.exists():
                _log.warning("The shard %s is missing or damaged (%s). Its cuts are computed again.", path, error)
                listing.unlink(missing_ok=True)
        else:
            yield path, arrays


def _read_list(listing: Path, path: Path) -> dict[str, tuple[int, ...]]:
    content = msgspec.json.decode(listing.read_bytes(), type=_ShardList)
    check_format(content.format, listing)
    if path.stat().st_size != content.bytes:
        raise ValueError("its size has changed")
    return msgspec.json.decode(content.arrays, type=dict[str, _Shape])


class Locations:
    """Where one field of some cuts is stored.

    An array is found under the cut's own key, or else under another key that had the same samples.

    :param shards: the field's shard folder.
    :param keys: the key of each cut.
    :ivar places: for each cut, an index into :attr:`shards` or -1, an index into :attr:`shapes`, and the key that
        the array has in its shard.
    """

    def __init__(self, shards: Path, keys: np.ndarray) -> None:
        self._shard_folder, self._dataset = shards, shards.parents[1]
        self._shards: dict[str, int] = {}
        self._shapes: dict[tuple[int, ...], int] = {}
        distinct, index_of_cut = np.unique(keys, return_inverse=True)
        places = self._search(distinct)
        if (places["shard"] < 0).any():
            self._search_by_digest(distinct, places)
        self.places = places[index_of_cut]
        self.shards, self.shapes = list(self._shards), list(self._shapes)

    @property
    def found(self) -> np.ndarray:
        """A mask of the cuts that have the field."""
        return self.places["shard"] >= 0

    def _search(self, sorted_keys: np.ndarray) -> np.ndarray:
        places = np.zeros(len(sorted_keys), _PLACE)
        places["shard"], places["key"] = -1, sorted_keys
        for path, keys, shapes in _shards_in(self._shard_folder):
            in_shard, in_places = find_keys(keys, sorted_keys)
            if len(in_shard):
                places["shard"][in_places] = self._shards.setdefault(str(path), len(self._shards))
                known = self._shapes
                places["shape"][in_places] = [known.setdefault(shapes[i], len(known)) for i in in_shard.tolist()]
        return places

    def _search_by_digest(self, sorted_keys: np.ndarray, places: np.ndarray) -> None:
        """Fill in the places of missing keys whose samples are stored under other keys."""
        missing = records_with(self._dataset, "key", sorted_keys[places["shard"] < 0])
        if not len(missing):
            return
        alike = records_with(self._dataset, "digest", missing["digest"])
        other_keys, index_of_record = np.unique(alike["key"], return_inverse=True)
        other_places = self._search(other_keys)[index_of_record]
        is_stored = other_places["shard"] >= 0
        digests, first = np.unique(alike["digest"][is_stored], return_index=True)
        recognised, in_digests = find_keys(missing["digest"], digests)
        places[np.searchsorted(sorted_keys, missing["key"][recognised])] = other_places[is_stored][first[in_digests]]


class StoredSamples:
    """The samples for which a field is stored."""

    def __init__(self, shards: Path) -> None:
        keys = np.concatenate([np.empty(0, KEY), *(keys for _, keys, _ in _shards_in(shards))])
        records = records_with(shards.parents[1], "key", keys) if len(keys) else np.empty(0, RECORD)
        # An array that has no digest is known by its key.
        self._known = np.sort(np.concatenate([records["digest"], keys[~is_among(keys, records["key"])]]))

    def __contains__(self, digest: str) -> bool:
        return len(find_keys(pack_keys([digest]), self._known)[0]) > 0


def claim_arrays_under_bases(
    folder: Path, shard_folders: Iterable[Path], stamps: np.ndarray
) -> tuple[bool, np.ndarray]:
    """Carry over the arrays that are stored under the bases of ``stamps`` alone, as the format allows.

    If a cut's files have not changed since its shards were written, its key gets the digest of its base, and so finds
    the arrays. If they have, reading the cut will tell whether the samples are the same.

    :return: whether any were carried over; and for each stamp, the key of arrays that have no digest to tell that by,
        or an empty one. Those arrays are taken to be right, and are to get the digest of the cut's present samples.
    """
    bases = stamps["base"].copy()
    is_found, is_suspect = np.zeros((2, len(stamps)), bool)
    undigested = np.zeros(len(stamps), KEY)
    for shards in shard_folders:
        stored = Locations(shards, bases)
        if not stored.shards:
            continue
        times = np.array([written_at(Path(shard)) for shard in stored.shards])
        is_found |= stored.found
        is_suspect |= stored.found & (stamps["changed"] > times[stored.places["shard"]])
        records = records_with(folder, "key", stored.places["key"])
        has_none = stored.found & ~is_among(stored.places["key"], records["key"][records["key"] != records["digest"]])
        undigested[has_none] = stored.places["key"][has_none]
    unchanged = stamps[is_found & ~is_suspect & (undigested == b"")]
    return len(unchanged) > 0 and _record_digests_of_bases(folder, unchanged), undigested


def _record_digests_of_bases(folder: Path, stamps: np.ndarray) -> bool:
    """Give each key that has no digest the digest of its stamp's base, and tell whether there was such a key."""
    keys = keys_of(stamps)
    stamps = stamps[~is_among(keys, records_with(folder, "key", keys)["key"])]
    stamps = stamps[np.argsort(stamps["base"])]
    records = records_with(folder, "key", stamps["base"])
    records["key"] = keys_of(stamps)[np.searchsorted(stamps["base"], records["key"])]
    record_digests(folder, records)
    return len(stamps) > 0


def _shards_in(shards: Path) -> Iterator[tuple[Path, np.ndarray, list[tuple[int, ...]]]]:
    """Each sound shard's path, keys and shapes."""
    for path, arrays in shard_contents(shards):
        try:
            keys = pack_keys(arrays).reshape(len(arrays))
        except ValueError:  # A damaged key is no cut's, so its cut is computed again.
            arrays = {key: shape for key, shape in arrays.items() if re.fullmatch("[0-9a-f]{24}", key)}
            keys = pack_keys(arrays)
        yield path, keys, list(arrays.values())
