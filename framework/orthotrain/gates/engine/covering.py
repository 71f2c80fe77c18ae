"""Covering arrays: short tables in which any few columns show every combination of values."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence

Row = tuple[int, ...]  # the index of a value on each axis, where 0 is the reference's
Cell = tuple[int, int]  # an axis and a value

TRIES = 6  # candidates for each row; the one that covers the most is kept


def covering_array(
    sizes: Sequence[int],
    strength: int,
    allowed: Callable[[Row], bool] = lambda row: True,
    *,
    given: Iterable[Row] = (),
    pivots: Sequence[int] = (),
) -> list[Row]:
    """Find allowed rows in which every combination of values on any `strength` axes occurs.

    Combinations that occur in the `given` rows count as covered. To find a row for a combination,
    the search starts with 0 on all other axes, except that it tries every value of the `pivots`. If
    none of those rows is allowed, that combination stays uncovered. The result is deterministic.
    """
    axes = [axis for axis, size in enumerate(sizes) if size > 1] or [0]
    groups = list(itertools.combinations(axes, min(strength, len(axes))))
    touching = {axis: [group for group in groups if axis in group] for axis in axes}
    missing = {
        tuple(zip(group, values, strict=True))
        for group in groups
        for values in itertools.product(*(range(sizes[axis]) for axis in group))
    }
    shuffler = random.Random(0)

    def held(row: Row, among: list[tuple[int, ...]]) -> set[tuple[Cell, ...]]:
        return missing.intersection(tuple((axis, row[axis]) for axis in group) for group in among)

    def improved(row: Row, free: list[int]) -> Row:
        for axis in 2 * shuffler.sample(free, len(free)):
            options = [(*row[:axis], value, *row[axis + 1 :]) for value in range(sizes[axis])]
            options.sort(key=lambda option: -len(held(option, touching[axis])))
            row = next(filter(allowed, options))
        return row

    for row in given:
        missing -= held(row, groups)
    rows = []
    for choice in sorted(missing, reverse=True):
        if choice not in missing:
            continue
        fixed = dict(choice)
        ranges = [
            [fixed[axis]] if axis in fixed else range(size if axis in pivots else 1)
            for axis, size in enumerate(sizes)
        ]
        if start := next(filter(allowed, itertools.product(*ranges)), None):
            tries = [improved(start, [x for x in axes if x not in fixed]) for _ in range(TRIES)]
            rows.append(max(tries, key=lambda row: len(held(row, groups))))
            missing -= held(rows[-1], groups)
    return rows
