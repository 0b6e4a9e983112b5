"""Compiling kernels, and keeping them on disk so that later processes start quickly."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

# Without the wrappers for calls from Python and C, compiling takes less time.
_PART: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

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
    """A :func:`part` that is copied into its callers, so that its vectors stay in registers."""
    return numba.njit(function, forceinline=True, **_PART)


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
