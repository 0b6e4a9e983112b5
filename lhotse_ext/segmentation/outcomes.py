"""What has become of each recording so far. It is kept in the output folder, so that no later run does it again."""

import gzip
import zlib
from pathlib import Path

import msgspec

from lhotse_ext.files import replacing

FORMAT = 1


class Kept(msgspec.Struct):
    """A clip. Like all times here, its own count steps of 10 ms from the start of the cut that was segmented."""

    start: int
    end: int
    text: str
    language: str
    speaker: str | None
    scores: dict[str, float]


class LeftOut(msgspec.Struct):
    """A stretch that is in no clip.

    :ivar loss: the name of a :class:`~lhotse_ext.segmentation.pauses.Loss`.
    :ivar text: what was heard there.
    """

    start: int
    end: int
    loss: str
    text: str


class Span(msgspec.Struct):
    """Some seconds that were read in one piece, and the digest of their samples."""

    start: float
    duration: float
    digest: str


class Outcome(msgspec.Struct):
    """The work on one recording.

    :ivar stamp: the key of its files (see :mod:`lhotse_ext.store.keys`). If that changes, ``spans`` decide.
    :ivar steps: how many are done.
    :ivar position: the word of the recording's text at which it is expected to go on.
    :ivar languages: how much of each language has been heard.
    :ivar failure: why the rest cannot be done. The next run tries again.
    """

    format: int
    stamp: str = ""
    spans: list[Span] = []
    steps: int = 0
    is_between_words: bool = True
    position: int = 0
    languages: dict[str, int] = {}
    kept: list[Kept] = []
    left_out: list[LeftOut] = []
    is_finished: bool = False
    failure: str | None = None

    @property
    def is_settled(self) -> bool:
        return self.is_finished or self.failure is not None

    @classmethod
    def read(cls, path: Path) -> "Outcome":
        """The outcome at ``path``. If that is missing, damaged or in another format, the work begins anew."""
        try:
            outcome = msgspec.json.decode(gzip.decompress(path.read_bytes()), type=cls)
        except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError):
            return cls(FORMAT)
        return outcome if outcome.format == FORMAT else cls(FORMAT)

    def write(self, path: Path) -> None:
        with replacing(path) as scratch:
            scratch.write_bytes(gzip.compress(msgspec.json.encode(self), 1, mtime=0))


def outcomes_folder(folder: Path) -> Path:
    """Where an output folder keeps the outcomes, each under a digest of all that it depends on but the samples."""
    return folder / "heard"
