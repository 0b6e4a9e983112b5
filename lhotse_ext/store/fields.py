"""How an extracted array is attached to a cut and read back.

A field ``snac`` is two entries of ``cut.custom``: ``snac``, a Lhotse ``TemporalArray`` that points into an HDF5
file, and ``snac_info``, a dict that says where it came from. They are apart because Lhotse cannot read an array's
manifest that has extra keys. For the same reason the dict must never have a key ``array``, ``shape`` or ``width``.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lhotse.array import Array, TemporalArray, deserialize_array, seconds_to_frames
from lhotse.cut import Cut, MixedCut, MixTrack, MonoCut, MultiCut, PaddingCut
from lhotse.cut.data import DataCut
from lhotse.utils import fastcopy

from lhotse_ext.audio.commands import refuse_commands
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.store.hdf5 import read_array, read_through_hdf5

#: The version of everything in an extraction folder: ``job.json``, shard manifests and ``<field>_info``.
FORMAT = 1

_STORAGE_TYPE = "numpy_hdf5"
_SLACK = 1e-3  # Seconds by which Lhotse's rounding can move a time.

_Reader = Callable[[str, str, Sequence[int], slice], np.ndarray]


class StaleFieldError(DataError):
    """A cut's audio was changed after its field was extracted.

    :ivar change: what happened, as in "the cut had its speed, volume or sound changed".
    """

    change = ""


class MissingShardError(DataError):
    """The file that holds a field does not exist."""


class DamagedShardError(DataError):
    """The file that holds a field cannot be read. The error's ``__cause__`` says why."""


class NewerFormatError(DataError):
    """A later release wrote the data."""


def check_name(name: str) -> None:
    """Refuse a name under which ``cut.<name>`` or ``cut.load_<name>()`` would mean something else."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or name.startswith("_"):
        raise ConfigError(f"The field name {name!r} must be letters, digits and underscores, starting with a letter.")
    taken = {*dir(MonoCut), *dir(MultiCut), *dir(MixedCut), *MonoCut.__dataclass_fields__}
    if {name, f"load_{name}"} & taken or name.endswith("_info"):
        raise ConfigError(f"The field name {name!r} already has a meaning on a cut. Choose another.")


def check_format(version: Any, where: object) -> None:
    """Refuse data that a later release wrote."""
    if version != FORMAT:
        raise NewerFormatError(f"{where} has format {version!r}, and this release reads {FORMAT}. Upgrade lhotse-ext.")


def all_finite(values: np.ndarray) -> bool:
    """Whether floats hold no NaN and no infinity. NumPy is slow at half precision, so there the bits are compared."""
    if values.dtype == np.float16:
        return values.view(np.int16).max(initial=0) < 0x7C00 and values.view(np.uint16).max(initial=0) < 0xFC00
    return bool(np.isfinite(values).all())


def attach(
    cut: DataCut, name: str, path: Path, key: str, shape: Sequence[int], provenance: Mapping[str, Any]
) -> DataCut:
    """A copy of ``cut`` with the array ``key`` of the HDF5 file ``path`` as its field ``name``."""
    audio = _audio(cut) if cut.has_recording else None
    entries = field_entries(name, path, key, shape, cut.duration, provenance, cut.start, audio)
    entries[name] = deserialize_array(entries[name])
    return fastcopy(cut, custom={**(cut.custom or {}), **entries})


def field_entries(
    name: str,
    path: Path | str,
    key: str,
    shape: Sequence[int],
    duration: float,
    provenance: Mapping[str, Any],
    start: float = 0,
    audio: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The two entries that make an array the field ``name``, as JSON, for the ``custom`` of a cut's row.

    :param audio: the :func:`audio_summary` of the cut, if it has audio.
    """
    entry: dict[str, Any] = {
        "storage_type": _STORAGE_TYPE,
        "storage_path": str(path),
        "storage_key": key,
        "shape": list(shape),
    }
    if provenance["frame_shift"] is not None:  # Otherwise one value describes the whole cut.
        # Lhotse rounds duration / frame_shift to the nearest frame, while the models round up. With the true
        # shift, which the provenance keeps, load_<name>() would lose the last frame of every second clip.
        entry = {"array": entry, "temporal_dim": 0, "frame_shift": duration / shape[0], "start": start}
    info = {"format": FORMAT, **provenance}
    if audio is not None:
        info["audio"] = audio
    return {name: entry, f"{name}_info": info}


