"""Loading the cuts that need Lhotse: those that are mixed, padded or transformed, or have several sources.

Lhotse does the mixing and the transforms, but it gets each file's samples from us. So these cuts are as exact and as
well checked as plain ones.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from lhotse import AudioSource, Recording
from lhotse.cut import Cut, MixedCut
from lhotse.cut.data import DataCut
from lhotse.utils import compute_num_samples, fastcopy

from lhotse_ext.audio.files import UnknownFormatError
from lhotse_ext.audio.segments import inspect_once, read_segment
from lhotse_ext.audio.spans import open_span
from lhotse_ext.audio.tars import OFFSET_KEY, split_member
from lhotse_ext.errors import ConfigError, DataError


def local_source(source: AudioSource) -> str | bytes | None:
    """What to give ``open_span`` for a source, or None if only Lhotse can read it, as with a command."""
    if source.has_video:
        return None
    if source.type == "memory":
        return source.source if isinstance(source.source, bytes) else None
    if source.type == "file" or (source.type == "url" and split_member(str(source.source))):
        return str(source.source)
    return None


def may_need_another_decoder(source: str | bytes) -> bool:
    """Whether Lhotse's other back ends deserve a try at a file that libsndfile cannot open."""
    return isinstance(source, bytes) or not source.lower().endswith((".wav", ".flac"))


def load_through_lhotse(cut: Cut) -> np.ndarray:
    """Load a cut's audio as ``(channels, samples)``."""
    try:
        samples = _with_exact_sources(cut).load_audio()
    except MemoryError:
        raise
    except DataError as error:
        raise DataError(_gist(error)) from error
    except ImportError as error:  # Lhotse's resampling and augmentation need torchaudio or scipy.
        raise ConfigError(f"Lhotse needs another package to load cut {cut.id!r}: {_gist(error)} Install it.") from error
    except Exception as error:  # Lhotse's back ends raise anything from AssertionError to their own types.
        raise DataError(f"Lhotse cannot load the audio: {_gist(error)} Replace it or remove the cut.") from error
    return samples[:, : cut.num_samples].astype(np.float32, copy=False)


@dataclass
class _ExactSource(AudioSource):
    """A source that our own reader loads."""

    #: The rate that the manifest expects of the file.
    sampling_rate: int = 0
    tar_offset: int | None = None

    def load_audio(self, offset: float = 0.0, duration: float | None = None, **options: Any) -> np.ndarray:
        source = local_source(self)
        if source is None:
            return super().load_audio(offset, duration, **options)
        try:
            with open_span(source, self.tar_offset) as span:
                inspection = inspect_once(span)
                header = inspection.header
                rate = self.sampling_rate if inspection.codec == "opus" else header.sampling_rate
                if duration is None:
                    duration = header.num_samples / header.sampling_rate
                first, count = compute_num_samples(offset, rate), compute_num_samples(duration, rate)
                try:
                    blocks = list(read_segment(span, inspection, first, count, rate))
                except DataError as error:
                    raise DataError(f"{span.name}: {error}") from error
        except UnknownFormatError:
            if not may_need_another_decoder(source):
                raise
            return super().load_audio(offset, duration, **options)
        return np.concatenate([np.empty((header.num_channels, 0), np.float32), *blocks], axis=1)


def _with_exact_sources(cut: Cut) -> Cut:
    if isinstance(cut, MixedCut):
        return fastcopy(cut, tracks=[fastcopy(track, cut=_with_exact_sources(track.cut)) for track in cut.tracks])
    if not isinstance(cut, DataCut) or not cut.has_recording:
        return cut
    rate, tar_offset = _rate_before_transforms(cut.recording), (cut.custom or {}).get(OFFSET_KEY)
    sources = [
        _ExactSource(each.type, each.channels, each.source, sampling_rate=rate, tar_offset=tar_offset)
        if local_source(each) is not None
        else each
        for each in cut.recording.sources
    ]
    return fastcopy(cut, recording=fastcopy(cut.recording, sources=sources))


def _rate_before_transforms(recording: Recording) -> int:
    for transform in recording.transforms or []:
        described = transform if isinstance(transform, dict) else transform.to_dict()
        if described["name"] == "Resample":
            return described["kwargs"]["source_sampling_rate"]
    return recording.sampling_rate


def _gist(error: Exception) -> str:
    """An error's message on one line, without the arguments of the call, which Lhotse appends."""
    return " ".join(str(error).partition("[extra info]")[0].split())[:400].rstrip(".") + "."
