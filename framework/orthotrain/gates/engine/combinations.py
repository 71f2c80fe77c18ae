"""Picks which combinations to try. An axis is one switch with all of its values."""

import functools
import itertools
import math
import operator
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from orthotrain.gates.engine.checks import Result
from orthotrain.gates.engine.culprits import Finding
from orthotrain.gates.engine.settings import Settings, includes

Axis = list[Settings]  # the settings for each value, with the reference's value first
Row = tuple[int, ...]  # the index of a value on each axis, where 0 is the reference's
Cell = tuple[int, int]  # an axis and a value

TRIES = 6  # candidates for each row of a covering array; the one that covers the most is kept


class Planner:
    """Collects the combinations to try in `planned`. Each addition fills what is still uncovered.

    Given the `results` and `findings` of earlier checks, it counts what has passed as covered, and
    avoids what has failed or was refused. A `without` lists values to keep out of one addition.
    """

    def __init__(
        self,
        axes: Mapping[str, Axis],
        runs: Callable[[Settings], bool] = lambda settings: True,
        *,
        enabling: Collection[str] = (),  # axes that others may need, as a kernel needs a precision
        results: Sequence[Result] = (),
        findings: Sequence[Finding] = (),
    ) -> None:
        self.axes, self.runs, self.enabling, self.findings = axes, runs, enabling, findings
        self.passed = [x.check.settings for x in results if x.status == "passed"]
        self.refused = [x.check.settings for x in results if x.status == "skipped"]
        self.planned: list[Settings] = []
        self._covered = [{}, *self.passed] if results else []

    def allows(self, settings: Settings) -> bool:
        """Whether the settings hold no culprit, and nothing refused without what lets it run."""
        if any(finding.explains(settings) for finding in self.findings):
            return False
        working = [one for one in self.passed if includes(settings, one)]
        refused = (one for one in self.refused if includes(settings, one))
        return all(any(includes(x, one) for x in working) for one in refused) and self.runs(
            settings
        )

    def add_product(self, limit: int, without: Collection[Settings] = ()) -> bool:
        """Add every allowed combination, unless there are more than `limit`. Says if it did."""
        axes = self._axes(without)
        if math.prod(map(len, axes)) > max(4 * limit, 1):  # too many to be worth asking about
            return False
        allowed = list(filter(self.allows, map(_merged, itertools.product(*axes))))
        self.planned += allowed if len(allowed) <= limit else []
        return 0 < len(allowed) <= limit

    def add_cover(self, strength: int, without: Collection[Settings] = ()) -> None:
        """Add a few combinations, so that every `strength` settings occur together."""
        axes = self._axes(without)

        def settings(row: Row) -> Settings:
            return _merged(map(operator.getitem, axes, row))

        given = ((one, _nearest_row(axes, one)) for one in (*self._covered, *self.planned))
        rows = _covering_array(
            [len(axis) for axis in axes],
            strength,
            functools.cache(lambda row: self.allows(settings(row))),
            given=[row for one, row in given if settings(row) == one],
            pivots=[i for i, key in enumerate(self.axes) if key in self.enabling],
        )
        self.planned += map(settings, rows)

    def growing(self) -> Iterator[Settings]:
        """Ever larger combinations, each with the first value of one more axis that it allows."""
        chosen: dict[str, Settings] = {}
        for key, axis in 2 * [*self.axes.items()]:  # twice, since one may need a later one to run
            options = (x for x in axis[1:] if self.allows(_merged(chosen.values()) | x))
            if key not in chosen and (value := next(options, None)):
                chosen[key] = value
                yield _merged(chosen.get(key, {}) for key in self.axes)

    def _axes(self, without: Collection[Settings]) -> list[Axis]:
        return [[x[0], *(one for one in x[1:] if one not in without)] for x in self.axes.values()]


def _merged(values: Iterable[Settings]) -> Settings:
    return {key: setting for value in values for key, setting in value.items()}


def _nearest_row(axes: list[Axis], settings: Settings) -> Row:
    return tuple(
        max(range(len(axis)), key=lambda i: includes(settings, axis[i]) * (1 + len(axis[i])))
        for axis in axes
    )


def distinct(combinations: Iterable[Settings]) -> list[Settings]:
    return list({frozenset(one.items()): one for one in combinations}.values())


def _covering_array(
    sizes: Sequence[int],
    strength: int,
    allowed: Callable[[Row], bool],
    given: Iterable[Row],
    pivots: Sequence[int],
) -> list[Row]:
    """Find allowed rows in which every combination of values on any `strength` axes occurs.

    Combinations that occur in the `given` rows count as covered. To find a row for a combination,
    the search starts with 0 on all other axes, except that it tries every value of the `pivots`. If
    none of those rows is allowed, that combination stays uncovered. The result is deterministic.
    """
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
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
