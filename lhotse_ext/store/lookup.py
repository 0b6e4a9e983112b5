"""Finding the committed arrays of many keys at once, in memory that follows the number of keys asked for."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lhotse_ext.store.digests import records_with
from lhotse_ext.store.job import Job
from lhotse_ext.store.keys import KEY, find_keys, pack_keys
from lhotse_ext.store.shards import shard_contents

_PLACE = np.dtype([("shard", "<i4"), ("shape", "<i4"), ("key", KEY)])


class Locations:
    """Where one field of some cuts is stored.

    An array is found under the cut's own key, or else under another key that had the same samples.

    :param keys: the key of each cut.
    :ivar places: for each cut, an index into :attr:`shards` or -1, an index into :attr:`shapes`, and the key that
        the array has in its shard.
    """

    def __init__(self, job: Job, field: str, keys: np.ndarray) -> None:
        self._job, self._field = job, field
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
        for path, keys, shapes in _shards_of(self._job, self._field):
            in_shard, in_places = find_keys(keys, sorted_keys)
            if len(in_shard):
                places["shard"][in_places] = self._shards.setdefault(str(path), len(self._shards))
                known = self._shapes
                places["shape"][in_places] = [known.setdefault(shapes[i], len(known)) for i in in_shard.tolist()]
        return places

    def _search_by_digest(self, sorted_keys: np.ndarray, places: np.ndarray) -> None:
        """Fill in the places of missing keys whose samples are stored under other keys."""
        missing = records_with(self._job.folder, "key", sorted_keys[places["shard"] < 0])
        if not len(missing):
            return
        alike = records_with(self._job.folder, "digest", missing["digest"])
        other_keys, index_of_record = np.unique(alike["key"], return_inverse=True)
        other_places = self._search(other_keys)[index_of_record]
        is_stored = other_places["shard"] >= 0
        digests, first = np.unique(alike["digest"][is_stored], return_index=True)
        recognised, in_digests = find_keys(missing["digest"], digests)
        places[np.searchsorted(sorted_keys, missing["key"][recognised])] = other_places[is_stored][first[in_digests]]


class StoredDigests:
    """The digests of all the samples for which a field is stored. ``digest in stored`` asks for one."""

    def __init__(self, job: Job, field: str) -> None:
        keys = np.concatenate([np.empty(0, KEY), *(keys for _, keys, _ in _shards_of(job, field))])
        self._digests = np.sort(records_with(job.folder, "key", keys)["digest"]) if len(keys) else keys

    def __contains__(self, digest: str) -> bool:
        return len(find_keys(pack_keys([digest]), self._digests)[0]) > 0


def _shards_of(job: Job, field: str) -> Iterator[tuple[Path, np.ndarray, list[tuple[int, ...]]]]:
    """Each sound shard's path, keys and shapes."""
    for path, arrays in shard_contents(job.shard_folder(field), forget_damaged=True):
        try:
            keys = pack_keys(arrays).reshape(len(arrays))
        except ValueError:  # A damaged key is no cut's, so its cut is computed again.
            arrays = {key: shape for key, shape in arrays.items() if re.fullmatch("[0-9a-f]{24}", key)}
            keys = pack_keys(arrays)
        yield path, keys, list(arrays.values())
