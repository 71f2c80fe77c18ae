"""The suite of checks for a user's model, and how their failures are explained."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from orthotrain.errors import UsageError
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.checks import Check, Note, Omitted, Perform, Result
from orthotrain.gates.engine.culprits import Departure, Finding, shrink
from orthotrain.gates.engine.settings import Settings, describe, includes, without
from orthotrain.gates.engine.state import plain_state
from orthotrain.gates.engine.suite import Suite
from orthotrain.gates.subjects.module.causes import known_cause
from orthotrain.gates.subjects.module.checks import (
    BackwardMatchesForward,
    Combination,
    FirstDeparture,
)
from orthotrain.gates.subjects.module.comparing import REDREW, WEAKER_CHECK
from orthotrain.gates.subjects.module.compiling import COMPILED
from orthotrain.gates.subjects.module.context import ModuleContext
from orthotrain.gates.subjects.module.planning import Planner
from orthotrain.gates.subjects.module.selecting import Selection
from orthotrain.gates.subjects.module.subject import Subject
from orthotrain.gates.subjects.module.switches import COMPILE, DDP
from orthotrain.gates.subjects.module.tracing import departure_of
from orthotrain.gates.subjects.module.vetting import adapted, inapplicable, vetted_reference
from orthotrain.registry import Registry

AS_GIVEN = {"model": "as given"}  # the culprit when the model fails with no switch on
IN_EVAL = Note("The model is in eval mode, so it was gated with its dropout off.")
UNCOMPILED = Note(
    "The gates' copies of a module lose its .compile(), so it was gated uncompiled. To gate it "
    "compiled, name the switch compile."
)


class ModuleSuite(Suite):
    context: ModuleContext

    def __init__(
        self,
        subject: Subject,
        gate: GateConfig,
        registry: Registry,
        *,
        seed: int,
        folder: Path | None,
        reproduce: Callable[[Settings], str],
    ) -> None:
        """`reproduce` writes this run's command or call, with some `gate` settings changed."""
        self.subject, self.reproduce = adapted(subject, gate, registry), reproduce
        self.selection = selection = Selection(self.subject, gate, registry)
        self.context = ModuleContext(self.subject, selection.switches, gate, seed, folder)
        with plain_state(self.context.device):
            self.reference = vetted_reference(self.context)
            selection.leave_out(inapplicable(self.context, selection.built_in))

        self.checks = []
        is_hand_written = (
            self.reference.truth.functions - {COMPILED} or self.reference.reader.redrew
        )
        if is_hand_written and gate.layer in (None, "invariants") and not selection.only_one:
            self.checks.append(BackwardMatchesForward({}))
        if gate.layer in (None, "orthogonality"):
            singles = [switch.setting for switch in selection.switches]
            self.checks += map(self._check, [selection.only] if selection.only_one else singles)
            self.checks += (Omitted({}, f"orthogonality/{x}", why) for x, why in selection.omitted)
        if not self.checks:
            raise UsageError(f"gate.layer={gate.layer} selects no check on this subject.")
        group = "pair" if gate.level == "brief" else "triple"
        self.method = f"each switch alone, then every {group} of those that pass"
        if selection.only_one:
            self.method = "the one that was named"

    def further_checks(self, results: list[Result], findings: list[Finding]) -> list[Check]:
        planner = self._planner(results, findings)
        if self.selection.only_one or not planner.tried:
            return []
        return [self._check(one) for one in planner.next_round(self.selection.user_switches)]

    def blame(self, failure: Result, results: list[Result], perform: Perform) -> Finding:
        # A reference whose backward draws other masks makes any switch look wrong.
        if isinstance(failure.check, BackwardMatchesForward) or self.reference.reader.redrew:
            return Finding(dict(AS_GIVEN), failure, self.reproduce({"layer": "invariants"}))
        failure = shrink(failure, perform, self._simpler)
        settings = failure.check.settings
        command = self.reproduce({"only": describe(settings) if settings else "none"})
        return Finding(settings or dict(AS_GIVEN), failure, command)

    def diagnose(self, finding: Finding, perform: Perform) -> None:
        example, worst = finding.example, finding.example.worst
        # Hooks would change what is compiled, and each rank sees only its own samples.
        opaque = example.check.settings.keys() & {COMPILE, DDP} or WEAKER_CHECK in example.notes
        redrew = False
        if worst and not opaque and isinstance(example.check, Combination):
            trace = perform(FirstDeparture(example.check.settings))
            finding.departure = next((x for x in trace.measures if isinstance(x, Departure)), None)
            redrew = REDREW in trace.notes
        if worst and not (finding.departure or worst.holds):
            finding.departure = departure_of(worst, self.subject.model)
        own = self.subject.explain and self.subject.explain(finding.culprit)
        finding.cause = own or known_cause(finding, self.reference, redrew=redrew)

    def advise(self, results: list[Result], findings: list[Finding]) -> str:
        planner = self._planner(results, findings)
        safe = planner.largest()
        unchecked = self.selection.only_one or (safe and safe not in planner.passed)
        if unchecked or any(finding.culprit == AS_GIVEN for finding in findings):
            return ""
        if self.subject.advise:
            return self.subject.advise(safe, [finding.culprit for finding in findings])
        return f"The largest combination that passed: {describe(safe)}" if findings and safe else ""

    def notes(self) -> list[Note]:
        modules = list(self.subject.model.modules())
        holds = {
            IN_EVAL: not any(module.training for module in modules),
            UNCOMPILED: any(module._compiled_call_impl for module in modules),
        }
        return [note for note, applies in holds.items() if applies]

    def named(self) -> dict[str, Callable[[Settings], bool]]:
        """What must be checked: each of the user's switches, and one value of each named axis."""
        selection = self.selection
        named: dict[str, Callable[[Settings], bool]] = {}
        for switch in () if selection.only_one else selection.switches:
            if switch.name in selection.user_switches:
                named[str(switch)] = partial(includes, part=switch.setting)
            elif switch.name in selection.named:
                named[switch.name] = partial(_varies, switch.name)
        return named

    def _check(self, settings: Settings) -> Combination:
        ordered = {x.name: settings[x.name] for x in self.context.switches if x.name in settings}
        return Combination(ordered, tuple(self.selection.user_switches))

    def _planner(self, results: list[Result], findings: list[Finding]) -> Planner:
        tried = [result for result in results if isinstance(result.check, Combination)]
        return Planner(self.selection.switches, self.context.gate, tried, findings)

    def _simpler(self, settings: Settings) -> Iterator[Settings]:
        """Each way to drop a switch, the slow ones first."""
        switches = self.context.switches_in(settings)
        for switch in sorted(switches, key=lambda x: not (x.slow or x.isolated)):
            yield without(settings, switch.name)


def _varies(name: str, settings: Settings) -> bool:
    return name in settings
