"""Picks the combinations to try, out of all that the axes allow."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

from orthotrain.errors import Declined
from orthotrain.gates.axes import Axis, Space
from orthotrain.gates.covering import Row, covering_array
from orthotrain.gates.settings import (
    DROPOUT,
    GRAPHS,
    MICRO_BATCH,
    PRECISION,
    SLOW,
    Settings,
    chosen_ops,
    without,
)


def combinations(space: Space) -> tuple[list[Settings], str]:
    """The combinations of layer 3, and how they were picked."""
    session = space.session
    fast = {key: axis[:1] if key in SLOW else axis for key, axis in space.axes.items()}
    count = math.prod(map(len, fast.values()))
    limit = session.gate.max_combinations
    rows = _product(space, fast) if count <= 4 * limit or count == 1 else None
    if space.brief and session.gate.vary:
        rows, method = _cover(space, fast, 1), "each setting at least once"
    elif any(fast[key][0] for key in SLOW):  # every row is slow, and has one of three already
        rows, method = _cover(space, fast, 2), "every pair, with the named slow switch"
    elif rows is not None and len(rows) <= limit:
        method = "the whole product"
    else:
        rows, method = _cover(space, fast, 3), "a covering array of strength 3"
    if fast != space.axes:
        rows += _cover(space, space.axes, 3, given=rows)
        method += ", and strength 3 with the slow switches"
    found = [_merged(space.axes, row) for row in rows]
    held = {k: v for key in (MICRO_BATCH, *SLOW) for k, v in space.axes[key][0].items()}
    for one in _fastest(space, space.axes[DROPOUT][-1]):
        options = (one | graphs | held for graphs in reversed(space.axes[GRAPHS]))
        found += itertools.islice(filter(space.runs, options), 1)
    return _distinct(found), method


def usual(space: Space) -> list[Settings]:
    """What `train` would pick with dropout on, at each precision."""
    found = _fastest(space, {DROPOUT: 0.2}) or _fastest(space, {})
    return [without(one, DROPOUT) for one in found[: 1 if space.brief else None]]


def subjects(space: Space, unvaried: str = "") -> list[Settings]:
    """The usual combinations, and enough others to meet each implementation."""
    found = usual(space)
    ops = {key: axis[:1] if key == unvaried else axis for key, axis in space.ops.items()}
    # With dropout and in fp32 where an implementation allows it, since more shows there.
    for dropout, precision in itertools.product(({DROPOUT: 0.2}, {}), space.axes[PRECISION]):
        axes = ops | {PRECISION: [precision], DROPOUT: [dropout]}
        for row in () if space.brief else _cover(space, axes, 1):
            one, met = _merged(axes, row), {x for old in found for x in chosen_ops(old).items()}
            if chosen_ops(one).items() - met:
                found.append(without(one, DROPOUT))
    return found


def _fastest(space: Space, dropout: Settings) -> list[Settings]:
    """What `train` would pick, at each precision that it can."""
    session, found = space.session, []
    choices = session.named
    if not session.gate.vary:
        choices = {op.name: op.baseline for op in session.registry.ops.values()} | choices
    for precision in space.axes[PRECISION]:
        for shape in session.shapes(dropout):
            with suppress(Declined):
                names = space.bind(choices, shape, precision).names
                picked = {
                    f"ops.{op}": name
                    for op, name in names.items()
                    if {f"ops.{op}": name} in space.ops.get(f"ops.{op}", ())
                }
                found.append(picked | precision | dropout)
                break
    return found


def _product(space: Space, axes: dict[str, Axis]) -> list[Row]:
    rows = itertools.product(*(range(len(axis)) for axis in axes.values()))
    return [row for row in rows if space.allows(_merged(axes, row))]


def _cover(
    space: Space, axes: dict[str, Axis], strength: int, given: Sequence[Row] = ()
) -> list[Row]:
    allowed = functools.cache(lambda row: space.allows(_merged(axes, row)))
    pivots = [i for i, key in enumerate(axes) if key in (PRECISION, DROPOUT)]
    sizes = [len(axis) for axis in axes.values()]
    return covering_array(sizes, strength, allowed, given=given, pivots=pivots)


def _merged(axes: dict[str, Axis], row: Row) -> Settings:
    values = (axis[index] for axis, index in zip(axes.values(), row, strict=True))
    return {key: setting for value in values for key, setting in value.items()}


def _distinct(combinations: Iterable[Settings]) -> list[Settings]:
    return list({frozenset(one.items()): one for one in combinations}.values())
