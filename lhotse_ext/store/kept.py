"""Cuts that stay as they came, because they already carry a field and there is no audio to compute another from.

They are the answers of a corpus that has codes in place of audio, and a folder's own finished cuts while their
audio is offline. Rejecting either kind would throw away data that cannot be computed again.
"""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np
from lhotse.cut import Cut

from lhotse_ext.store.job import Job
from lhotse_ext.store.keys import needs_rendering, pack_keys
from lhotse_ext.store.rows import Row, local_file, row_of, sources_of, stored_fields

#: What such a cut has in place of a key, if it has all the fields that were asked for and if it has not.
COMPLETE, INCOMPLETE = "f" * 24, "e" * 24


def kept_key(cut: Cut | Row, job: Job, wanted: Collection[str]) -> str | None:
    """:data:`COMPLETE` or :data:`INCOMPLETE` for a cut that stays as it came, and None for any other."""
    custom = cut.get("custom") if isinstance(cut, dict) else cut.custom
    if not custom or needs_rendering(cut) or not any(f"{name}_info" in custom for name in custom):
        return None
    sources = sources_of(cut)
    files = [path for source in sources if (path := local_file(source["type"], source["source"]))]
    if sources and all(map(os.path.exists, files)):
        return None
    if not isinstance(cut, dict) and cut.is_in_memory:
        return None
    fields = stored_fields(cut if isinstance(cut, dict) else row_of(cut))
    shards = {name: Path(array["storage_path"]) for name, array in fields.items()}
    if not shards or any(shard.parent in job.overwritten_folders for shard in shards.values()):
        return None
    is_finished_here = any(name in job.fields and shards[name].parent == job.shard_folder(name) for name in shards)
    if sources and not is_finished_here:  # The manifest that it comes from still has it, so nothing is lost.
        return None
    return COMPLETE if all(name in shards for name in wanted) else INCOMPLETE


def is_kept(keys: np.ndarray) -> np.ndarray:
    """A mask of the ``keys`` that stand for such cuts."""
    complete, incomplete = pack_keys([COMPLETE, INCOMPLETE])
    return (keys == complete) | (keys == incomplete)
