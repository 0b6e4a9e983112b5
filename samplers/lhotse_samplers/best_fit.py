"""Packing rows by best fit in decreasing order, and making such rows differ from epoch to epoch.

A row is a list of members, which are places in the window that is being packed.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass

from lhotse_samplers.hashing import derive_key, permutation

#: A member that this many rows refuse, for its id or another limit, starts a new one.
_MOST_REFUSALS = 32


@dataclass(frozen=True)
class RowRules:
    """What a row may hold."""

    #: For each limit, what every member costs and the most that a row may cost. The first is the one to fill.
    costs: list[tuple[list[float], float]]
    #: No row holds two members with the same number here.
    id_of: Sequence[int]
    most_cuts: int

    def allow(self, row: list[int]) -> bool:
        return len({self.id_of[member] for member in row}) == len(row) and within_limits(row, self.costs)


def within_limits(row: list[int], costs: list[tuple[list[float], float]]) -> bool:
    return all(_load(row, cost) <= limit for cost, limit in costs)


def best_fit(rules: RowRules) -> list[list[int]]:
    """Put each member, from the longest to the shortest, into the fullest row that can take it."""
    lengths, limit = rules.costs[0]
    rows: list[dict[int, int]] = []  # Each has its members by their ids.
    loads: list[tuple[list[float], list[float], float]] = [([], cost, most) for cost, most in rules.costs]
    open_rows: list[tuple[float, int]] = []  # The room and the number of each, in order.

    def takes(number: int, member: int) -> bool:
        if rules.id_of[member] in rows[number]:
            return False
        return all(load[number] + cost[member] <= most for load, cost, most in loads)

    for member in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        first = bisect_left(open_rows, (lengths[member], 0))
        for place in range(first, min(first + _MOST_REFUSALS, len(open_rows))):
            if takes(open_rows[place][1], member):
                room, number = open_rows.pop(place)
                break
        else:
            room, number = limit, len(rows)
            rows.append({})
            for load, _, _ in loads:
                load.append(0.0)
        rows[number][rules.id_of[member]] = member
        for load, cost, _ in loads:
            load[number] += cost[member]
        if len(rows[number]) < rules.most_cuts:
            insort(open_rows, (room - lengths[member], number))
    return [list(row.values()) for row in rows]


def shuffle_rows(rows: list[list[int]], rules: RowRules, key: int) -> list[list[int]]:
    """Let members of similar length trade rows, and return the rows in a random order, but the emptiest last."""
    lengths, limit = rules.costs[0]
    *rows, emptiest = sorted(rows, key=lambda row: -_load(row, lengths))
    row_of = {member: row for row in rows for member in row}
    members = sorted(row_of, key=lengths.__getitem__)
    ordered = [lengths[member] for member in members]
    count = len(members)
    turns, draws = (permutation(count, derive_key(key, name)).tolist() for name in ("turns", "partners"))
    for place, draw in zip(turns, draws, strict=True):
        member = members[place]
        row = row_of[member]
        # The partner is at least as long, so its own row has room, and no longer than this row has room for.
        start = bisect_left(ordered, lengths[member])
        stop = bisect_right(ordered, lengths[member] + max(limit - _load(row, lengths), 0))
        partner = members[start + draw * (stop - start) // count]
        other = row_of[partner]
        traded = [partner if each == member else each for each in row]
        other_traded = [member if each == partner else each for each in other]
        if other is not row and rules.allow(traded) and rules.allow(other_traded):
            row[:], other[:] = traded, other_traded
            row_of[member], row_of[partner] = other, row
    return [*(rows[number] for number in permutation(len(rows), derive_key(key, "order"))), emptiest]


def _load(row: list[int], cost: list[float]) -> float:
    load = 0.0
    for member in row:  # sum() rounds differently from Python 3.12 on.
        load += cost[member]
    return load