def load_field(cut: Cut, name: str, pad_value: float | None = None) -> np.ndarray:
    """Read a field, quickly, with checks and with at most 128 open files.

    A whole cut gives what ``cut.load_<name>()`` gives. But that keeps every shard open, silently gives the stale array
    of augmented audio, and pads codes with 0. For a truncated or padded cut it can also be a frame off, or more for
    15-slot codes or long padding, whereas this counts frames with the model's true frame shift.

    :param pad_value: fills the padding of a padded cut. By default -1 for codes, where 0 is a real code, and 0
        for embeddings.
    :return: ``(frames, ...)`` for the span of ``cut``.
    :raises DataError: the field is missing or damaged, its folder has moved, or the cut's audio was augmented
        after extraction.
    """
    return _load(cut, name, pad_value, read_array)


def load_field_through_hdf5(cut: Cut, name: str) -> np.ndarray:
    """Read a field as Lhotse would. This is slower than :func:`load_field`, but notices damage to HDF5's structures."""
    return _load(cut, name, None, read_through_hdf5)


def _load(cut: Cut, name: str, pad_value: float | None, read: _Reader) -> np.ndarray:
    if isinstance(cut, MixedCut):
        return _load_padded(cut, name, pad_value, read)
    array, rows = _locate(cut, name)
    if array.storage_type != _STORAGE_TYPE:
        refuse_commands(array)
        return cut.load_custom(name)
    return _read(array, rows, read, f"Field {name!r} of cut {cut.id!r}")


def load_whole(array: Array, label: str) -> np.ndarray:
    """All of a stored array, whatever part of it a cut spans.

    :param label: what errors call it.
    """
    if array.storage_type != _STORAGE_TYPE:
        refuse_commands(array)
        return array.load()
    return _read(array, slice(None), read_array, label)


def arrays_of(cut: Cut) -> dict[str, Array]:
    """The stored array of each field of a plain cut."""
    custom = cut.custom or {}
    fields = {name: custom[name] for name in custom if isinstance(custom.get(f"{name}_info"), dict)}
    arrays = {name: each.array if isinstance(each, TemporalArray) else each for name, each in fields.items()}
    return {name: array for name, array in arrays.items() if isinstance(array, Array)}


def _read(array: Array, rows: slice, read: _Reader, label: str) -> np.ndarray:
    path = array.storage_path
    try:
        return read(path, array.storage_key, array.shape, rows)
    except FileNotFoundError as error:
        raise MissingShardError(
            f"{label} is in {path}, which does not exist. If the folder was moved, run "
            "`lhotse-ext relocate NEW_FOLDER`; otherwise run the extraction again to restore the file."
        ) from error
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None):  # The system has failed, as with too many open files, not the shard.
            raise
        raise DamagedShardError(
            f"{label} is damaged ({error}). "
            f"Delete {path} and run the extraction again: only what that file held is computed."
        ) from error


def check_field(cut: Cut, name: str) -> dict[str, Any]:
    """Raise what :func:`load_field` would for a missing, stale or moved field, if possible without reading it.

    :return: the field's provenance; empty if it has none.
    """
    if isinstance(cut, MixedCut):
        return check_field(_only_track(cut, name).cut, name)
    array, _ = _locate(cut, name)
    if array.storage_type == _STORAGE_TYPE and not Path(array.storage_path).exists():
        load_field(cut, name)
    return cut.custom.get(f"{name}_info", {})


def _locate(cut: Cut, name: str) -> tuple[Array, slice]:
    """The stored array, and the index of the part that ``cut`` spans."""
    manifest = (cut.custom or {}).get(name)
    if not isinstance(manifest, Array | TemporalArray):
        raise DataError(f"Cut {cut.id!r} has no field {name!r}. Add it with `lhotse-ext extract`.")
    _check_fresh(cut, name, manifest)
    return (manifest, slice(None)) if isinstance(manifest, Array) else (manifest.array, spanned_frames(cut, name))


