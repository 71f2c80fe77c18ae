"""What the gates check on a step that someone else runs, such as another library's trainer."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from orthotrain import CheckResult, Config, Declined, GateConfig, GateReport, UsageError
from orthotrain.gates import (
    Check,
    Combination,
    Comparison,
    Context,
    Finding,
    Mismatch,
    Note,
    Perform,
    Settings,
    Suite,
    add_noise,
    describe,
    gate_suite,
    is_gradient,
    plain_state,
    rewrite_call,
    shrink,
    without,
)
from orthotrain_modules.copies import Blueprint, Refused, SwitchedModel
from orthotrain_modules.rounding import RoundingOracle
from orthotrain_modules.subjects import Switch, copy_of, refuse_unfit_model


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
    explain: Callable[[Settings], str | None] = lambda culprit: None  # gives a culprit's cause
    reproduce: Callable[[Settings], str] | None = None  # writes the call that repeats a culprit


class StepContext(Context):
    def __init__(
        self, subject: StepSubject, gate: GateConfig, seed: int, folder: Path | None
    ) -> None:
        super().__init__(gate, next(subject.model.parameters()).device, folder)
        self.subject, self.seed = subject, seed

    def blueprint(self, settings: Settings, *, noisy: bool) -> Blueprint:
        subject = self.subject

        def loss(model: nn.Module, batch: Any) -> tuple[Tensor, int]:
            return subject.step(model, batch, settings).detach(), 1

        # A pass looks for autocast inside forward only if a switch may have changed the model.
        switches = [Switch("settings", model=lambda model: None)] if settings else []
        model = self._noisy_model if noisy else subject.model
        return Blueprint(
            model, subject.batch, loss, self.seed, self.device, switches, given=subject.model
        )

    def oracle(self, *, noisy: bool) -> RoundingOracle:
        return self.cache.get(noisy, lambda: RoundingOracle(self.blueprint({}, noisy=noisy)))

    @cached_property
    def _noisy_model(self) -> nn.Module:
        model = copy_of(self.subject.model)
        add_noise(model, self.seed)
        return model


@dataclass(frozen=True)
class StepCombination(Combination):
    """Compares the step under some settings with the step under none."""

    @property
    def topic(self) -> str:
        return describe(self.settings) if len(self.settings) < 2 else "combinations"

    def comparisons(self, context: StepContext) -> Iterator[Comparison]:
        for noisy in False, True:
            oracle, comparison = context.oracle(noisy=noisy), Comparison()
            if not oracle.is_finite:  # the noise has broken the model
                continue
            try:
                got = SwitchedModel(context.blueprint(self.settings, noisy=noisy)).run()
            except Refused as refusal:
                raise Mismatch(str(refusal).removeprefix("it ")) from refusal
            comparison.measures = [
                dataclasses.replace(x, what=x.what + " (noisy weights)" * (noisy and not x.holds))
                for x in comparison.judge(got, oracle)
            ]
            yield comparison


class StepSuite(Suite):
    context: StepContext
    method = "each setting alone, and then those that pass, added one by one"
    plans_from_results = True

    def __init__(
        self,
        subject: StepSubject,
        gate: GateConfig,
        *,
        seed: int,
        reproduce: Callable[[Settings], str],
    ) -> None:
        for name in ("op", "case", "layer", "interpreter", "workers", "only"):
            if getattr(gate, name):
                raise UsageError(f"gate.{name} means nothing for a step. Leave it out.")
        names = list(subject.settings) if gate.switches is None else gate.switches
        for name in (name for name in names if name not in subject.settings):
            known = ", ".join(subject.settings) or "none"
            raise UsageError(f"{name} is not among the settings of this step, which are: {known}.")
        refuse_unfit_model(subject.model)
        self.subject, self.reproduce = subject, reproduce
        self.settings = {key: x for key, x in subject.settings.items() if key in names}
        self.context = StepContext(subject, gate, seed, None)
        self._refuse_unsound_reference()
        singles = [{key: value} for key, value in self.settings.items()]
        self.checks = [StepCombination(one) for one in singles or [{}]]

    @property
    def gated(self) -> str:
        return self.subject.name or type(self.subject.model).__name__

    def further_checks(self, results: list[CheckResult], findings: list[Finding]) -> list[Check]:
        rest = without(self.settings, *(key for x in findings for key in [*x.culprit][-1:]))
        tried = [result.check.settings for result in results]
        planned = [without(rest, *list(rest)[count:]) for count in range(2, len(rest) + 1)]
        return [StepCombination(one) for one in planned if one not in tried]

    def blame(self, failure: CheckResult, results: list[CheckResult], perform: Perform) -> Finding:
        known = {result.check.name: result for result in results}
        example = shrink(
            failure,
            lambda check: known.get(check.name) or perform(check),
            lambda settings: (without(settings, key) for key in reversed(settings)),
        )
        culprit, own = example.check.settings, self.subject.reproduce
        command = own(culprit) if own else self.reproduce({"switches": list(culprit)})
        return Finding(culprit, example, command)

    def diagnose(self, finding: Finding, perform: Perform) -> None:
        finding.cause = self.subject.explain(finding.culprit)

    def not_checked(self) -> dict[str, str]:
        left_out = without(self.subject.settings, *self.settings)
        return dict.fromkeys(left_out, "switches= leaves it out") | dict(self.subject.not_checked)

    def notes(self) -> list[Note]:
        return [Note(note) for note in self.subject.notes]

    def _refuse_unsound_reference(self) -> None:
        with plain_state(self.context.device):
            try:
                oracle = self.context.oracle(noisy=False)
            except Declined as error:
                raise UsageError(f"With no setting on, the step can't be run: {error}") from error
        if not oracle.is_finite:
            raise UsageError("With no setting on, the loss or a gradient is not finite.")
        if not any(size for name, size in oracle.sizes.items() if is_gradient(name)):
            raise UsageError("With no setting on, every gradient is zero: nothing can be checked.")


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
    suite = StepSuite(subject, gate, seed=Config(seed=seed).seed, reproduce=reproduce)
    return gate_suite(suite, folder)
