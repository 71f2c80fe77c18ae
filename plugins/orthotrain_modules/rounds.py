"""Which combinations to try on a user's model."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from orthotrain import CheckResult, GateConfig
from orthotrain.gates import Axes, Axis, Finding, Settings, distinct, includes
from orthotrain_modules.subjects import Switch
from orthotrain_modules.switches import AUTOCAST, IN_RANKS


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
        results: Sequence[CheckResult],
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
