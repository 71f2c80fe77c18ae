"""Which combinations to try.

The trainer's switches say beforehand what they can run with, so their combinations are all planned
at the start. What a user's model refuses is learnt only by trying, so `Rounds` plans as it goes.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from orthotrain.errors import Declined
from orthotrain.gates.calls.context import PRECISION, chosen_ops
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.checks import Result
from orthotrain.gates.engine.combinations import Axes, Axis, distinct
from orthotrain.gates.engine.culprits import Finding
from orthotrain.gates.engine.settings import Settings, includes, without
from orthotrain.gates.passes.axes import TrainerSwitches
from orthotrain.gates.passes.scenarios import DOCUMENTS, DROPOUT, GRAPHS, MICRO_BATCH, SLOW
from orthotrain.gates.passes.subjects import Switch
from orthotrain.gates.passes.switches import AUTOCAST, IN_RANKS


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


class Rounds:
    """The combinations to try next on a user's model, given how the earlier ones came out.

    Each switch goes alone first, and then each pair, since one switch can hide the fault of
    another. Larger combinations leave out whatever has failed or was refused, since it would make
    them fail or be refused too.
    """

    def __init__(
        self,
        switches: Sequence[Switch],
        gate: GateConfig,
        results: Sequence[Result],
        findings: Sequence[Finding],
    ) -> None:
        self.gate, self.findings = gate, findings
        self.tried = [result.check.settings for result in results]
        self.passed = [x.check.settings for x in results if x.status == "passed"]
        self.refused = [x.check.settings for x in results if x.status == "skipped"]
        inapplicable = [x.check.settings for x in results if x.declined]
        self.switches = [x for x in switches if x.setting not in inapplicable]

    def next_round(self, user_switches: Collection[str]) -> list[Settings]:
        """The next combinations to try. `user_switches` names those that the user wrote."""
        for plan in self._pairs(user_switches), self._covers(), iter([self.largest()]):
            if new := [one for one in distinct(plan) if one and one not in self.tried]:
                return new
        return []

    def largest(self) -> Settings:
        """The largest combination that no result so far rules out, preferring earlier values."""
        settings: Settings = {}
        for switch in 2 * self.switches:  # twice, since a switch may need a later one to run
            if switch.name not in settings and self._allows(settings | switch.setting):
                settings |= switch.setting
        return {x.name: settings[x.name] for x in self.switches if x.name in settings}

    def _pairs(self, user_switches: Collection[str]) -> Iterator[Settings]:
        for a, b in itertools.combinations(self.switches, 2):
            if a.name == b.name or any(x.slow or x.isolated for x in (a, b)):
                continue
            passed = [x for x in (a, b) if x.setting in self.passed]
            if len(passed) == 2:  # in a larger combination, a third switch may undo one of them
                wanted = AUTOCAST not in (a.name, b.name)
            else:  # a switch that was refused alone may run with the other, such as autocast
                enables = any(x.name == AUTOCAST or x.name in user_switches for x in passed)
                wanted = enables and any(x.setting in self.refused for x in (a, b))
            if wanted:
                yield a.setting | b.setting

    def _covers(self) -> Iterator[Settings]:
        """Cover the switches, and do so separately in fp32, since small faults show only there."""
        level, limit = self.gate.level, self.gate.max_combinations
        strength = 2 if level == "brief" else 3
        quick = [x for x in self.switches if not (x.slow or x.isolated)]
        everything, fast = self._axes(self.switches), self._axes(quick)
        # A fault that needs fp16 rather than bf16 and also two other switches is rare, so below
        # level full fp16 is covered only in pairs.
        dtypes = [x for x in quick if x.name == AUTOCAST and x.setting in self.passed]
        one_dtype = self._axes([x for x in quick if x not in dtypes[1:] or level == "full"])
        found: list[Settings] = []
        if level != "brief":
            found += fast.product(limit // 4) or fast.holding(AUTOCAST).product(limit) or []
        for axes, how_many in (
            (fast.holding(AUTOCAST), strength),
            (one_dtype, strength),
            (everything.holding(AUTOCAST), strength),
            (everything, 2),
        ):
            found += axes.cover(how_many, given=[{}, *self.passed, *found])
        yield from found

    def _axes(self, switches: Sequence[Switch]) -> Axes:
        values: dict[str, Axis] = {AUTOCAST: [{}]} if not switches else {}
        for switch in switches:
            values.setdefault(switch.name, [{}]).append(switch.setting)
        return Axes(values, self._allows, enabling=[AUTOCAST])

    def _allows(self, settings: Settings) -> bool:
        """Whether the settings are worth trying.

        They aren't if they include a culprit, or a refused switch without whatever lets it run.
        """
        if settings.keys() >= IN_RANKS or any(x.explains(settings) for x in self.findings):
            return False
        working = [one for one in self.passed if includes(settings, one)]
        return all(
            any(includes(one, refused) for one in working)
            for refused in self.refused
            if includes(settings, refused)
        )
