"""Opening libsndfile on a span of bytes, or on a part of it behind a header of our making."""

import io
import os
from typing import Any

import soundfile

from lhotse_ext.audio.spans import Span

_MOST_COPIED_BYTES = 8 << 20


class Decoder(soundfile.SoundFile):
    """An audio file that is read block by block."""

    def seekable(self) -> bool:
        """Say no, or soundfile would seek after every read, which garbles the next frames of an MP3 file."""
        return False


def open_decoder(span: Span, prefix: bytes = b"", first: int = 0, last: int | None = None) -> Decoder:
    """Open ``prefix`` followed by the bytes ``first`` to ``last`` of ``span``. By default that is the span itself."""
    last = span.size if last is None else last
    if span.path and not prefix and (first, last) == (0, span.size):
        return Decoder(span.path if os.name == "nt" else os.fsencode(span.path))  # A name may be in any encoding.
    if last - first > _MOST_COPIED_BYTES or not hasattr(os, "memfd_create"):
        return Decoder(io.BufferedReader(_Window(span, prefix, first, last), 1 << 16), "r")
    # libsndfile reads a Python file through callbacks, which wait for the interpreter's lock twice for each MP3
    # frame. It reads a file in memory by itself.
    with os.fdopen(os.memfd_create("audio"), "w+b") as copy:
        copy.write(prefix)
        copy.write(span.read(first, last - first))
        copy.seek(0)
        copy.flush()
        return Decoder(os.dup(copy.fileno()))


class _Window(io.RawIOBase):
    """A file whose content is a prefix and then a part of a span."""

    def __init__(self, span: Span, prefix: bytes, first: int, last: int) -> None:
        self._span, self._prefix = span, prefix
        self._shift = first - len(prefix)
        self._size = last - self._shift
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        if self._position < len(self._prefix):
            content = self._prefix[self._position : self._position + count]
        else:
            content = self._span.read(self._position + self._shift, count)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
