"""What happens to a filterbank on its way to a low frame rate model. Features are ``(frames, bins)``."""

from typing import TypeVar

import numpy as np
import torch

from lhotse_ext.errors import ConfigError, DataError

Features = TypeVar("Features", np.ndarray, torch.Tensor)

_LEAST_DEVIATION = 1e-5
_MASK_SHARES = (0.20, 0.15)  # The most that one mask covers of the frames, and of the bins.


def low_frame_rate(features: Features, m: int = 4, n: int = 3, *, centered: bool = False) -> Features:
    """Join ``m`` frames into one, every ``n`` frames.

    Output frame ``i`` is the input's frames ``i * n`` to ``i * n + m - 1``, the last one repeated past the end.

    :param features: an array or tensor ``(frames, bins)``, or ``(batch, frames, bins)`` without padding.
    :param centered: FunASR's variant, used with ``m=7, n=6``: first put ``(m - 1) // 2`` copies of frame 0 in
        front, so that output frame ``i`` is centred on input frame ``i * n``.
    :return: ``(ceil(frames / n), m * bins)``, of the input's type.
    """
    check_stacking(m, n)
    if features.ndim < 2:
        raise DataError(f"Features must have shape (frames, bins), not {tuple(features.shape)}.")
    *batch, frames, bins = features.shape
    first = np.arange(0, frames, n) - ((m - 1) // 2 if centered else 0)
    rows = (first[:, None] + np.arange(m)).clip(0, frames - 1)
    return features[..., rows.ravel(), :].reshape(*batch, len(first), m * bins)


def check_stacking(m: int, n: int) -> None:
    if not all(isinstance(value, int | np.integer) and value >= 1 for value in (m, n)):
        raise ConfigError(f"m and n must be whole numbers of at least 1, not {m!r} and {n!r}.")


def normalize(features: np.ndarray) -> np.ndarray:
    """Each bin with mean 0 and variance 1 over the utterance. A constant bin, as in digital silence, becomes 0."""
    centered = features - features.mean(axis=0, dtype=np.float64)
    return (centered / np.maximum(centered.std(axis=0), _LEAST_DEVIATION)).astype(np.float32)


def spec_augment(features: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A copy of normalised ``features`` with one or two spans of frames, and of bins, set to their mean, 0.

    Lhotse's ``SpecAugment`` draws from the global generators, which a resumed run cannot restore in workers.
    """
    masked = features.copy()
    for view, share in zip((masked, masked.T), _MASK_SHARES, strict=True):
        for _ in range(generator.integers(1, 2, endpoint=True)):
            width = generator.integers(int(share * len(view)), endpoint=True)
            start = generator.integers(len(view) - width, endpoint=True)
            view[start : start + width] = 0
    return masked
