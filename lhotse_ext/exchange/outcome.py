"""What an export or import did, and how it goes on past an item that cannot be used."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lhotse_ext.datasets.batching import add_reason
from lhotse_ext.errors import DataError, Rejection
from lhotse_ext.exchange.file_names import as_unicode
from lhotse_ext.store.folder import write_rejections

_log = logging.getLogger(__name__)


@dataclass
class Outcome:
    """What an export, an import or a decoding wrote and left out.

    :ivar files: the files that were written.
    :ivar count: the items in them.
    :ivar left_out: why the other items are not, by id.
    """

    files: list[Path] = field(default_factory=list)
    count: int = 0
    left_out: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def item(self, name: str) -> Iterator[None]:
        """Count the item that the block prepares, or name it and go on if the block raises :class:`DataError`."""
        try:
            yield
        except DataError as error:
            add_reason(self.left_out, name, str(error))
            _log.warning("%r is left out. %s", name, error)
        else:
            self.count += 1

    def require_any(self) -> None:
        """Raise :class:`DataError` if no item could be used."""
        if not self.count:
            first = next((f"{name!r}: {reason}" for name, reason in self.left_out.items()), "There are no items.")
            raise DataError(f"Nothing is usable, so nothing was written. {first}")

    def list_left_out(self, folder: Path) -> None:
        """Write the folder's list of rejections."""
        write_rejections(folder, (Rejection(name, reason) for name, reason in self.left_out.items()))

    def __str__(self) -> str:
        names = [as_unicode(path) for path in self.files]
        where = " and ".join(names) if len(names) < 3 else f"{len(names):,} files, {names[0]} to {names[-1]}"
        left_out = f" {len(self.left_out):,} were left out, as named above." if self.left_out else ""
        return f"Wrote {self.count:,} item(s) to {where}.{left_out}"