def _only_track(cut: MixedCut, name: str) -> MixTrack:
    """The track of a padded cut that is not padding."""
    tracks = [track for track in cut.tracks if not isinstance(track.cut, PaddingCut)]
    if len(tracks) != 1 or cut.transforms:
        raise _stale(cut, name, "was mixed with other audio or transformed")
    return tracks[0]


def _load_padded(cut: MixedCut, name: str, pad_value: float | None, read: _Reader) -> np.ndarray:
    track = _only_track(cut, name)
    array, manifest = _load(track.cut, name, pad_value, read), getattr(track.cut, name)
    if isinstance(manifest, Array):
        return array
    if pad_value is None:
        pad_value = -1 if array.dtype.kind == "i" else 0
    shift = true_frame_shift(track.cut, name)
    padding = max(0, math.ceil(cut.duration / shift - 1e-6) - len(array))
    before = min(seconds_to_frames(track.offset, shift), padding)
    return np.pad(array, [(before, padding - before)] + [(0, 0)] * (array.ndim - 1), constant_values=pad_value)


def true_frame_shift(cut: DataCut, name: str) -> float:
    """The model's own seconds between the frames of a field."""
    return cut.custom.get(f"{name}_info", {}).get("frame_shift") or cut.custom[name].frame_shift


def spanned_frames(cut: DataCut, name: str) -> slice:
    """The frames that ``cut`` spans: at least one, and all that are left if it reaches the array's end."""
    manifest, shift = cut.custom[name], true_frame_shift(cut, name)
    start, end = cut.start - manifest.start, cut.start + cut.duration - manifest.start
    if start < -_SLACK or end > manifest.duration + manifest.frame_shift / 2:
        raise _stale(cut, name, f"was extended beyond {manifest.start:g}-{manifest.end:g} s")
    first = min(seconds_to_frames(max(0, start), shift), manifest.num_frames - 1)
    return slice(first, None if end > manifest.duration - _SLACK else max(seconds_to_frames(end, shift), first + 1))


def _check_fresh(cut: DataCut, name: str, manifest: Array | TemporalArray) -> None:
    info = cut.custom.get(f"{name}_info")
    if info is None:
        return
    check_format(info.get("format"), f"Field {name!r} of cut {cut.id!r}")
    if "audio" not in info or not cut.has_recording:
        return
    then, now = info["audio"], _audio(cut)
    # Saving the audio applies a recording's transforms and forgets them, so their absence proves nothing.
    if now.get("transforms") not in (None, then.get("transforms")):
        raise _stale(cut, name, "had its speed, volume or sound changed")
    if now["channels"] != then["channels"]:
        raise _stale(cut, name, f"went from {then['channels']} channels to {now['channels']}")
    # A cut that was saved as a new file counts time from its own start, so only a whole array still fits it.
    # Shar is the exception, because it trims the arrays that it stores.
    if isinstance(manifest, TemporalArray) and manifest.array.storage_type == _STORAGE_TYPE:
        is_whole = abs(cut.start - manifest.start) + abs(cut.duration - manifest.duration) < _SLACK
        if not is_whole and abs(now["recording_duration"] - then["recording_duration"]) > _SLACK:
            raise _stale(cut, name, "was saved as audio of another length")


def _stale(cut: Cut, name: str, change: str) -> StaleFieldError:
    error = StaleFieldError(
        f"Field {name!r} of cut {cut.id!r} is stale: the cut {change} after extraction. "
        "Augment first and extract afterwards, or compute the field on the fly."
    )
    error.change = f"the cut {change}"
    return error


def _audio(cut: DataCut) -> dict[str, Any]:
    transforms = [each if isinstance(each, dict) else each.to_dict() for each in cut.recording.transforms or []]
    return audio_summary(cut.recording.duration, cut.num_channels, transforms)


def audio_summary(recording_duration: float, channels: int, transforms: list[dict[str, Any]] | None) -> dict[str, Any]:
    """What a field remembers of its cut's audio, to tell later that it was augmented. Resampling changes none of it."""
    audio: dict[str, Any] = {"recording_duration": recording_duration, "channels": channels}
    if audible := [each for each in transforms or [] if each["name"] != "Resample"]:
        described = json.dumps(audible, sort_keys=True, default=repr)
        audio["transforms"] = hashlib.sha256(described.encode()).hexdigest()[:16]
    return audio
