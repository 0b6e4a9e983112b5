"""The compiled loops that compare fingerprints."""

import numpy as np

from lhotse_ext.models.cpu.compiling import kernel, part

_MATCHING_BITS = 40  # Of 256.
_SAME_TIME = 0.025  # Seconds.
_LEAST_MATCHES = 3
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
def landmarks_agree(
    times: np.ndarray, signatures: np.ndarray, ends: np.ndarray, one: int, other: int, offset: float
) -> bool:
    """Whether most landmarks of two clips match, if those of ``other`` come ``offset`` seconds later.

    :param ends: the landmarks of clip ``i`` are those from ``ends[i]`` up to ``ends[i + 1]``.
    """
    matches = 0
    for own in range(ends[one], ends[one + 1]):
        for theirs in range(ends[other], ends[other + 1]):
            is_in_place = abs(times[own] + offset - times[theirs]) <= _SAME_TIME
            if is_in_place and _differing_bits(signatures[own], signatures[theirs]) <= _MATCHING_BITS:
                matches += 1
                break
    mean_count = (ends[one + 1] - ends[one] + ends[other + 1] - ends[other]) / 2
    return matches >= _LEAST_MATCHES and matches > mean_count / 2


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
