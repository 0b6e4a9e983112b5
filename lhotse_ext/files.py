"""Writing files so that a crash leaves either the old content or the new, never a part."""

import errno
import gzip
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lhotse_ext.errors import DataError

#: The remedy for each error number that means that a place cannot be written to.
UNWRITABLE: dict[int | None, str] = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of the quota",
    errno.EFBIG: "Raise the limit on file sizes",
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), "Choose a folder that can be written to"),
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR), "Choose a folder, not a file"),
}


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with ``~`` for the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on a file named ``~old``)


def sync(path: Path) -> None:
    """Force a closed file, or a folder's list of names, onto the disk."""
    if os.name == "nt":  # Windows can sync neither a folder nor a file opened for reading.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It becomes ``path`` only if the block ends without an error."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Create ``folder``, and turn an :class:`OSError` in the block into :func:`cannot_write`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise cannot_write(folder, error) from error


def cannot_write(place: Path, error: Exception, kept: str = "") -> DataError:
    """A failure to write, with its remedy.

    :param kept: a sentence on what was not lost.
    """
    remedy = UNWRITABLE.get(getattr(error, "errno", None), "Free some space or choose another place")
    return DataError(f"Cannot write to {place} ({error}). {remedy}, and run again. {kept}".rstrip())


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write one JSON object a line, atomically; compressed if ``path`` ends in ``.gz``."""
    with (
        replacing(path) as scratch,
        scratch.open("wb") as file,
        # No name or time in the gzip header, so that equal rows give equal files.
        gzip.GzipFile("", "wb", 6, file, mtime=0) if path.suffix == ".gz" else file as stream,
    ):
        for row in rows:
            stream.write(json.dumps(row, default=_plain).encode() + b"\n")


def _plain(value: Any) -> Any:
    """Paths, which Lhotse's Shar reader puts on cuts, and numpy's numbers, as JSON can hold them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise DataError(f"A manifest cannot hold {value!r:.80}. Remove that {type(value).__name__} from the cuts.")
