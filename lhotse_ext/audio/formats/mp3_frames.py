"""Finding the frames of an MP3 file from their headers, without decoding them."""

import re
from array import array
from functools import cache
from typing import NamedTuple

from lhotse_ext.audio.formats.common import skip_id3
from lhotse_ext.audio.spans import Span

#: The offset of one frame in so many is kept.
FRAMES_PER_MARK = 16

_SYNC = re.compile(rb"\xff(?=[\xe2-\xe7\xf2-\xf7\xfa-\xff])")
_MPEG1, _LAYER_1, _LAYER_2, _LAYER_3 = 3, 3, 2, 1  # As the header's bits have them.
_RATES = {_MPEG1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MPEG1_KILOBITS = {
    _LAYER_1: (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    _LAYER_2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    _LAYER_3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG2_KILOBITS = {
    _LAYER_1: (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    _LAYER_2: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    _LAYER_3: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_MOST_FRAME_BYTES = 4096
_BLOCK_BYTES = 1 << 20


class Stream(NamedTuple):
    """What all the frames of one encoding have in common."""

    version: int
    layer: int
    rate_code: int
    is_mono: bool

    @classmethod
    def of(cls, header: bytes) -> "Stream":
        """The stream that a frame with these four bytes belongs to."""
        return cls(header[1] >> 3 & 3, header[1] >> 1 & 3, header[2] >> 2 & 3, header[3] >> 6 == 3)

    @property
    def frame_samples(self) -> int:
        if self.layer == _LAYER_1:
            return 384
        return 576 if self.layer == _LAYER_3 and self.version != _MPEG1 else 1152

    @property
    def most_borrowed_bytes(self) -> int:
        """How far a frame's data may reach back into the frames before it."""
        if self.layer != _LAYER_3:
            return 0
        return 511 if self.version == _MPEG1 else 255

    @property
    def side_information_end(self) -> int:
        """Where a frame's data begins, or a Xing tag in its place, if the frame has no checksum."""
        if self.version == _MPEG1:
            return 21 if self.is_mono else 36
        return 13 if self.is_mono else 21


class Frames(NamedTuple):
    """The whole frames of a file."""

    total: int
    #: The offsets of frames 2, 18, 34 and so on, counted from 0. With two frames put before one of these, the
    #: decoder rounds as it does in the whole file. The array is empty if junk lies between frames.
    marks: "array[int]"
    #: The offset after the last frame.
    end: int
    #: Whether frames of another rate or another number of channels follow.
    is_mixed: bool


@cache
def frame_sizes(stream: Stream) -> dict[bytes, int]:
    """The size of a frame of ``stream`` by its first three bytes."""
    if stream.rate_code == 3:
        return {}
    rate = _RATES[stream.version][stream.rate_code]
    kilobits = (_MPEG1_KILOBITS if stream.version == _MPEG1 else _MPEG2_KILOBITS)[stream.layer]
    slot = 4 if stream.layer == _LAYER_1 else 1
    sizes = {}
    for lacks_checksum in (1, 0):  # Those without come first, so that min and max find them.
        second = 0xE0 | stream.version << 3 | stream.layer << 1 | lacks_checksum
        for index, bit_rate in enumerate(kilobits, start=1):
            slots = stream.frame_samples * 125 * bit_rate // rate // slot
            for last_bits in range(4):  # One bit says that the frame is padded, and the other is unused.
                third = index << 4 | stream.rate_code << 2 | last_bits
                sizes[bytes([0xFF, second, third])] = (slots + (last_bits >> 1)) * slot
    return sizes


def find_frame(span: Span, offset: int) -> tuple[int, Stream] | None:
    """The offset and stream of the first frame from ``offset`` on that is not a chance pattern in a tag."""
    offset = skip_id3(span, offset)
    while offset < span.size:
        content = span.read(offset, 4096)
        for sync in _SYNC.finditer(content):
            if stream := _stream_at(span, offset + sync.start()):
                return offset + sync.start(), stream
        offset += max(1, len(content) - 1)
    return None


def _stream_at(span: Span, offset: int) -> Stream | None:
    """The stream of the frame at ``offset``, if four frames begin there or fewer fill the rest of the file."""
    header = span.read(offset, 4)
    if len(header) < 4:
        return None
    stream = Stream.of(header)
    for _ in range(4):
        size = frame_sizes(stream).get(span.read(offset, 3))
        if not size:
            return stream if offset == span.size else None
        offset += size
    return stream


def walk_frames(span: Span, offset: int, stream: Stream) -> Frames:
    """Count the frames from ``offset`` to the end of the file."""
    frames = _walk_run(span, offset, stream)
    while not frames.is_mixed and (found := find_frame(span, frames.end)):
        if found[1] != stream:
            return frames._replace(is_mixed=True)
        more = _walk_run(span, found[0], stream)
        frames = Frames(frames.total + more.total, array("q"), more.end, more.is_mixed)
    return frames


def _walk_run(span: Span, offset: int, stream: Stream) -> Frames:
    """Count the frames that follow each other without a gap."""
    size_of = frame_sizes(stream).get
    marks, total, is_mixed = array("q"), 0, False
    while True:
        content, position = span.read(offset, _BLOCK_BYTES), 0
        length = len(content)
        while (size := size_of(content[position : position + 3])) and position + size <= length:
            if total % FRAMES_PER_MARK == 2:
                marks.append(offset + position)
                is_mixed = is_mixed or (content[position + 3] >> 6 == 3) != stream.is_mono
            position += size
            total += 1
        offset += position
        if position < _BLOCK_BYTES - _MOST_FRAME_BYTES:  # The block's end is not what stopped the walk.
            return Frames(total, marks, offset, is_mixed)
