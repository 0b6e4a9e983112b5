"""Random orders that are the same on every machine and with every version of numpy and Python.

A saved state is a cursor into these orders, so nothing here may ever change its output.
"""

from __future__ import annotations

import hashlib

import numpy as np


def derive_key(*parts: int | str) -> int:
    """A 64-bit key that depends on all of ``parts``."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def permutation(count: int, key: int) -> np.ndarray:
    """The integers below ``count``, as int64, in an order chosen by ``key``."""
    # SplitMix64 gives each index a random number.
    draws = np.arange(count, dtype=np.uint64)
    draws *= np.uint64(0x9E3779B97F4A7C15)
    draws += np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        draws ^= draws >> np.uint64(shift)
        draws *= np.uint64(factor)
    # The index replaces the low bits. No two values are then equal, so every sorting algorithm
    # agrees, and sorting values in place is several times faster than argsort.
    low_bits = np.uint64((1 << count.bit_length()) - 1)
    draws &= ~low_bits
    draws |= np.arange(count, dtype=np.uint64)
    draws.sort()
    draws &= low_bits
    return draws.view(np.int64)
