"""Trying the kernels on the user's own weights and processor before trusting them."""

import logging
from collections.abc import Callable

import numba
import numpy as np

_TOLERANCE = 5e-4  # As a share of the result's norm. Rounding alone gives about a hundredth of this.

_log = logging.getLogger(__name__)


def probe_signal(num_samples: int) -> np.ndarray:
    """A sweep over noise that swells from near silence to full scale."""
    time = np.linspace(0, 1, num_samples)
    sound = np.sin(num_samples * time**2) + np.random.default_rng(0).uniform(-1, 1, num_samples)
    return (sound / 2 * 100 ** (time - 1)).astype(np.float32)


def deviation(fast: np.ndarray, plain: np.ndarray) -> str | None:
    """Say how far ``fast`` is from ``plain``, or return None if they differ by rounding alone."""
    with np.errstate(all="ignore"):
        share = np.sqrt(np.square(fast - plain, dtype=np.float64).sum() / np.square(plain, dtype=np.float64).sum())
    return None if share <= _TOLERANCE else f"their values differ from torch's by {share:.2%} on a test signal"


def can_trust(model: str, find_fault: Callable[[], str | None]) -> bool:
    """Whether the kernels compile and ``find_fault`` finds nothing. Otherwise a warning says why not."""
    try:
        fault = "NUMBA_DISABLE_JIT is set" if getattr(numba.config, "DISABLE_JIT", False) else find_fault()
    except Exception as error:  # From numba, LLVM, or a cache that is full or damaged.
        fault = (
            f"they could not be compiled or loaded ({type(error).__name__}: {str(error)[:300]}); if their cache is at "
            "fault, set NUMBA_CACHE_DIR to a new folder"
        )
    if fault is not None:
        _log.warning("Not using the fast CPU kernels for %s: %s. Going on with torch, which is slower.", model, fault)
    return fault is None
