"""Recognising Lhotse's own files, and opening those that hold cuts."""

import gzip
import json
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from lhotse import CutSet, SupervisionSegment
from lhotse.cut import Cut

from lhotse_ext.errors import DataError

#: Far above a table's limit: one line may hold all the supervisions and word times of a long recording.
MAX_MANIFEST_LINE_BYTES = 64 * 1024 * 1024
SHARD = re.compile(r"([^.]+)\.\d+\.(jsonl|jsonl\.gz|tar)")

#: What Lhotse raises for an object that is not the manifest it expects.
MALFORMED = (AssertionError, AttributeError, LookupError, TypeError, ValueError)
#: The same, together with what a damaged or truncated file raises.
UNREADABLE = (*MALFORMED, OSError, EOFError, zlib.error, tarfile.TarError)


def manifest_kind(path: Path) -> Literal["cuts", "recordings", "supervisions"] | None:
    """Which Lhotse manifest a file is, going by its first object; None if it is something else."""
    if not re.search(r"\.jsonl?(\.gz)?$", path.name, re.IGNORECASE):
        return None
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            start = file.read(65536)
            if start.lstrip().startswith(b'{"') and b"\n" not in start:
                start += file.readline(MAX_MANIFEST_LINE_BYTES)
        first = json.JSONDecoder().raw_decode(start.decode("utf-8-sig", "replace").lstrip("[ \r\n\t"))[0]
    except (OSError, EOFError, zlib.error, ValueError, RecursionError):
        return None  # The table reader will say what is wrong with it.
    if not isinstance(first, dict):
        return None
    if str(first.get("type")).endswith("Cut") and "id" in first:
        return "cuts"
    if {"sources", "sampling_rate"} <= first.keys():
        return "recordings"
    is_supervision = {"id", "recording_id", "start", "duration"} <= first.keys()
    return "supervisions" if is_supervision and first.keys() <= SupervisionSegment.__annotations__.keys() else None


def open_cuts(path: Path) -> CutSet:
    """Open a cut manifest, lazily if it is JSON Lines."""
    try:
        cuts = CutSet.from_file(path.absolute())
    except UNREADABLE as error:
        raise DataError(f"Lhotse cannot read the cuts in {path} ({error!r}). Write the file again.") from None
    if not isinstance(cuts, CutSet):
        raise DataError(f"{path} holds no cuts. Write the file again.")
    return cuts


def checked_cuts(cuts: CutSet) -> Iterator[Cut]:
    """Iterate over ``cuts``. A lazy manifest is parsed only now, so it may still prove damaged."""
    count = 0
    try:
        for cut in cuts:
            yield cut
            count += 1
    except UNREADABLE as error:
        origin = getattr(cuts.data, "path", "The input")
        raise DataError(f"{origin}: cut {count + 1} is damaged ({error!r}). Write the manifest again.") from error


def is_shar(names: Iterable[str]) -> bool:
    """Whether a folder with these file names is a Shar folder."""
    return any(SHARD.fullmatch(name) and name.startswith("cuts.") for name in names)


def open_shar(folder: Path) -> CutSet:
    """Open a Lhotse Shar folder lazily, ignoring any file in it that is not a shard."""
    fields: dict[str, list[Path]] = {}
    for path in sorted(folder.resolve().iterdir()):
        if shard := SHARD.fullmatch(path.name):
            fields.setdefault(shard[1], []).append(path)
    for field, shards in fields.items():
        if len(shards) != len(fields["cuts"]):
            raise DataError(
                f"{folder} has {len(fields['cuts'])} shards of cuts but {len(shards)} of {field}. "
                "Restore the missing files."
            )
    return CutSet.from_shar(fields=fields)
