"""Decoding any stretch of a file to the samples that a decode of the whole file has there."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
import soundfile
import soxr

from lhotse_ext.audio.files import inspect, without_id3
from lhotse_ext.audio.formats.common import Header, Inspection, count_by_decoding
from lhotse_ext.audio.formats.mp3 import open_mp3_near
from lhotse_ext.audio.samples import check_range
from lhotse_ext.audio.spans import Decoder, Span, open_decoder
from lhotse_ext.errors import DataError

_BLOCK = 1 << 20  # So many samples are read at a time, so that a long file is never in memory at its own rate.
_LONG_FILE_BYTES = 1 << 20
_RESAMPLING_MARGIN = 1  # Seconds that are read on each side of a stretch that has to be resampled.

_inspect_long_file = lru_cache(1024)(inspect)


def inspect_once(span: Span) -> Inspection:
    """Inspect a file, or recall the result for a long one, as checking it for each cut would outlast reading them."""
    return _inspect_long_file(span) if span.version and span.size > _LONG_FILE_BYTES else inspect(span)


def read_segment(span: Span, inspection: Inspection, first: int, count: int, rate: int) -> Iterator[np.ndarray]:
    """Give float32 blocks of shape ``(channels, samples)``: ``count`` samples from ``first``, or as many as there are.

    :param rate: the sampling rate of the blocks, at which ``first`` and ``count`` are given too.
    :raises DataError: decoding fails.
    """
    header = inspection.header
    if rate == header.sampling_rate:
        return _decode(span, inspection, first, count)
    # Begin at a whole second, which falls on a sample at both rates.
    first_second = max(0, first // rate - _RESAMPLING_MARGIN)
    seconds = (first + count) // rate + 1 + _RESAMPLING_MARGIN - first_second
    blocks = _decode(span, inspection, first_second * header.sampling_rate, seconds * header.sampling_rate)
    resampled = _resample(blocks, header.sampling_rate, rate, header.num_channels)
    return _trim(resampled, first - first_second * rate, count)


def _decode(span: Span, inspection: Inspection, first: int, count: int) -> Iterator[np.ndarray]:
    count = min(count, inspection.header.num_samples - first)
    if count <= 0:
        return iter(())
    if inspection.int16_offset is not None:
        return _read_int16(without_id3(span).after(inspection.int16_offset), inspection.header, first, count)
    return _read_by_libsndfile(span, inspection, first, count)


def _read_int16(samples: Span, header: Header, first: int, count: int) -> Iterator[np.ndarray]:
    """The commonest encoding, which numpy converts several times as fast as libsndfile does."""
    frame_bytes = 2 * header.num_channels
    for start in range(first, first + count, _BLOCK):
        content = samples.read(start * frame_bytes, min(_BLOCK, first + count - start) * frame_bytes)
        whole_frames = len(content) // frame_bytes
        integers = np.frombuffer(content, "<i2", whole_frames * header.num_channels)
        floats = integers.astype(np.float32)
        floats *= 2.0**-15
        yield floats.reshape(whole_frames, header.num_channels).T


def _read_by_libsndfile(span: Span, inspection: Inspection, first: int, count: int) -> Iterator[np.ndarray]:
    try:
        decoder, surplus = _open_before(span, inspection, first, count)
        with decoder:
            # The last of the surplus is read with the first block. In PAF and SDS files, libsndfile gives nothing
            # for a read that begins among the last few samples.
            lead = min(surplus, 256)
            count_by_decoding(decoder, surplus - lead)
            while count and len(block := decoder.read(lead + min(count, _BLOCK), "float32", always_2d=True)[lead:]):
                check_range(block, span.name)
                count, lead = count - len(block), 0
                yield block.T
    except soundfile.LibsndfileError as error:
        raise DataError(
            f"{span.name}: {error.error_string.rstrip('.')}. Replace the file or remove the cut."
        ) from error


def _open_before(span: Span, inspection: Inspection, first: int, count: int) -> tuple[Decoder, int]:
    """Give a decoder, and the number of samples to throw away before it reaches ``first``."""
    if inspection.codec != "mp3":
        span = without_id3(span)
    elif near := open_mp3_near(span, first, count):
        return near
    decoder = open_decoder(span, inspection.mended_start, len(inspection.mended_start))
    landing = max(0, first - inspection.run_in)
    if inspection.seek_limit is not None:
        landing = min(landing, inspection.seek_limit)
    if landing <= inspection.run_in:  # Near the start, a seek saves little, and is not always exact.
        return decoder, first
    decoder.seek(landing)
    return decoder, first - landing - inspection.overshoot


def _resample(blocks: Iterable[np.ndarray], rate: int, target_rate: int, channels: int) -> Iterator[np.ndarray]:
    stream = soxr.ResampleStream(rate, target_rate, channels)
    for block in blocks:
        yield stream.resample_chunk(block.T).T
    yield stream.resample_chunk(np.empty((0, channels), np.float32), last=True).T


def _trim(blocks: Iterable[np.ndarray], first: int, count: int) -> Iterator[np.ndarray]:
    position = 0
    for block in blocks:
        wanted = block[:, max(0, first - position) : max(0, first + count - position)]
        position += block.shape[1]
        if wanted.size:
            yield wanted
