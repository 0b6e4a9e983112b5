"""The errors that a stored array can have.

:func:`check_usable` and :func:`load_usable` apply every rule to a field of a cut. ``analyze`` applies them one by one,
so that it can report them all, and to the arrays of a ``.pt`` list too.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from lhotse.array import TemporalArray
from lhotse.cut import Cut, MixedCut, PaddingCut

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.catalogue import Check, Fault
from lhotse_ext.faults.models import SNAC_LEVELS, completed, is_snac, is_whisper, model_width
from lhotse_ext.faults.transcripts import check_times
from lhotse_ext.store.fields import all_finite, check_field, load_field, spanned_frames
from lhotse_ext.store.freshness import audio_changed
from lhotse_ext.store.manifests import local_file
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.tokens import ORPHEUS

#: The largest value that half precision holds.
LARGEST_VALUE = float(np.finfo(np.float16).max)
#: Fewer codes than this may all be equal by chance, in a short pause.
LEAST_CONSTANT_CODES = 25

# What Lhotse's other kinds of storage raise for a lost or damaged file. A failing system is not the cut's fault.
_UNREADABLE = (FileNotFoundError, EOFError, LookupError, RuntimeError, ValueError)
_ROUNDING_UP = ("whisper", "snac", "s3", "mimi")  # These give one frame for each step that the audio has begun.


def check_usable(cut: Cut, name: str) -> None:
    """Raise :class:`DataError` for any error of the field that shows without reading its array."""
    check_times(cut)
    check_field(cut, name)
    (cut,) = spoken_tracks(cut)
    manifest, provenance = cut.custom[name], provenance_of(cut, name)
    check_form(name, provenance, manifest.shape)
    if not provenance.extractor:
        return
    width = manifest.shape[-1] if len(manifest.shape) > 1 or not provenance.is_codes else 1
    check_width(name, provenance, width)
    if isinstance(manifest, TemporalArray):
        shift = provenance.frame_shift or manifest.frame_shift
        check_frames(name, provenance, (count_frames(cut, name), width), cut.duration, shift)
    if is_local(cut):
        check_unchanged(cut, name)


def load_usable(cut: Cut, name: str) -> np.ndarray:
    """Read a field that has passed :func:`check_usable`, and raise :class:`DataError` for an error in its values."""
    try:
        values = load_field(cut, name)
    except (DataError, ConfigError):
        raise
    except _UNREADABLE as error:
        raise Fault(Check.UNREADABLE_FIELD, name, f"{error!r:.150}") from error
    provenance = provenance_of(spoken_tracks(cut)[0], name)
    check_form(name, provenance, values.shape, values.dtype)
    if provenance.codebook_size:
        check_codes(name, values, provenance.codebook_size)
    else:
        check_values(name, values)
    return values


def spoken_tracks(cut: Cut) -> list[Cut]:
    """The cuts that a mixed or padded cut is made of, without the padding. Any other cut is its own only track."""
    if isinstance(cut, MixedCut):
        return [each for track in cut.tracks for each in spoken_tracks(track.cut)]
    return [] if isinstance(cut, PaddingCut) else [cut]


def provenance_of(cut: Cut, name: str) -> Provenance:
    """What a field of a plain cut is judged by."""
    shape = cut.custom[name].shape
    return completed(Provenance.of(cut, name), name, shape[-1] if shape else 0)


def count_frames(cut: Cut, name: str) -> int:
    """How many frames of the field the cut spans."""
    return len(range(cut.custom[name].num_frames)[spanned_frames(cut, name)])


def is_local(cut: Cut) -> bool:
    """Whether a plain cut has audio that can be read without running a command or asking another host."""
    if isinstance(cut, MixedCut) or not cut.has_recording:
        return False
    return all(each.type == "memory" or local_file(each.type, each.source) for each in cut.recording.sources)


def check_unchanged(cut: Cut, name: str) -> None:
    """Refuse a field whose recording was replaced. A local file is read only if it was touched; others always are."""
    if audio_changed(cut, name):
        raise Fault(Check.CHANGED_RECORDING, name)


def check_form(name: str, provenance: Provenance, shape: Sequence[int], dtype: np.dtype | None = None) -> None:
    """:param dtype: None if only the manifest has been read, which does not record it."""
    if not math.prod(shape):
        raise Fault(Check.EMPTY_FIELD, name, f"shape {tuple(shape)}")
    if is_whisper(provenance):
        expected, fits = "floats of shape (frames, width)", len(shape) == 2
    elif is_snac(provenance):
        expected, fits = "integers of shape (frames, 7) or (frames, 15)", len(shape) == 2 and shape[1] in SNAC_LEVELS
    elif provenance.is_codes:
        expected, fits = "integers of shape (frames, slots)", len(shape) <= 2
    else:
        return
    if not fits or (dtype is not None and (dtype.kind == "f") == provenance.is_codes):
        found = "of shape" if dtype is None else dtype
        raise Fault(Check.MALFORMED_FIELD, name, f"must be {expected}, but is {found} {tuple(shape)}")


def check_width(name: str, provenance: Provenance, width: int) -> None:
    if (expected := model_width(provenance)) not in (None, width):
        raise Fault(Check.WRONG_WIDTH, name, f"{width}, but {provenance.model or provenance.extractor} has {expected}")


def check_frames(name: str, provenance: Provenance, shape: tuple[int, int], seconds: float, shift: float) -> None:
    """Refuse a number of frames that rounding and the model's padding do not explain."""
    (frames, width), expected = shape, seconds / shift
    if provenance.extractor in _ROUNDING_UP:
        padding = 4 if is_snac(provenance) and width != ORPHEUS.slots else 1
        fits = expected - 1 < frames < expected + padding + 0.5  # Truncating a cut rounds again.
    else:  # A window may have to fit whole, and Lhotse's own extractors round their step to whole samples.
        fits = abs(frames - expected) < 4 + 0.01 * expected
    if not fits:
        detail = f"{frames:,} frames, but {seconds:.2f} s make {expected:,.1f}"
        raise Fault(Check.FRAMES_AGAINST_DURATION, name, detail)


