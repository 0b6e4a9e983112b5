"""Ogg Vorbis and Opus. libsndfile seeks by the positions on the pages, which need not fit what it decodes."""

import re
from itertools import pairwise

import soundfile

from lhotse_ext.audio.decoder import open_decoder
from lhotse_ext.audio.formats.common import Header, Inspection, count_by_decoding, header_of
from lhotse_ext.audio.formats.ogg_pages import Page, check_pages, packet_starts
from lhotse_ext.audio.spans import Span
from lhotse_ext.errors import DataError

_OPUS_RATE = 48000  # Opus counts positions at this rate, whatever rate it is decoded at.
_OPUS_STEP = 120  # Every Opus packet lasts a multiple of 2.5 ms.
#: Opus's speech mode carries its rounding along until the next pause.
_OPUS_RUN_IN_SECONDS = 5
_STARTS_AT_ZERO = re.compile(r"Granule pos offset *: 0\b")
_MOST_HIDDEN_SECONDS = 0.05


def inspect_ogg(span: Span) -> Inspection | None:
    """Check every page. The result is None if the stream is neither Vorbis nor Opus."""
    first, pages = check_pages(span)
    description = span.read(first.start, 30)
    try:
        if description.startswith(b"OpusHead"):
            return _inspect_opus(span, pages)
        if description.startswith(b"\x01vorbis") and len(description) == 30:
            long_exponent, short_exponent = divmod(description[28], 16)
            return _inspect_vorbis(span, pages, 2**short_exponent, 2**long_exponent)
    except soundfile.LibsndfileError as error:
        raise DataError(
            f"{span.name} is an Ogg file that libsndfile cannot decode: it is damaged, or the times on its pages do "
            "not fit its packets, as when audio is copied out of WebM. Decode it with `ffmpeg -i IN OUT.flac`."
        ) from error
    return None


def _inspect_vorbis(span: Span, pages: list[Page], short_block: int, long_block: int) -> Inspection:
    with open_decoder(span) as decoder:
        header = header_of(decoder)
    hidden = 0
    if len(pages) > 1:
        # The second bit of a packet says whether its block is long. Neighbouring blocks overlap by half.
        blocks = [long_block if byte & 2 else short_block for byte in packet_starts(span, pages[0])]
        hidden = sum((earlier + later) // 4 for earlier, later in pairwise(blocks)) - pages[0].position
    if hidden > _MOST_HIDDEN_SECONDS * header.sampling_rate:
        raise DataError(
            f"{span.name} was cut out of a longer file without decoding. libsndfile would give the "
            f"{hidden / header.sampling_rate:.2f} s before its start, and lose as much at its end. "
            "Cut it from the original again, without `-c copy`."
        )
    if hidden > 0 or _has_rounded_positions(pages, max(1, short_block // 4)):
        return Inspection(header, seek_limit=0)
    return Inspection(header, seek_limit=_before_last_pages(header, pages, header.sampling_rate))


def _inspect_opus(span: Span, pages: list[Page]) -> Inspection:
    with open_decoder(span) as decoder:
        header = header_of(decoder)
        if _has_rounded_positions(pages, _OPUS_STEP):  # The decoder may give up halfway, so try it now.
            header = header._replace(num_samples=count_by_decoding(decoder, decoder.frames))
            return Inspection(header, "opus", seek_limit=0)
        starts_at_zero = _STARTS_AT_ZERO.search(decoder.extra_info)
    limit, run_in = _before_last_pages(header, pages, _OPUS_RATE), _OPUS_RUN_IN_SECONDS * header.sampling_rate
    overshoot = 0 if starts_at_zero else _measure_overshoot(span, header, limit, run_in)
    if overshoot is None:
        return Inspection(header, "opus", seek_limit=0)
    return Inspection(header, "opus", seek_limit=limit, run_in=run_in, overshoot=overshoot)


def _has_rounded_positions(pages: list[Page], step: int) -> bool:
    """WebM rounds times to milliseconds, and copying audio out of it keeps the error. A seek would miss by as much."""
    return any((later.position - earlier.position) % step for earlier, later in pairwise(pages[:-1]))


def _before_last_pages(header: Header, pages: list[Page], position_rate: int) -> int:
    """libsndfile lands on the wrong sample when it seeks into the last page, so seeks stop a page short of that."""
    if len(pages) < 3:
        return 0
    last_pages = (pages[-1].position - pages[-3].position) * header.sampling_rate // position_rate
    return max(0, header.num_samples - last_pages)


def _measure_overshoot(span: Span, header: Header, limit: int, run_in: int) -> int | None:
    """If positions do not start at zero, every seek misses by one amount. Find it by seeking once and comparing.

    The result is None if the file is too short to be worth it, or if the comparison is not clear.
    """
    if limit < 4 * run_in:
        return None
    with open_decoder(span) as decoder:
        whole = decoder.read(4 * run_in, "float32").tobytes()
    with open_decoder(span) as decoder:
        decoder.seek(run_in)
        count_by_decoding(decoder, run_in)
        probe = decoder.read(run_in, "float32").tobytes()
    if whole.count(probe) != 1 or not any(probe):
        return None
    overshoot = whole.index(probe) // (4 * header.num_channels) - 2 * run_in
    return overshoot if abs(overshoot) < header.sampling_rate else None
