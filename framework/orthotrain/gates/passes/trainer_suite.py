"""What `orthotrain gate` checks with no subject: the installed ops, alone and in the model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch

from orthotrain.config import DataConfig, ModelConfig
from orthotrain.config.fields import no_effect
from orthotrain.errors import Declined
from orthotrain.gates.calls.conformance import Conformance
from orthotrain.gates.calls.context import PRECISION, chosen_ops, dtype_of
from orthotrain.gates.calls.suite import OpSuite, first_dropout_case
from orthotrain.gates.config import LAYERS
from orthotrain.gates.engine.bounds import Observation, is_gradient
from orthotrain.gates.engine.checks import Check, Mismatch, Omitted, Perform, Result
from orthotrain.gates.engine.culprits import Departure, Finding
from orthotrain.gates.engine.settings import Settings, without
from orthotrain.gates.engine.state import plain_state
from orthotrain.gates.passes.float64 import (
    first_wrong_call,
    has_own_masks,
    model_traits,
    own_mask_ops,
    shared_target,
    under_own_masks,
)
from orthotrain.gates.passes.invariants import CAUSALITY, COUNTS, Invariant, planned_invariants
from orthotrain.gates.passes.oracles import Combination, Comparison, PassSuite, all_hold
from orthotrain.gates.passes.plans import (
    TrainerSwitches,
    combinations,
    each_implementation,
    refuse_unless_trainable,
)
from orthotrain.gates.passes.scenarios import (
    ATTENTION_DROPOUT,
    DROPOUT,
    GRAPHS,
    MATHS,
    PROCESSES,
    SLOW,
    STEPS,
    STRATEGY,
    Scenario,
    SmallRun,
    TrainerCheck,
    TrainerContext,
)
from orthotrain.measures import Measure
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.registry import Ops
from orthotrain.system.world import run_ranks


@dataclass(frozen=True)
class Orthogonality(TrainerCheck, Combination):
    """A combination of the trainer's switches, against the references in float64."""

    @property
    def family(self) -> str:
        # A slow check can go to any worker, since working out the reference is cheap next to it.
        if self.settings.keys() & SLOW:
            return self.name
        maths = (self.settings.get(key) for key in (PRECISION, *MATHS))
        return "/".join(map(str, (self.layer, *maths)))

    def comparisons(self, context: TrainerContext) -> Iterator[Comparison]:
        settings, dtype = self.settings, dtype_of(self.settings)
        if self.traced:
            departure = first_wrong_call(context, settings)
            yield Comparison([departure] if departure else [])
            return
        scenario, steps = context.scenario(settings), STEPS if GRAPHS in settings else STEPS[:2]
        if has_own_masks(context, scenario, settings):
            passes = list(under_own_masks(context, scenario, settings, steps))
        else:
            targets = [shared_target(context, scenario, dtype, step) for step in steps]
            scale = context.loss_scale(scenario, dtype)
            observe = partial(self._observe, context, scenario, steps, scale)
            if PROCESSES in settings:
                seen = run_ranks(observe, settings[PROCESSES], str(context.device))
            else:
                seen = observe(context.device)
            passes = list(zip(seen, targets, strict=True))
        by_step = [list(target.compare(got)) for got, target in passes]
        worst = [max(x, key=lambda measure: measure.ratio) for x in zip(*by_step, strict=True)]
        got, target = passes[max(range(len(steps)), key=lambda i: not all_hold(by_step[i]))]
        yield Comparison(worst, model_traits(context, scenario).notes, True, (got, target.truth))

    def _observe(
        self,
        context: TrainerContext,
        scenario: Scenario,
        steps: Sequence[int],
        loss_scale: float,
        device: torch.device,
    ) -> list[Observation]:
        context.device = device  # a rank has a copy of the context, and a device of its own
        with plain_state(device) if PROCESSES in self.settings else nullcontext():
            ops = context.ops(self.settings)
            return SmallRun(context, scenario, ops, self.settings, loss_scale).steps(steps)


@dataclass(frozen=True)
class Gate:
    """A check of your own. It runs on enough combinations to meet every implementation.

    `check` is given bound ops, and returns or yields `Measure`s. It fails if one of them doesn't
    hold, or if it raises or returns False. Raising `Declined` skips it.
    """

    name: str
    check: Callable[[Ops], Iterable[Measure] | Measure | bool | None]
    _: KW_ONLY
    slow: bool = False  # it runs only at gate.level=full, or when gate.case names it