def check_values(name: str, values: np.ndarray) -> None:
    """Refuse values that would make the loss of a whole batch NaN."""
    for fault in bad_values(name, values):
        raise fault


def bad_values(name: str, values: np.ndarray) -> Iterator[Fault]:
    if values.dtype.kind != "f":
        return
    # NumPy is slow to compare half precision, where only a value that is not finite can be too large.
    if all_finite(values) if values.dtype == np.float16 else np.abs(values).max() <= LARGEST_VALUE:
        return
    values = np.atleast_2d(values)
    if np.isfinite(values).all():
        yield Fault(Check.HUGE_VALUES, name, f"{values.min():g} to {values.max():g}")
    for check, bad in ((Check.NAN, np.isnan(values)), (Check.INFINITY, np.isinf(values))):
        if bad.any():
            where = f"the first in frame {np.argwhere(bad)[0, 0]}"
            yield Fault(check, name, f"{np.count_nonzero(bad):,} of {bad.size:,} values, {where}")


def check_codes(name: str, codes: np.ndarray, codebook_size: int) -> None:
    """Refuse a cut's ``(frames, slots)`` codes unless they are raw, within the codebook and not all the same."""
    least, most = int(codes.min()), int(codes.max())
    if least == most and codes.size >= LEAST_CONSTANT_CODES:
        raise Fault(Check.CONSTANT_CODES, name)
    if least >= 0 and most < codebook_size:
        return
    if has_offsets(codes, codebook_size):
        raise Fault(Check.STORED_OFFSETS, name)
    for fault, _ in bad_tokens(name, codes.reshape(len(codes), -1), codebook_size):
        raise fault


def has_offsets(tokens: np.ndarray, codebook_size: int) -> bool:
    """Whether most tokens are Orpheus's ids. Raw codes of a very large codebook would reach those too."""
    return codebook_size <= ORPHEUS.audio_start and 2 * int(np.sum(tokens >= ORPHEUS.audio_start)) > tokens.size


def bad_tokens(name: str, tokens: np.ndarray, codebook_size: int) -> Iterator[tuple[Fault, int]]:
    """The faults of ``(frames, slots)`` tokens that lie outside their slot's range, each with how many have it."""
    tokens, slots = tokens.astype(np.int64), tokens.shape[1]
    lowest = np.zeros(slots, np.int64)
    if has_offsets(tokens, codebook_size):
        lowest = ORPHEUS.audio_start + codebook_size * np.arange(slots)
    bad = (tokens < lowest) | (tokens >= lowest + codebook_size)
    misplaced = bad & (tokens >= lowest[0]) & (tokens < lowest[-1] + codebook_size)
    for check, chosen in ((Check.WRONG_SLOT, misplaced), (Check.OUT_OF_RANGE, bad & ~misplaced)):
        if count := int(np.count_nonzero(chosen)):
            frame, slot = np.argwhere(chosen)[0]
            detail = (
                f"{count:,} of {tokens.size:,} tokens; the first is {tokens[frame, slot]} in frame {frame}, "
                f"slot {slot}, which takes {lowest[slot]} to {lowest[slot] + codebook_size - 1}"
            )
            yield Fault(check, name, detail), count
