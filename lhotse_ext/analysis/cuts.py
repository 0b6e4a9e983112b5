"""Reading a cut, with all its arrays, as a clip."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from lhotse import Features
from lhotse.array import Array, TemporalArray
from lhotse.cut import Cut, MixedCut, PaddingCut

from lhotse_ext.analysis.catalogue import Check
from lhotse_ext.analysis.clips import WHISPER_FRAME_SHIFT, Clip, Field, as_array, malformed
from lhotse_ext.analysis.supervisions import read_supervisions
from lhotse_ext.errors import DataError
from lhotse_ext.store.fields import FORMAT, load_field_through_hdf5
from lhotse_ext.text.tokens import SNAC_FRAME_RATE

Manifest: TypeAlias = Array | TemporalArray | Features


def read_clip(cut: Cut) -> Clip:
    """Whatever is wrong with the cut goes into the clip's ``faults``."""
    tracks = _spoken_tracks(cut)
    # Padding adds nothing to check, and its filler would pass for bad codes.
    plain = tracks[0] if len(tracks) == 1 and not (isinstance(cut, MixedCut) and cut.transforms) else cut
    clip = Clip(str(cut.id), cut=plain)
    if not (isinstance(plain.duration, Real) and 0 < float(plain.duration) < math.inf):
        clip.faults.append(malformed("duration", plain.duration, "a positive number of seconds"))
        return clip
    clip.duration = float(plain.duration)
    for track in tracks:
        custom = track.custom or {}
        arrays = [each.array for each in custom.values() if isinstance(each, TemporalArray)]
        features = track.features
        # An imported cut's features are one of its fields again.
        if features and any(
            (each.storage_path, each.storage_key) == (features.storage_path, features.storage_key) for each in arrays
        ):
            features = None
        for name, manifest in [*custom.items(), ("features", features)]:
            if isinstance(manifest, Manifest) and name not in clip.kinds:
                info = custom.get(f"{name}_info")
                _read_field(clip, plain, name, manifest, info if isinstance(info, dict) else {})
    read_supervisions(clip, plain)
    return clip


def _spoken_tracks(cut: Cut) -> list[Cut]:
    if isinstance(cut, MixedCut):
        return [each for track in cut.tracks for each in _spoken_tracks(track.cut)]
    return [] if isinstance(cut, PaddingCut) else [cut]


def _read_field(clip: Clip, cut: Cut, name: str, manifest: Manifest, info: Mapping[str, Any]) -> None:
    unlabelled = manifest.type if isinstance(manifest, Features) else name * (name in ("whisper", "snac"))
    kind = clip.kinds[name] = str(info.get("extractor") or unlabelled)
    stored = manifest.array if isinstance(manifest, TemporalArray) else manifest
    if stored.storage_path:
        one_file_each = stored.storage_type.endswith("_files")
        clip.files.append(f"{stored.storage_path}/{stored.storage_key}" if one_file_each else stored.storage_path)
    if info and info.get("format") != FORMAT:
        clip.faults.append((Check.NEWER_FORMAT, name, f"format {info.get('format')!r}"))
        return
    try:
        if isinstance(manifest, Features):
            loaded = cut.load_features()
        elif kind or info:
            loaded = load_field_through_hdf5(cut, name)
        else:  # The user's own array, which may well end a frame before its audio, as wav2vec's do.
            loaded = cut.load_custom(name)
    except MemoryError:
        raise
    except Exception as error:  # Each of Lhotse's storage back ends raises its own types.
        clip.faults.append(_reading_fault(name, error, stored.storage_path))
        return

    values = as_array(loaded)
    if not kind and (values is None or values.dtype == np.uint8):  # Bytes that only their writer can judge.
        del clip.kinds[name]
        return
    if values is not None and not values.size:
        clip.faults += [(Check.EMPTY_FIELD, name, f"shape {values.shape}")] if kind else []
    elif expected := _unmet_form(kind, values):
        clip.faults.append(malformed(name, loaded, expected))
    elif values is not None:
        timed = not isinstance(manifest, Array)
        values = np.moveaxis(values, getattr(manifest, "temporal_dim", 0), 0) if not kind else values
        width = values[0].size if timed or values.ndim > 1 else values.size
        shift = info.get("frame_shift") or _usual_shift(kind, width) or getattr(manifest, "frame_shift", None)
        values = values.reshape(-1) if kind == "snac" else values
        clip.fields[name] = Field(kind, values, values.dtype.name, width, shift, info)


def _reading_fault(name: str, error: Exception, path: object) -> tuple[Check, str, str]:
    """``load_field`` raises a DataError with a cause for a bad file, and one without for a stale field."""
    cause = error.__cause__ if isinstance(error, DataError) else error
    if cause is None:
        return Check.STALE_FIELD, name, str(error).rpartition("is stale: ")[2].partition(". ")[0]
    if isinstance(cause, FileNotFoundError) or "No such file" in str(cause):
        return Check.MISSING_SHARD, name, str(path)
    check = Check.DAMAGED_SHARD if isinstance(error, DataError) else Check.UNREADABLE_FIELD
    return check, name, f"{path} ({' '.join(str(cause).split()):.150})"


def _unmet_form(kind: str, values: np.ndarray | None) -> str | None:
    if kind == "whisper" and (values is None or values.ndim != 2 or values.dtype.kind != "f"):
        return "floats of shape (frames, width)"
    if kind == "snac" and (values is None or values.shape[1:] not in ((7,), (15,)) or values.dtype.kind == "f"):
        return "integers of shape (frames, 7) or (frames, 15)"
    return None


def _usual_shift(kind: str, width: int) -> float | None:
    """For arrays without a provenance, whose manifest may assume a wrong rate."""
    if kind == "whisper":
        return WHISPER_FRAME_SHIFT
    return 1 / SNAC_FRAME_RATE if (kind, width) == ("snac", 7) else None
