"""Picks which combinations to try. An axis is one switch with all of its values."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from orthotrain.gates.engine.settings import Settings, includes

Axis = list[Settings]  # the settings for each value, with the reference's value first
Row = tuple[int, ...]  # the index of a value on each axis, where 0 is the reference's
Cell = tuple[int, int]  # an axis and a value

TRIES = 6  # candidates for each row of a covering array; the one that covers the most is kept


@dataclass(frozen=True)
class Axes:
    values: Mapping[str, Axis]
    allows: Callable[[Settings], bool] = lambda settings: True
    # Axes that other settings may depend on, as a kernel depends on the precision.
    enabling: Collection[str] = ()

    def holding(self, *names: str) -> "Axes":
        """These axes, with the named ones kept at their first value."""
        values = {key: axis[:1] if key in names else axis for key, axis in self.values.items()}
        return dataclasses.replace(self, values=values)

    def product(self, limit: int) -> list[Settings] | None:
        """Every allowed combination, or None if there are more than `limit` of them."""
        count = math.prod(map(len, self.values.values()))
        if count > max(4 * limit, 1):  # too many to be worth asking which are allowed
            return None
        rows = itertools.product(*(range(len(axis)) for axis in self.values.values()))
        allowed = list(filter(self.allows, map(self._settings, rows)))
        return allowed if len(allowed) <= limit else None

    def cover(self, strength: int, given: Iterable[Settings] = ()) -> list[Settings]:
        """A short list of combinations in which every `strength` settings occur together.

        What the `given` combinations already cover is not covered again.
        """
        rows = covering_array(
            [len(axis) for axis in self.values.values()],
            strength,
            functools.cache(lambda row: self.allows(self._settings(row))),
            given=[row for row in map(self._row, given) if row is not None],
            pivots=[i for i, key in enumerate(self.values) if key in self.enabling],
        )
        return [self._settings(row) for row in rows]

    def _settings(self, row: Row) -> Settings:
        values = (axis[index] for axis, index in zip(self.values.values(), row, strict=True))
        return {key: setting for value in values for key, setting in value.items()}

    def _row(self, settings: Settings) -> Row | None:
        """The index of each axis's value in `settings`, or None if these axes can't produce it."""
        row = tuple(
            max(range(len(axis)), key=lambda i: includes(settings, axis[i]) * (1 + len(axis[i])))
            for axis in self.values.values()
        )
        return row if self._settings(row) == settings else None


def distinct(combinations: Iterable[Settings]) -> list[Settings]:
    return list({frozenset(one.items()): one for one in combinations}.values())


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
