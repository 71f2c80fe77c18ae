"""Picks which combinations to try. An axis is one switch with all of its values."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from orthotrain.gates.engine.covering import Row, covering_array
from orthotrain.gates.engine.settings import Settings, includes

Axis = list[Settings]  # the settings for each value, with the reference's value first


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
