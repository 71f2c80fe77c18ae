"""Tells whether two runs saw the same samples, whatever their split, order, padding or packing."""

from collections import Counter
from enum import IntEnum
from itertools import accumulate
from operator import gt
from typing import Any

Calls = list[dict[str, Any]]  # as `injected.inputs.describe` gives them
DEPTH = 12 * 128  # in steps of bf16: floats below 2**-12 of the largest may be mostly noise


class Match(IntEnum):
    OTHER = 0
    REARRANGED = 1  # the same values in other rows: other samples, or only another layout
    UNKNOWN = 2
    SAME = 3


def match(ours: dict[str, Calls], theirs: dict[str, Calls]) -> Match:
    """Judged at the first layer and at the outermost module, since either may see more."""
    shared = [name for name in ours if name in theirs]
    if not shared:
        return Match.UNKNOWN
    outermost = min(shared, key=lambda name: name.count("."))
    return max(_match_calls(ours[name], theirs[name]) for name in {shared[0], outermost})


def _match_calls(ours: Calls, theirs: Calls) -> Match:
    kinds = {"tokens" in call for call in ours + theirs}
    if len(kinds) > 1:
        return Match.UNKNOWN
    if kinds.pop():
        a, b = ([row for call in calls for row in call["tokens"]] for calls in (ours, theirs))
        return _match_tokens(a, b)
    return _match_floats(ours, theirs)


def _match_tokens(ours: list[list[int]], theirs: list[list[int]]) -> Match:
    """Each run may have more of one token than the other has: its padding."""
    a, b = (Counter(token for row in rows for token in row) for rows in (ours, theirs))
    padding = set()
    for rows, extra in (ours, a - b), (theirs, b - a):
        ends = Counter(token for row in rows for token in (row[0], row[-1]) if len(row) > 1)
        if len(extra) > 1 or extra.keys() - ends.keys():
            return Match.OTHER
        padding |= {*extra} or {token for token, _ in ends.most_common(1)}
    kept = [[tuple(t for t in row if t not in padding) for row in rows] for rows in (ours, theirs)]
    a_rows, b_rows = (Counter(filter(None, rows)) for rows in kept)
    is_packed = a_rows.total() != b_rows.total()
    if (a - b).total() == (b - a).total() == 1:  # one token was swapped for another
        return Match.REARRANGED
    return Match.SAME if is_packed or a_rows == b_rows else Match.REARRANGED


def _match_floats(ours: Calls, theirs: Calls) -> Match:
    """In sorted order, each value must be within one step of bf16 of its counterpart."""
    a, b = _counts(ours), _counts(theirs)
    if a == b:
        one_width = len({call["width"] for call in ours + theirs}) == 1
        checksums = {sum(call["checksum"] for call in calls) for calls in (ours, theirs)}
        return Match.REARRANGED if one_width and len(checksums) > 1 else Match.SAME
    extras = a - b, b - a
    if len(a) > 2 and all(len(extra) < 2 and extra.total() != 1 for extra in extras):  # padding
        return Match.SAME
    top = max(map(abs, a + b))
    for sign in 1, -1:
        levels = range(top + 1, max(top - DEPTH, 0), -1)
        a_above, b_above = (list(accumulate(one[sign * n] for n in levels)) for one in (a, b))
        for above, other in (a_above, b_above), (b_above, a_above):
            if any(map(gt, above, other[1:])):
                return Match.OTHER
    return Match.SAME


def _counts(calls: Calls) -> Counter[int]:
    counts: Counter[int] = Counter()
    for call in calls:
        counts.update(dict(call["counts"]))
    return counts
