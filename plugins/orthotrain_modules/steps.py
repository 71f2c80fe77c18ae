"""What the gates check on a step that someone else runs, such as another library's trainer."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from orthotrain import CheckResult, GateConfig, GateReport, Measure, UsageError
from orthotrain.gates import (
    Check,
    Combination,
    Comparison,
    Finding,
    Mismatch,
    Note,
    PassSuite,
    Planner,
    Settings,
    describe,
    gate_suite,
    plain_state,
    rewrite_call,
)
from orthotrain_modules.context import ModuleContext
from orthotrain_modules.copies import Refused, SwitchedModel
from orthotrain_modules.subjects import Subject, Switch, refuse_unfit_model


@dataclass(frozen=True, eq=False)
class StepSubject:
    """A training step and the settings that it runs under. Under none, it is the reference."""

    model: nn.Module
    batch: Any
    # Given copies of the model and the batch, and some of the settings, it runs forward and
    # backward. It leaves each weight's gradient in `.grad`, and returns the loss. It raises
    # `Declined` for settings that it can't run together.
    step: Callable[[Any, Any, Settings], Tensor]
    # They are added in this order, and a failure is blamed on the earliest that it can be. Put any
    # that lowers the precision last, since the wider bounds hide small faults.
    settings: Settings
    _: KW_ONLY
    name: str = ""  # for the report; by default, that of the model's class
    not_checked: Mapping[str, str] = field(default_factory=dict)  # each thing, with the reason
    notes: Sequence[str] = ()
    # Checks that need no reference, each with the setting that is blamed if it fails.
    invariants: Sequence[tuple[Settings, Callable[[], Iterable[Measure | Note]]]] = ()
    explain: Callable[[Settings], str | None] = lambda culprit: None  # gives a culprit's cause
    reproduce: Callable[[Settings], str] | None = None  # writes the call that repeats a culprit


class StepContext(ModuleContext):
    """To the oracle, a step is a loss that takes its own backward pass."""

    widens = False  # the step may bring tensors of its own

    def __init__(self, step: StepSubject, gate: GateConfig, seed: int) -> None:
        self.step, self.invariants = step.step, step.invariants
        subject = Subject(
            step.model, step.batch, partial(_loss, self.step, {}), compare_outputs=False
        )
        super().__init__(subject, gate, seed)


def _loss(step: Callable[..., Tensor], settings: Settings, model: Any, batch: Any) -> Any:
    return step(model, batch, settings).detach(), 1


@dataclass(frozen=True)
class StepCombination(Combination):
    """Compares the step under some settings with the step under none."""

    @property
    def topic(self) -> str:
        return describe(self.settings) if len(self.settings) < 2 else "combinations"

    def comparisons(self, context: StepContext) -> Iterator[Comparison]:
        # A pass looks for autocast inside forward only if a switch may have changed the model.
        switches = [Switch("settings", model=lambda model: None)] if self.settings else []
        loss = partial(_loss, context.step, self.settings)
        for conditions in context.conditions_for({}):
            blueprint = context.blueprint(conditions, switches)
            try:
                got = SwitchedModel(dataclasses.replace(blueprint, loss=loss, buffers=False)).run()
            except Refused as refusal:
                raise Mismatch(str(refusal).removeprefix("it ")) from refusal
            found = context.oracle(conditions).judge(got)
            yield dataclasses.replace(found, measures=conditions.label(found.measures))


@dataclass(frozen=True)
class StepInvariant(Check):
    layer = "invariants"

    @property
    def topic(self) -> str:
        return describe(self.settings)

    def measure(self, context: StepContext) -> Iterable[Measure | Note]:
        return next(check for one, check in context.invariants if one == self.settings)()


class StepSuite(PassSuite):
    method = "each setting alone, and then those that pass, added one by one"
    plans_from_results = True

    def __init__(
        self,
        subject: StepSubject,
        gate: GateConfig,
        seed: int,
        reproduce: Callable[[Settings], str],
    ) -> None:
        for name in ("op", "case", "layer", "interpreter", "workers", "only"):
            if getattr(gate, name):
                raise UsageError(f"gate.{name} means nothing for a step. Leave it out.")
        self.own = [one for one, _ in subject.invariants]
        self.known = [*subject.settings, *(key for one in self.own for key in one)]
        self.names = names = self.known if gate.switches is None else gate.switches
        for name in (name for name in names if name not in self.known):
            known = ", ".join(self.known) or "none"
            raise UsageError(f"{name} is not among the settings of this step, which are: {known}.")
        refuse_unfit_model(subject.model)
        self.subject, self.reproduce = subject, reproduce
        self.axes = {key: [{}, {key: x}] for key, x in subject.settings.items() if key in names}
        self.context = context = StepContext(subject, gate, seed)
        with plain_state(context.device):
            context.sound_oracle()
        own = [StepInvariant(one) for one in self.own if set(one) <= set(names)]
        singles = [StepCombination(x[1]) for x in self.axes.values()]
        self.checks = [*singles, *own] or [StepCombination({})]

    @property
    def gated(self) -> str:
        return self.subject.name or type(self.subject.model).__name__

    def further_checks(self, results: list[CheckResult], findings: list[Finding]) -> list[Check]:
        tried = [result.check.settings for result in results]
        planned = Planner(self.axes, findings=findings).growing()
        return [StepCombination(one) for one in planned if one not in tried]

    def simpler(self, settings: Settings) -> Iterable[Settings]:
        return () if settings in self.own else super().simpler(settings)

    def finding(self, failure: CheckResult) -> Finding:
        culprit, own = failure.check.settings, self.subject.reproduce
        command = own(culprit) if own else self.reproduce({"switches": list(culprit)})
        return Finding(culprit, failure, command, cause=self.subject.explain(culprit))

    def not_checked(self) -> dict[str, str]:
        left_out = [name for name in self.known if name not in self.names]
        return dict.fromkeys(left_out, "switches= leaves it out") | dict(self.subject.not_checked)

    def notes(self) -> list[Note]:
        return [Note(note) for note in self.subject.notes]


def gate_step(
    subject: StepSubject,
    *,
    seed: int = 0,
    gate: GateConfig | None = None,
    folder: Path | str | None = None,
    **settings: Any,
) -> GateReport:
    """Check that a step gives the same loss and gradients under its settings as under none.

    Further keywords are settings under `gate`, such as `switches=["bf16"]`.
    """
    arguments: Settings = {"subject": subject, "seed": seed or None, "gate": gate, **settings}
    reproduce = rewrite_call(sys._getframe(1), "gate_step", arguments)
    gate = (gate or GateConfig()).changed(settings)
    return gate_suite(StepSuite(subject, gate, seed, reproduce), folder)
