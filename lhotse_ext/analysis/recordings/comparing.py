"""The compiled loops that compare fingerprints."""

import numpy as np

from lhotse_ext.models.cpu.compiling import kernel, part

_LEAST_OVERLAP = 0.6  # Of the longer of two sketches.


@part
def _differing_bits(first: np.ndarray, second: np.ndarray) -> int:
    count = 0
    for word in range(len(first)):
        bits = first[word] ^ second[word]
        while bits:  # The compiler turns this loop into one instruction.
            bits &= bits - np.uint64(1)
            count += 1
    return count


@kernel
def note_nearest(
    signatures: np.ndarray,
    owners: np.ndarray,
    order: np.ndarray,
    reach: int,
    nearest: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Compare the signatures of different owners that lie within ``reach`` of each other in ``order``.

    Of each pair the later one notes the earlier in ``nearest``, if it is nearer than ``distances`` says.
    """
    for position in range(len(order)):
        for neighbour in range(max(0, position - reach), position):
            earlier, later = min(order[position], order[neighbour]), max(order[position], order[neighbour])
            distance = _differing_bits(signatures[earlier], signatures[later])
            if distance < distances[later] and owners[earlier] != owners[later]:
                nearest[later], distances[later] = earlier, distance


@kernel
def count_matches(
    times: np.ndarray, signatures: np.ndarray, other_times: np.ndarray, others: np.ndarray, seconds: float, bits: int
) -> int:
    """How many landmarks have one among the others that is within so many ``seconds`` and ``bits``."""
    count = 0
    for one in range(len(times)):
        for other in range(len(other_times)):
            if (
                abs(times[one] - other_times[other]) <= seconds
                and _differing_bits(signatures[one], others[other]) <= bits
            ):
                count += 1
                break
    return count


@kernel
def least_misfit(sketch: np.ndarray, other: np.ndarray, offsets: np.ndarray) -> float:
    """The share of one sketch's energy that the other, at its best gain and offset, leaves unexplained.

    :param offsets: by how many frames, with fractions, the same sound may come later in ``other``.
    """
    least = 1.0
    for offset in offsets:
        whole = int(np.floor(offset))
        share = np.float32(offset - whole)
        first, stop = max(0, -whole), min(len(sketch), len(other) - whole - 1)
        if stop - first < _LEAST_OVERLAP * max(len(sketch), len(other)):
            continue
        both = own = others = 1e-9
        for frame in range(first, stop):
            for index in range(sketch.shape[1]):
                before, after = other[frame + whole, index], other[frame + whole + 1, index]
                value, between = sketch[frame, index], before + share * (after - before)
                both, own, others = both + value * between, own + value * value, others + between * between
        least = min(least, 1 - both * both / (own * others))
    return least
