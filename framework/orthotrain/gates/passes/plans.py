"""Which combinations of the trainer's switches to try."""

import itertools
from contextlib import suppress

from orthotrain.errors import Declined
from orthotrain.gates.calls.context import PRECISION, chosen_ops
from orthotrain.gates.engine.combinations import distinct
from orthotrain.gates.engine.settings import Settings, without
from orthotrain.gates.passes.axes import TrainerSwitches
from orthotrain.gates.passes.scenarios import DOCUMENTS, DROPOUT, GRAPHS, MICRO_BATCH, SLOW


def combinations(switches: TrainerSwitches) -> tuple[list[Settings], str]:
    """The combinations of the orthogonality layer, and how they were picked."""
    context, values = switches.context, switches.values
    everything = switches.axes()
    fast = everything.holding(*SLOW)
    if context.level == "brief" and context.gate.vary:
        found, method = fast.cover(1), "each setting at least once"
    elif any(values[key][0] for key in SLOW):
        # The named switch is in every row, so covering pairs of the others covers its triples.
        found, method = fast.cover(2), "every pair, with the named slow switch"
    elif (product := fast.product(context.gate.max_combinations)) is not None:
        found, method = product, "the whole product"
    elif about_one_kernel(switches):
        found, method = fast.cover(2), "every pair, with the named implementation"
    else:
        found, method = fast.cover(3), "a covering array of strength 3"
    if fast.values != values:
        found += everything.cover(3, given=found)
        method += ", and strength 3 with the slow switches"
    held = {k: v for key in (MICRO_BATCH, *SLOW) for k, v in values[key][0].items()}
    for one in _as_train_picks(switches, values[DROPOUT][-1] | values[DOCUMENTS][0]):
        options = (one | graphs | held for graphs in reversed(values[GRAPHS]))
        found += itertools.islice(filter(switches.runs, options), 1)
    return distinct(found), method


def default_combinations(switches: TrainerSwitches) -> list[Settings]:
    """What `train` would pick with dropout on, at each precision."""
    found = _as_train_picks(switches, {DROPOUT: 0.2}) or _as_train_picks(switches, {})
    count = 1 if switches.context.level == "brief" else None
    return [without(one, DROPOUT) for one in found[:count]]


def each_implementation(switches: TrainerSwitches, unvaried: str = "") -> list[Settings]:
    """The default combinations, and enough others to meet each implementation."""
    found = default_combinations(switches)
    if switches.context.level == "brief":
        return found
    # Prefer dropout and fp32 where an implementation allows them, since more faults show there.
    for dropout, precision in itertools.product(({DROPOUT: 0.2}, {}), switches.values[PRECISION]):
        axes = switches.axes(switches.ops | {PRECISION: [precision], DROPOUT: [dropout]})
        for one in axes.holding(unvaried).cover(1):
            met = {choice for old in found for choice in chosen_ops(old).items()}
            if chosen_ops(one).items() - met:
                found.append(without(one, DROPOUT))
    return found


def about_one_kernel(switches: TrainerSwitches) -> bool:
    """Whether a named implementation is in every row. If so, covering pairs covers its triples."""
    named = (switches.ops.get(f"ops.{op}", [{}]) for op in switches.context.named)
    return switches.context.level != "full" and any(axis[0] for axis in named)


def _as_train_picks(switches: TrainerSwitches, maths: Settings) -> list[Settings]:
    """The implementations that `train` would pick, at each precision that can run."""
    context, found = switches.context, []
    choices = context.named
    if not context.gate.vary:
        choices = {op.name: op.baseline for op in context.registry.ops.values()} | choices
    for precision in switches.values[PRECISION]:
        for shape in context.models.candidates(maths):
            with suppress(Declined):
                names = switches.bind(choices, shape, precision | maths).names
                picked = {
                    f"ops.{op}": name
                    for op, name in names.items()
                    if {f"ops.{op}": name} in switches.ops.get(f"ops.{op}", ())
                }
                found.append(picked | precision | maths)
                break
    return found
