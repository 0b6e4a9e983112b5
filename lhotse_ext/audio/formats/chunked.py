"""WAV, RF64, Wave64, AIFF and CAF: a row of chunks, each of which states its size."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from lhotse_ext.audio.formats.common import SIGNATURES, Header, Inspection, check_end, overlong, truncated
from lhotse_ext.audio.spans import Span

_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_USUAL_WAV = struct.Struct("<4s4x12s16s4sI")
_AUDIO_CHUNKS = (b"data", b"SSND", b"BODY")
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_PLAIN_BITS = {_PCM: (8, 16, 24, 32), _FLOAT: (32, 64)}


class _Container(NamedTuple):
    first_chunk: int
    #: The bytes from a chunk's start to its size, and how the size is written.
    name_bytes: int
    size_field: struct.Struct
    alignment: int
    #: The bytes of a chunk's header that its size counts.
    counted_bytes: int = 0


_LITTLE_ENDIAN = _Container(12, 4, struct.Struct("<I"), 2)
_BIG_ENDIAN = _Container(12, 4, struct.Struct(">I"), 2)
CONTAINERS = {
    b"RIFF": _LITTLE_ENDIAN,
    b"RF64": _LITTLE_ENDIAN,
    b"RIFX": _BIG_ENDIAN,
    b"FORM": _BIG_ENDIAN,
    b"riff": _Container(40, 16, struct.Struct("<Q"), 8, counted_bytes=24),
    b"caff": _Container(8, 4, struct.Struct(">Q"), 1),
}


class _Chunk(NamedTuple):
    name: bytes
    #: Where its content begins.
    start: int
    size: int


def inspect_usual_wav(span: Span) -> Inspection | None:
    """A shortcut for most files of most corpora: a header of 44 bytes, and samples up to the end."""
    start = span.read(0, _USUAL_WAV.size)
    if len(start) < _USUAL_WAV.size:
        return None
    signature, first_chunk, description, second_chunk, size = _USUAL_WAV.unpack(start)
    if (signature, first_chunk, second_chunk) != (b"RIFF", b"WAVEfmt \x10\0\0\0", b"data"):
        return None
    return _inspect_plain_wav(description, len(start), size, b"") if len(start) + size == span.size else None


def inspect_chunks(span: Span) -> tuple[Inspection | None, bytes]:
    """Check that a file's audio chunk is whole, and that no audio follows it.

    :return: the whole result if this is a plain WAV file, which needs no decoder to tell; and if the file was
        streamed, its start with the true size filled in.
    """
    signature = span.read(0, 4)
    container = CONTAINERS[signature]
    description = b""
    for chunk in _chunks(span, container, container.first_chunk):
        if chunk.name in _AUDIO_CHUNKS:
            break
        if chunk.start + chunk.size > span.size:
            raise truncated(span)
        if chunk.name == b"fmt " and signature == b"RIFF":
            description = span.read(chunk.start, min(chunk.size, 40))
    else:
        return None, b""  # libsndfile may still find its way through malformed chunks.

    size, field = chunk.size, container.size_field
    field_offset = chunk.start - field.size
    if signature == b"RF64" and span.read(12, 4) == b"ds64":  # That chunk has the sizes, in 64 bits.
        field, field_offset = struct.Struct("<Q"), 28
        (size,) = field.unpack(span.read(field_offset, field.size))

    mended_start = b""
    if _was_streamed(span, container, chunk.start, size):
        size = span.size - chunk.start
        if size + container.counted_bytes >= 256**field.size:
            raise overlong(span)
        mended_start = span.read(0, field_offset) + field.pack(size + container.counted_bytes)
    elif chunk.start + size != span.size:
        _check_rest(span, container, chunk.start, size)
    return _inspect_plain_wav(description, chunk.start, size, mended_start), mended_start


def _chunks(span: Span, container: _Container, offset: int) -> Iterator[_Chunk]:
    """The chunks from ``offset`` on, for as long as what follows looks like one."""
    header_bytes = container.name_bytes + container.size_field.size
    while len(header := span.read(offset, header_bytes)) == header_bytes and _CHUNK_NAME.match(header):
        (size,) = container.size_field.unpack_from(header, container.name_bytes)
        chunk = _Chunk(header[:4], offset + header_bytes, max(0, size - container.counted_bytes))
        yield chunk
        offset = _skip_padding(span, container, chunk.start, chunk.size)


def _skip_padding(span: Span, container: _Container, start: int, size: int) -> int:
    """Where the next chunk begins. Some writers leave out the padding."""
    padding = -size % container.alignment
    if padding and _CHUNK_NAME.match(span.read(start + size, 4)):
        return start + size
    return start + size + padding


def _end_of_chunks(span: Span, container: _Container, offset: int) -> int:
    """The offset after the whole chunks that begin at ``offset``."""
    for chunk in _chunks(span, container, offset):
        if chunk.name in SIGNATURES or chunk.start + chunk.size > span.size:
            break
        offset = _skip_padding(span, container, chunk.start, chunk.size)
    return min(offset, span.size)


def _is_placeholder(size: int) -> bool:
    """A writer to a pipe cannot know the size, and may give one near the largest that its integers can hold."""
    return 0x7F000000 <= size <= 0x80001000 or 0xFFFF0000 <= size <= 0xFFFFFFFF or size >= 1 << 62


def _was_streamed(span: Span, container: _Container, start: int, size: int) -> bool:
    if size == 0:  # Either the file is empty and only chunks follow, or its writer never came back to the header.
        return _end_of_chunks(span, container, start) < span.size
    return start + size > span.size and _is_placeholder(size)


def _check_rest(span: Span, container: _Container, start: int, size: int) -> None:
    """Check the file from the end of its audio chunk on."""
    if start + size > span.size:
        raise truncated(span)
    end = _end_of_chunks(span, container, _skip_padding(span, container, start, size))
    check_end(span, end)
    if end < span.size and container in (_LITTLE_ENDIAN, _BIG_ENDIAN):
        # Many writers get the file's own size wrong, so it counts only when a last chunk is unfinished too.
        (stated,) = container.size_field.unpack(span.read(4, 4))
        if stated + 8 > span.size and not _is_placeholder(stated):
            raise truncated(span)


def _inspect_plain_wav(description: bytes, start: int, size: int, mended_start: bytes) -> Inspection | None:
    """Describe a WAV file of integers or floats from its ``fmt`` chunk and the place of its audio."""
    if len(description) < 16:
        return None
    encoding, channels, rate, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", description)
    if encoding == _EXTENSIBLE:
        encoding = int.from_bytes(description[24:28], "little")
    is_usual = 0 < channels <= 256 and 0 < rate < 1 << 31 and frame_bytes * 8 == channels * bits
    if is_usual and bits in _PLAIN_BITS.get(encoding, ()):
        header = Header(rate, size // frame_bytes, channels)
        return Inspection(header, mended_start=mended_start, int16_offset=start if bits == 16 else None)
    return None
