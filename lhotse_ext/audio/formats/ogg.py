"""Ogg Vorbis and Opus: numbered pages, each of which states the position of its last sample."""

import itertools
import logging
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import soundfile

from lhotse_ext.audio.decoder import open_decoder
from lhotse_ext.audio.formats.common import Header, Inspection, count_by_decoding, header_of, overlong, truncated
from lhotse_ext.audio.spans import Span
from lhotse_ext.errors import DataError

_PAGE_HEADER = struct.Struct("<5sBqII4xB")
_PAGE_START = b"OggS\0"
_FIRST_PAGE, _LAST_PAGE = 2, 4
_OPUS_RATE = 48000  # Opus counts positions at this rate, whatever rate it is decoded at.
_OPUS_STEP = 120  # Every Opus packet lasts a multiple of 2.5 ms.
_OPUS_RUN_IN_SECONDS = 2
_MOST_WARNINGS = 3

_log = logging.getLogger(__name__)
_warnings = itertools.count(1)


class _Page(NamedTuple):
    flags: int
    #: The samples up to the end of the last packet that ends on this page, or -1 if none does.
    position: int
    stream: int
    number: int
    #: Where its content begins and ends.
    start: int
    end: int


def inspect_ogg(span: Span) -> Inspection | None:
    """Check every page's header. The result is None if the stream is neither Vorbis nor Opus."""
    first, positions = _check_pages(span)
    description = span.read(first.start, 30)
    is_opus = description.startswith(b"OpusHead")
    if not is_opus and not (description.startswith(b"\x01vorbis") and len(description) == 30):
        return None
    codec = "opus" if is_opus else ""
    step = _OPUS_STEP if is_opus else max(1, (1 << (description[28] & 15)) // 4)  # A quarter of the short block.
    if any((later - earlier) % step for earlier, later in itertools.pairwise(positions[:-1])):
        # WebM rounds times to milliseconds, and repacking keeps the error. A seek would miss by as much.
        return Inspection(_decode_whole(span), codec, seek_limit=0)
    try:
        with open_decoder(span) as decoder:
            header = header_of(decoder)
    except soundfile.LibsndfileError as error:
        raise _undecodable(span) from error

    # libsndfile lands on the wrong sample when it seeks into the last page, so stop a page short of that.
    last_pages = positions[-1] - positions[-3] if len(positions) >= 3 else math.inf
    if is_opus:
        last_pages *= header.sampling_rate / _OPUS_RATE
    seek_limit = int(max(0, header.num_samples - last_pages))
    return Inspection(header, codec, seek_limit, _OPUS_RUN_IN_SECONDS * header.sampling_rate if is_opus else 0)


def _pages(span: Span) -> Iterator[_Page]:
    """The pages of a file, passing over tags and junk between them."""
    offset = 0
    while len(content := span.read(offset, _PAGE_HEADER.size + 255)) >= _PAGE_HEADER.size:
        signature, flags, position, stream, number, segments = _PAGE_HEADER.unpack_from(content)
        if signature == _PAGE_START:
            start = offset + _PAGE_HEADER.size + segments
            offset = start + sum(content[_PAGE_HEADER.size : _PAGE_HEADER.size + segments])
            yield _Page(flags, position, stream, number, start, offset)
        else:
            junk = span.read(offset, 1 << 16)
            offset += junk.index(_PAGE_START) if _PAGE_START in junk else len(junk) - len(_PAGE_START)


def _check_pages(span: Span) -> tuple[_Page, list[int]]:
    """Give the first page and the positions on the audio pages of its stream, which is the one that is decoded."""
    pages = _pages(span)
    first = last = next(pages, None)
    if first is None or last is None:
        raise truncated(span)
    positions = []
    end = first.end
    for page in pages:
        end = page.end
        if page.flags & _FIRST_PAGE and last is not first:
            raise overlong(span)
        if page.stream != first.stream:
            continue
        if page.number != last.number + 1:
            raise DataError(f"{span.name} is damaged: its page {last.number + 1} is missing. Copy it again.")
        if page.position > 0:
            positions.append(page.position)
        last = page
    if end > span.size:
        raise truncated(span)
    if not last.flags & _LAST_PAGE:
        ends_inside_packet = span.read(last.start - 1, 1) == b"\xff"
        if end < span.size or ends_inside_packet or not positions:
            raise truncated(span)
        _warn_of_open_end(span)
    return first, positions


def _warn_of_open_end(span: Span) -> None:
    """Some recorders never mark the last page, so such a file may be whole. A corpus may hold thousands."""
    count = next(_warnings)
    if count <= _MOST_WARNINGS:
        others = " Further files like it are not named." if count == _MOST_WARNINGS else ""
        _log.warning(f"{span.name} has no mark at its end, so it may be truncated. It is read as it is.{others}")


def _decode_whole(span: Span) -> Header:
    """The header of a file whose stated positions cannot be trusted."""
    try:
        with open_decoder(span) as decoder:
            return header_of(decoder)._replace(num_samples=count_by_decoding(decoder, decoder.frames))
    except soundfile.LibsndfileError as error:
        raise _undecodable(span) from error


def _undecodable(span: Span) -> DataError:
    return DataError(
        f"{span.name} is an Ogg file that libsndfile cannot decode: it is damaged, or the times on its pages do not "
        "fit its packets, as when audio is copied out of WebM. Decode it with `ffmpeg -i IN OUT.flac`."
    )