@dataclass(frozen=True)
class Custom(TrainerCheck):
    layer = "custom"
    plugin: int  # its place in the registry, since two packages may use one name
    gate: str

    @property
    def label(self) -> str:
        return self.gate

    def measure(self, context: TrainerContext) -> Iterator[Measure]:
        gates = context.registry.plugins[self.plugin].collect("orthotrain_gates", Gate)
        answer = next(gate for gate in gates if gate.name == self.gate).check(
            context.ops(self.settings)
        )
        if answer is False:
            raise Mismatch("the gate returned False")
        if answer is None or answer is True:
            return
        for measure in [answer] if isinstance(answer, Measure) else answer:
            if not isinstance(measure, Measure):
                raise Mismatch(f"the gate gave {measure!r}, not an orthotrain.Measure")
            yield measure


class TrainerSuite(OpSuite, PassSuite):
    context: TrainerContext

    @property
    def gated(self) -> str:
        return self.context.config.model._target_.rpartition(".")[2]

    def plan(self) -> Iterator[Check]:
        yield from super().plan()
        gate = self.context.gate
        layers = ({gate.layer} if gate.layer else set(LAYERS)) - {"conformance"}
        if gate.case:
            layers -= {"orthogonality"}  # its checks have no label for gate.case to match
        if not layers or gate.op:
            return
        uncalled = self._uncalled()
        if uncalled and uncalled == self.context.named and not gate.layer:
            # No check on the model would involve what was named.
            for op in uncalled:
                yield Omitted({}, f"orthogonality/ops.{op}", "the model never calls this op")
        else:
            yield from self._model_checks(layers)

    def refuse_uncalled(self) -> None:
        """Refuse a named implementation that the model never calls, since a pass would mislead.

        The exception is a new op beside a model that keeps the contract, which can't call it.
        """
        context, gate = self.context, self.context.gate
        if gate.op or gate.layer == "conformance":
            return
        if context.config.model.options and context.keeps_contract:
            no_effect("model.options", "the model never reads it")
        for op, name in self._uncalled().items():
            if context.registry.op(op).writes and not gate.layer:
                continue  # the optimizer calls it, so only conformance applies
            if not context.keeps_contract or op in BUILT_IN_OPS or gate.layer:
                raise Declined(
                    f"ops.{op}={name} can't be gated in {context.config.model._target_}: with "
                    f"these settings the model never calls ops.{op}.\nCall it in the model, or "
                    f"add gate.op={op} to check the implementation alone."
                )

    def _uncalled(self) -> dict[str, str]:
        """The named implementations that the model never calls. Baselines don't count."""
        context = self.context
        return {
            op: name
            for op, name in context.named.items()
            if name != context.registry.op(op).baseline and op not in context.ops_called
        }

    def blame(self, failure: Result, results: list[Result], perform: Perform) -> Finding:
        suite = OpSuite if isinstance(failure.check, Conformance) else PassSuite
        return suite.blame(self, failure, results, perform)

    def diagnose(self, finding: Finding, perform: Perform) -> None:
        """If the culprit has dropout, the cause may show in an implementation's first such case."""
        check = finding.example.check
        OpSuite.diagnose(self, finding, perform)
        PassSuite.diagnose(self, finding, perform)
        in_model = isinstance(check, Orthogonality | Invariant) and DROPOUT in finding.culprit
        for op, name in chosen_ops(check.settings).items() if in_model else ():
            if case := first_dropout_case(self.context.registry.op(op)):
                alone = {k: x for k, x in check.settings.items() if k in (f"ops.{op}", PRECISION)}
                result = perform(Conformance(alone, op, case))
                if result.status == "failed" and result.reason:
                    finding.cause = f"In ops.{op}={name} alone, {result.reason}"
                    return

    def simpler(self, settings: Settings) -> Iterator[Settings]:
        dependents = {PROCESSES: [STRATEGY]}
        if settings.get(ATTENTION_DROPOUT) == 0:
            dependents[DROPOUT] = [ATTENTION_DROPOUT]
        for key in sorted(settings, key=lambda key: key not in SLOW):
            yield without(settings, key, *dependents.get(key, ()))

    def finding(self, failure: Result) -> Finding:
        check, context = failure.check, self.context
        culprit = check.settings | check.implied
        if not check.settings and isinstance(check, Custom):
            culprit = {"gate.case": check.gate}
        elif not chosen_ops(check.settings):  # then the fault is in the classes
            model = context.config.model
            classes = {} if check.label == COUNTS else model.own_classes
            if isinstance(check, Orthogonality) or check.label == COUNTS:
                classes = classes | context.named_objective
            if not (classes or check.settings):
                classes = {"model._target_": model._target_}
            culprit = classes | culprit
        return Finding(culprit, failure, self._reproduce_in_model(check), any_value=[DROPOUT])

    def traceable(self, finding: Finding) -> Combination | None:
        checks = (result.check for result in (finding.example, *finding.failures))
        first = next((x for x in checks if isinstance(x, Orthogonality | Invariant)), None)
        if first and not own_mask_ops(self.context, first.settings | first.implied):
            return Orthogonality(first.settings | first.implied)
        return None

    def departure(self, finding: Finding, failed: Measure) -> Departure | None:
        if not isinstance(finding.example.check, Orthogonality | Invariant):
            return None
        op = " or ".join(chosen_ops(finding.culprit))
        if is_gradient(failed.what):
            return Departure.of(failed, op, "backward", failed.what.removeprefix("grad "))
        return Departure.of(failed, op, "forward", "")

    def _reproduce_in_model(self, check: Check) -> str:
        context = self.context
        settings = check.settings | {PRECISION: check.precision}
        settings |= dict(_model_overrides(context.config.model))
        settings |= {"gate.vary": False, "gate.layer": check.layer}
        if isinstance(check, Orthogonality):
            settings[DROPOUT] = check.settings.get(DROPOUT, 0)
        else:
            settings |= without(check.implied, DROPOUT) | {"gate.case": check.label}
        adapter = vars(context.config.adapter).items()
        settings |= {f"adapter.{name}": x for name, x in adapter if x is not None}
        options = context.config.objective.options
        settings |= context.named_objective
        settings |= {f"++objective.options.{name}": value for name, value in options.items()}
        if shape := context.models.only:
            settings["model.vocab_size"] = shape.vocab_size
            settings["model.sequence_length"] = shape.sequence_length
        if context.models.layout is not None:
            settings["model.sequence_length"] = context.models.layout.tokens.shape[1]
            data, plain = vars(context.config.data), vars(DataConfig())
            settings |= {f"data.{name}": x for name, x in data.items() if x != plain[name]}
        if check.label == CAUSALITY:
            settings["model.layers"] = context.config.model.layers
        if context.gate.level != "default":
            settings["gate.level"] = context.gate.level
        return self.command(settings)

    def _model_checks(self, layers: set[str]) -> Iterator[Check]:
        switches = TrainerSwitches(self.context)
        refuse_unless_trainable(switches)
        if "invariants" in layers:
            yield from (
                check for check in planned_invariants(switches) if self.selects(check.label)
            )
        if "custom" in layers:
            yield from self._custom(each_implementation(switches))
        if "orthogonality" in layers:
            picked, self.method = combinations(switches)
            if not picked:
                reasons = (str(reason).rstrip(".") for reason in switches.omitted.values())
                raise Declined(f"No combination can run: {'; '.join(reasons)}.")
            yield from map(Orthogonality, picked)
            for subject, reason in switches.omitted.items():
                yield Omitted({}, f"orthogonality/{subject}", reason)

    def _custom(self, chosen: list[Settings]) -> Iterator[Check]:
        context = self.context
        for index, plugin in enumerate(context.registry.plugins):
            try:
                gates = plugin.collect("orthotrain_gates", Gate)
            except Exception:  # the check will raise it again, and report it
                yield Custom({}, index, plugin.name)
                continue
            for gate in (gate for gate in gates if self.selects(gate.name)):
                if gate.slow and context.level != "full" and not context.gate.case:
                    yield Omitted({}, f"custom/{gate.name}", "it needs gate.level=full")
                else:
                    yield from (Custom(settings, index, gate.name) for settings in chosen)


def _model_overrides(model: ModelConfig) -> Iterator[tuple[str, Any]]:
    """The model's settings that affect the checks and differ from their defaults."""
    replaced = "layers", "sequence_length", "vocab_size", "dropout", "attention_dropout", "options"
    for name, default in vars(ModelConfig()).items():
        if name not in replaced and getattr(model, name) != default:
            yield f"model.{name}", getattr(model, name)
    if isinstance(model.window, list) and len(model.window) > ModelConfig.layers:
        yield "model.layers", model.layers
    yield from ((f"++model.options.{name}", value) for name, value in model.options.items())
