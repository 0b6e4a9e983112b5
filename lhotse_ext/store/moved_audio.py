"""Recognising moved or copied audio whose arrays were stored without a digest, as the first release stored them.

The only evidence then is the folder's manifest, which says where each cut's file used to be.
"""

import filecmp
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from lhotse.cut import Cut

from lhotse_ext.store.digests import record_digests, records_with
from lhotse_ext.store.folder import manifest_path
from lhotse_ext.store.inputs import Input
from lhotse_ext.store.job import Job
from lhotse_ext.store.keys import audio_key, key_before_move, pack_keys, unpack_key
from lhotse_ext.store.lookup import Locations
from lhotse_ext.store.manifests import UNREADABLE
from lhotse_ext.store.rows import Row, id_of, lines_of, outline, row_or_cut, sources_of


def link_moved_audio(job: Job, cuts: Input, mask: np.ndarray) -> bool:
    """Let the cuts that ``mask`` selects share the arrays that they had before their files moved.

    :return: whether there were any.
    """
    moves = [move for part in cuts.numbers for move in _moves(job, cuts, mask, part)]
    if not moves:
        return False
    old_keys, links = pack_keys(old for old, _ in moves), set()
    for field in job.fields:
        stored = Locations(job, field, old_keys)
        records = records_with(job.folder, "key", stored.places["key"])
        # Where the samples have a digest, that decides: it is the better evidence.
        digested = set(records["key"][records["key"] != records["digest"]].tolist())
        for (_, new_key), (shard, _, key) in zip(moves, stored.places.tolist(), strict=True):
            if shard >= 0 and key not in digested:
                stand_in = unpack_key(key)  # The array's key stands in for the digest that is not known.
                links |= {(stand_in, stand_in), (new_key, stand_in)}
    record_digests(job.folder, sorted(links))
    return bool(links)


def _moves(job: Job, cuts: Input, mask: np.ndarray, part: str) -> Iterator[tuple[str, str]]:
    """The old and the new key of each cut that the manifest has with the same file in another place."""
    manifest = manifest_path(job.folder, part)
    if not manifest.exists():
        return
    present = {}
    for _, cut in cuts.read(row_or_cut, mask, part):
        if path := _only_file(cut):
            present[id_of(cut)] = path, audio_key(cut, job.folder)
    for row in _rows_among(manifest, present):
        old_path, (new_path, new_key) = _only_file(row), present[row["id"]]
        if not old_path or old_path == new_path or audio_key(_with_file(row, new_path), job.folder) != new_key:
            continue
        if not Path(old_path).exists():
            yield key_before_move(row, job.folder, new_path), new_key
        elif _same_bytes(old_path, new_path):
            yield audio_key(row, job.folder), new_key


def _rows_among(manifest: Path, ids: dict[str, tuple[str, str]]) -> Iterator[Row]:
    try:
        with manifest.open("rb") as file:
            for line in lines_of(file, compressed=True) if ids else ():
                if outline(line).id in ids and isinstance(row := row_or_cut(line), dict):
                    yield row
    except UNREADABLE:  # The rest is computed again. Replacing the manifest will say that it is damaged.
        return


def _only_file(cut: Row | Cut) -> str | None:
    """The path of a cut's audio, if that is one file."""
    sources = sources_of(cut)
    return sources[0]["source"] if len(sources) == 1 and sources[0]["type"] == "file" else None


def _with_file(row: Row, path: str) -> Row:
    sources = [{**row["recording"]["sources"][0], "source": path}]
    return {**row, "recording": {**row["recording"], "sources": sources}}


def _same_bytes(path: str, other: str) -> bool:
    try:
        return filecmp.cmp(path, other, shallow=False)
    except OSError:  # Reading the audio will report it.
        return False
