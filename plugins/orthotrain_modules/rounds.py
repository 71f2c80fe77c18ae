"""Which combinations to try on a user's model. What it refuses is learnt only by trying."""

import itertools
from collections.abc import Iterator, Sequence

from orthotrain import CheckResult
from orthotrain.gates import Combination, Finding, Planner, Settings
from orthotrain_modules.context import ModuleContext
from orthotrain_modules.switches import AUTOCAST, IN_RANKS


class Rounds(Planner):
    """The combinations to try next, given how the earlier ones came out.

    Each switch goes alone first, and then each pair, since one switch can hide the fault of
    another. Then come enough to cover every triple, and last the largest.
    """

    def __init__(
        self, context: ModuleContext, results: Sequence[CheckResult], findings: Sequence[Finding]
    ) -> None:
        results = [result for result in results if isinstance(result.check, Combination)]
        self.context, self.tried = context, [result.check.settings for result in results]
        inapplicable = [result.check.settings for result in results if result.declined]
        self.switches = [x for x in context.switches if x.setting not in inapplicable]
        axes: dict[str, list[Settings]] = {}
        for switch in self.switches:
            axes.setdefault(switch.name, [{}]).append(switch.setting)
        super().__init__(axes, _runs, enabling=[AUTOCAST], results=results, findings=findings)

    @property
    def largest(self) -> Settings:
        """The largest combination that no result so far rules out."""
        return max(self.growing(), key=len, default={})

    def next_round(self) -> list[Settings]:
        for plan in self._pairs, self._covers, lambda: [self.largest]:
            if new := [one for one in plan() if one and one not in self.tried]:
                return new
        return []

    def _pairs(self) -> Iterator[Settings]:
        enabling = {AUTOCAST, *self.context.user_switches}
        for a, b in itertools.combinations(self.switches, 2):
            if a.name == b.name or any(x.slow or x.isolated for x in (a, b)):
                continue
            passed = [x.name for x in (a, b) if x.setting in self.passed]
            if len(passed) == 2:  # in a larger combination, a third switch may undo one of them
                wanted = AUTOCAST not in passed
            else:  # a switch that was refused alone may run with the other, such as autocast
                refused = any(x.setting in self.refused for x in (a, b))
                wanted = refused and not enabling.isdisjoint(passed)
            if wanted:
                yield a.setting | b.setting

    def _covers(self) -> list[Settings]:
        """Cover the switches, and do so separately in fp32, since small faults show only there."""
        level, limit = self.context.level, self.context.gate.max_combinations
        slow = [x.setting for x in self.switches if x.slow or x.isolated]
        dtypes = self.axes.get(AUTOCAST, [])
        # A fault that needs fp16 rather than bf16 and also two other switches is rare, so below
        # level full fp16 is covered only in pairs.
        rare = [] if level == "full" else [x for x in dtypes if x in self.passed][1:]
        if level != "brief" and not self.add_product(limit // 4, without=slow):
            self.add_product(limit, without=slow + dtypes)
        for left_out in slow + dtypes, slow + rare, dtypes:
            self.add_cover(2 if level == "brief" else 3, without=left_out)
        self.add_cover(2)
        return self.planned


def _runs(settings: Settings) -> bool:
    return not settings.keys() >= IN_RANKS
