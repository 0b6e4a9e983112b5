"""What an extractor says about its output, and the checks that hold it to that."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.store.fields import all_finite


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """What a model takes and gives. Every later stage learns from this what kind of field it has.

    :param sampling_rate: the rate, in Hz, of the audio that the model takes.
    :param frame_length: the number of samples from one frame to the next.
    :param dimension: the number of codes (slots) or values in a frame.
    :param codebook_size: for a codec, how many different codes a slot can hold. Leave it out for embeddings.
    :param has_frames: False if a clip gives one array whatever its length, as with a speaker embedding.
    :param weights: a text that changes whenever the weights do. If the model is a ``torch.nn.Module``, the default
        is a hash of its state.
    """

    sampling_rate: int
    frame_length: int
    dimension: int
    codebook_size: int | None = None
    has_frames: bool = True
    weights: str | None = None

    def __post_init__(self) -> None:
        for name in ("sampling_rate", "frame_length", "dimension", "codebook_size"):
            value = getattr(self, name)
            if value is None and name == "codebook_size":
                continue
            if not isinstance(value, int | np.integer) or value < 1:
                raise ConfigError(f"An OutputSpec's {name} must be a whole number above 0, not {value!r}.")
            object.__setattr__(self, name, int(value))  # JSON cannot hold numpy's integers.


def checked_result(spec: OutputSpec, result: Any, extractor: str) -> np.ndarray:
    """A model's result for one clip, as the array that is stored.

    :raises ConfigError: it does not fit ``spec``, so the extractor is at fault.
    :raises DataError: it is empty or not finite, so the clip may be at fault.
    """
    array = as_array(result)
    has_right_axes = array.ndim == 2 or (array.ndim == 1 and not spec.has_frames)
    if not has_right_axes or array.shape[-1] != spec.dimension:
        raise ConfigError(
            f"The extractor {extractor!r} gave an array of shape {array.shape}, but describes its output as "
            f"(frames, {spec.dimension}). Mend encode_clips() or describe_output()."
        )
    check_values(array)
    if spec.codebook_size is None:
        return array
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= spec.codebook_size:
        raise ConfigError(
            f"The extractor {extractor!r} gave {array.dtype} values from {array.min()} to {array.max()}, but "
            f"describes its output as codes from 0 to {spec.codebook_size - 1}. "
            "Mend encode_clips() or describe_output()."
        )
    return array.astype(np.int16 if spec.codebook_size <= 2**15 else np.int32, copy=False)


def checked_codes(spec: OutputSpec, codes: Any, extractor: str) -> np.ndarray:
    """Codes that a user wants decoded, as int64.

    :raises DataError: they are not codes of this codec.
    """
    if spec.codebook_size is None:
        raise ConfigError(f"The extractor {extractor!r} gives no codes, so its output cannot be decoded.")
    codes = as_array(codes)
    if codes.ndim != 2 or codes.shape[1] != spec.dimension or not len(codes) or codes.dtype.kind not in "iu":
        raise DataError(f"Expected integer codes of shape (frames, {spec.dimension}), got {codes.dtype} {codes.shape}.")
    if codes.min() < 0 or codes.max() >= spec.codebook_size:
        raise DataError(
            f"Codes must lie between 0 and {spec.codebook_size - 1}, but these run from {codes.min()} to "
            f"{codes.max()}. Remove any padding and vocabulary offsets first."
        )
    return codes.astype(np.int64)


def as_array(values: Any) -> np.ndarray:
    """A tensor on any device, or anything else that holds numbers, as a numpy array."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    if values.dtype == torch.bfloat16:  # numpy has no such type.
        values = values.float()
    return values.numpy(force=True)


def check_values(array: np.ndarray) -> None:
    """Refuse a clip for which a model gave nothing, NaN or infinity."""
    if array.size == 0:
        raise DataError("The clip is too short to give a frame. Remove it.")
    if array.dtype.kind == "f" and not all_finite(array):
        raise DataError("The result holds NaN or infinite values. Check the audio's scale and the model.")
