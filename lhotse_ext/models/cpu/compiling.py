"""Compiling kernels, keeping them on disk, trying them before they are trusted, and running them on threads."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

# Without the wrappers for calls from Python and C, compiling takes less time.
_PART: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_INLINE: dict[str, Any] = _PART | {"forceinline": True, "_nrt": False}
_TOLERANCE = 5e-4  # As a share of the result's norm. Rounding alone gives about a hundredth of this.

_log = logging.getLogger(__name__)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile ``function`` on first use. It runs without the GIL.

    numba caches it beside its source or, if the install is read-only, in the user's cache folder.
    """
    # numba renews a cached function only when its own file changes, but names the cache after the function.
    function.__qualname__ += f"_{_source_digest(Path(function.__code__.co_filename).parent)}"
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:
        _warn_of_no_cache()
        return numba.njit(function, nogil=True, error_model="numpy")


def part(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(function, **_PART)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """A :func:`part` that is copied into its callers, so that its vectors stay in registers.

    It cannot make arrays, and so need not count references, which takes a lock each time.
    """
    return numba.njit(function, **_INLINE)


@cache
def _source_digest(folder: Path) -> str:
    """A digest of every source file that a kernel in ``folder`` can call into."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), *sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]


@cache
def _warn_of_no_cache() -> None:
    _log.warning(
        "Neither the install nor the home folder can be written to, so every process compiles the CPU kernels "
        "anew. Set NUMBA_CACHE_DIR to a writable folder to keep them."
    )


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


def try_kernels(find_fault: Callable[[], str | None]) -> str | None:
    """Say why the kernels do not compile, or else what ``find_fault`` says of them."""
    try:
        return "NUMBA_DISABLE_JIT is set" if getattr(numba.config, "DISABLE_JIT", False) else find_fault()
    except Exception as error:  # From numba, LLVM, or a cache that is full or damaged.
        return (
            f"they could not be compiled or loaded ({type(error).__name__}: {str(error)[:300]}); if their cache is at "
            "fault, set NUMBA_CACHE_DIR to a new folder"
        )


def can_trust(model: str, find_fault: Callable[[], str | None]) -> bool:
    """Whether the kernels compile and ``find_fault`` finds nothing. Otherwise a warning says why not."""
    if (fault := try_kernels(find_fault)) is not None:
        _log.warning("Not using the fast CPU kernels for %s: %s. Going on with torch, which is slower.", model, fault)
    return fault is None


@contextmanager
def threaded_map() -> Iterator[Callable[..., Iterable[Any]]]:
    """A function like ``map``, which starts its calls in order. They are finished once its result has been read."""
    if torch.get_num_threads() == 1:
        yield map
        return
    pool = ThreadPoolExecutor(torch.get_num_threads(), "lhotse-ext-kernel")
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the rest.
