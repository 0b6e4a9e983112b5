"""Deleting the shards and mixes that no cut uses any more."""

from pathlib import Path, PurePath

from lhotse_ext.store.folder import all_manifests
from lhotse_ext.store.paths import files_in, manifest_rows


def remove_unused(folder: Path) -> tuple[int, int]:
    """Delete the files in ``shards/`` and ``mixes/`` that no manifest in ``folder`` names.

    A shard never changes, so one that holds a single array in use stays whole.

    :return: the number of files and of bytes that were deleted.
    """
    # Listed first, so that what another command commits meanwhile is spared.
    unused = {path.parts[-3:]: path for pattern in ("shards/*/*.h5", "mixes/*/*.wav") for path in folder.glob(pattern)}
    for manifest in all_manifests(folder):
        previous: set[str] = set()
        for row in manifest_rows(manifest):
            paths = {path for _, _, path in files_in(row)}
            for name in paths - previous:  # Neighbouring cuts mostly share their shards.
                unused.pop(PurePath(name).parts[-3:], None)
            previous = paths
    size = 0
    for path in unused.values():
        try:
            size += path.stat().st_size
        except FileNotFoundError:  # Another rank is deleting it too.
            continue
        path.with_suffix(".json").unlink(missing_ok=True)  # First, as a list vouches for its shard.
        path.unlink(missing_ok=True)
    return len(unused), size
