"""A tar that is open for reading the headers of its audio, in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lhotse_ext.audio.files import inspect
from lhotse_ext.audio.spans import Span
from lhotse_ext.audio.tars import OFFSET_KEY, Member, member_source, scan_members, split_member
from lhotse_ext.corpora.entries import Clip
from lhotse_ext.errors import DataError


class OpenTar:
    """An uncompressed tar and its members. Use :func:`open_tar`."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        # The file's own link is not followed: in the hub's cache it leads to a name without ".tar".
        self._path, self._file = str(path.parent.resolve() / path.name), file
        self.members: list[Member] = []
        #: Why the list of members is incomplete, if it is.
        self.damage: str | None = None
        if split_member(member_source(self._path, "x")) != (self._path, "x"):
            raise DataError(
                f"{self._path}: Lhotse takes the first '.tar/' in a path for the archive, so it could not read this "
                "one. Rename it to end in .tar, and the folders above it not to."
            )
        try:
            self.members.extend(scan_members(file))
        except DataError as error:
            self.damage = str(error)

    def read(self, member: Member) -> bytes:
        """A member's content."""
        self._file.seek(member.start)
        return self._file.read(member.size)

    def clip(self, member: Member, label: str | None = None) -> Clip | DataError:
        """A member as audio, or why it is unusable.

        :param label: what to call it in that case, if not by its path.
        """
        source = member_source(self._path, member.name)
        if not member.is_plain:
            return DataError(f"{source} is a link or a sparse file. Pack it again with `tar -h --hard-dereference`.")
        try:
            header = inspect(Span(label or source, self._file, member.start, member.size)).header
        except DataError as error:
            return error
        return Clip(source, "", header=header, source_type="url", custom={OFFSET_KEY: member.offset})


@contextmanager
def open_tar(path: Path) -> Iterator[OpenTar]:
    """Open a tar and list its members.

    :raises OSError: it cannot be read.
    """
    with path.open("rb") as file:
        yield OpenTar(path, file)
