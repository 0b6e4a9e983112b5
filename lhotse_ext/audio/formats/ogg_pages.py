"""The pages of an Ogg file. They are numbered, and each states the position of its last sample."""

import itertools
import logging
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from lhotse_ext.audio.formats.common import overlong, truncated
from lhotse_ext.audio.spans import Span
from lhotse_ext.errors import DataError

_PAGE_HEADER = struct.Struct("<5sBqII4sB")
_CHECKSUM_OFFSET = 22
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_PAGE_START = b"OggS\0"
_FIRST_PAGE, _LAST_PAGE = 2, 4
_FULL_SEGMENT = 255  # A packet is stored in segments, and ends with the first that is not full.
_MOST_WARNINGS = 3

_log = logging.getLogger(__name__)
_warnings = itertools.count(1)


class Page(NamedTuple):
    """A page's header."""

    flags: int
    #: The samples up to the end of the last packet that ends on this page, or -1 if none does.
    position: int
    stream: int
    number: int
    #: Where its content begins and ends.
    start: int
    end: int
    segment_sizes: bytes


def _pages(span: Span) -> Iterator[Page]:
    """The pages of a file, passing over tags and junk between them."""
    offset = 0
    while len(content := span.read(offset, _PAGE_HEADER.size + 255)) >= _PAGE_HEADER.size:
        signature, flags, position, stream, number, checksum, segments = _PAGE_HEADER.unpack_from(content)
        if signature == _PAGE_START:
            start = offset + _PAGE_HEADER.size + segments
            sizes = content[_PAGE_HEADER.size : _PAGE_HEADER.size + segments]
            end = start + sum(sizes)
            if end > span.size:
                raise truncated(span)
            if _checksum(span.read(offset, end - offset)) != checksum:  # The decoder would skip the page in silence.
                raise DataError(f"{span.name} is damaged or truncated in its page {number}. Copy it again.")
            yield Page(flags, position, stream, number, start, end, sizes)
            offset = end
        else:
            junk = span.read(offset, 1 << 16)
            offset += junk.index(_PAGE_START) if _PAGE_START in junk else len(junk) - len(_PAGE_START)


def _checksum(page: bytes) -> bytes:
    """Ogg's CRC-32, as a page stores it. It is zlib's with every bit mirrored, and with no inversions."""
    blanked = page[:_CHECKSUM_OFFSET] + bytes(4) + page[_CHECKSUM_OFFSET + 4 :]
    mirrored = zlib.crc32(blanked.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4, "big").translate(_MIRRORED)


def check_pages(span: Span) -> tuple[Page, list[Page]]:
    """Give the first page, and the pages on which audio of its stream ends. That is the stream that is decoded."""
    pages = _pages(span)
    first = last = next(pages, None)
    if first is None or last is None:
        raise truncated(span)
    audio = []
    end = first.end
    for page in pages:
        end = page.end
        if page.flags & _FIRST_PAGE and last is not first:
            raise overlong(span)
        if page.stream != first.stream:
            continue
        if page.number != last.number + 1:
            raise DataError(f"{span.name} is damaged: its page {last.number + 1} is missing. Copy it again.")
        if page.position not in (0, -1):
            audio.append(page)
        last = page
    if not last.flags & _LAST_PAGE:
        ends_inside_packet = last.segment_sizes.endswith(bytes([_FULL_SEGMENT]))
        if end < span.size or ends_inside_packet or not audio:
            raise truncated(span)
        _warn_of_open_end(span)
    return first, audio


def packet_starts(span: Span, page: Page) -> Iterator[int]:
    """The first byte of each packet that ends on ``page``, which must begin with a packet."""
    start = end = page.start
    for size in page.segment_sizes:
        end += size
        if size < _FULL_SEGMENT:
            yield from span.read(start, min(1, end - start))
            start = end


def _warn_of_open_end(span: Span) -> None:
    """Some recorders never mark the last page, so such a file may be whole. A corpus may hold thousands."""
    count = next(_warnings)
    if count <= _MOST_WARNINGS:
        others = " Further files like it are not named." if count == _MOST_WARNINGS else ""
        _log.warning(f"{span.name} has no mark at its end, so it may be truncated. It is read as it is.{others}")
