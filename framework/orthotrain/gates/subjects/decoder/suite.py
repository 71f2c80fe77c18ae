"""What `orthotrain gate` checks with no subject: the installed ops, alone and in the model."""

import logging
from collections.abc import Iterator
from typing import Any

from orthotrain.config import ModelConfig
from orthotrain.errors import Declined
from orthotrain.gates.calls.conformance import Conformance
from orthotrain.gates.calls.context import PRECISION, chosen_ops
from orthotrain.gates.calls.suite import OpSuite, first_dropout_case
from orthotrain.gates.config import LAYERS
from orthotrain.gates.engine.checks import Check, Omitted, Perform, Result
from orthotrain.gates.engine.combinations import distinct
from orthotrain.gates.engine.culprits import Departure, Finding, shrink
from orthotrain.gates.engine.settings import Settings, without
from orthotrain.gates.subjects.decoder.axes import TrainerSwitches, ops_called
from orthotrain.gates.subjects.decoder.combinations import (
    about_one_kernel,
    combinations,
    default_combinations,
    each_implementation,
)
from orthotrain.gates.subjects.decoder.context import DecoderContext
from orthotrain.gates.subjects.decoder.custom import Custom, Gate
from orthotrain.gates.subjects.decoder.invariants import RULES, Invariant
from orthotrain.gates.subjects.decoder.orthogonality import Orthogonality
from orthotrain.gates.subjects.decoder.randomness import own_mask_ops
from orthotrain.gates.subjects.decoder.settings import (
    ATTENTION_DROPOUT,
    DOCUMENTS,
    DROPOUT,
    PROCESSES,
    SLOW,
    STRATEGY,
)
from orthotrain.gates.subjects.decoder.tracing import Trace
from orthotrain.ops import BUILT_IN_OPS

log = logging.getLogger(__name__)


class DecoderSuite(OpSuite):
    context: DecoderContext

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

        The exception is a plugin's new op with our own decoder, which gets conformance alone.
        """
        context, gate = self.context, self.context.gate
        if gate.op or gate.layer == "conformance":
            return
        if context.config.model.options and not context.own_model:
            log.warning("model.options has no effect, since orthotrain.Decoder never reads it.")
        for op, name in self._uncalled().items():
            if context.registry.op(op).writes and not gate.layer:
                continue  # the optimizer calls it, so only conformance applies
            if context.own_model or op in BUILT_IN_OPS or gate.layer:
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
            if name != context.registry.op(op).baseline and op not in ops_called(context)
        }

    def blame(self, failure: Result, results: list[Result], perform: Perform) -> Finding:
        if isinstance(failure.check, Conformance):
            return super().blame(failure, results, perform)
        failure = shrink(failure, perform, _simpler)
        check, context = failure.check, self.context
        culprit = check.settings | check.implied
        if not check.settings and isinstance(check, Custom):
            culprit = {"gate.case": check.gate}
        elif not chosen_ops(check.settings) and (context.own_model or not check.settings):
            model = context.config.model
            culprit = (model.own_classes or {"model._target_": model._target_}) | culprit
        return Finding(culprit, failure, self._reproduce_in_model(check), any_value=[DROPOUT])

    def diagnose(self, finding: Finding, perform: Perform) -> None:
        """Find the op call where the fault first shows, or failing that the tensor that is off."""
        checks = (result.check for result in (finding.example, *finding.failures))
        first = next((x for x in checks if isinstance(x, Orthogonality | Invariant)), None)
        check, worst = finding.example.check, finding.example.worst
        in_model = isinstance(check, Orthogonality | Invariant)
        if not in_model:
            super().diagnose(finding, perform)
        elif DROPOUT in finding.culprit:
            finding.cause = self._mask_fault(check.settings, perform)
        if first and not own_mask_ops(self.context, first.settings | first.implied):
            for measure in perform(Trace(first.settings | first.implied)).measures:
                if isinstance(measure, Departure):
                    finding.departure = measure
                    return
        if in_model and worst and not (worst.holds or worst.at_least):
            op, backward = " or ".join(chosen_ops(finding.culprit)), "grad" in worst.what
            parameter = worst.what.removeprefix("grad ") if backward else ""
            direction = "backward" if backward else "forward"
            finding.departure = Departure.of(worst, op, direction, parameter)

    def _mask_fault(self, settings: Settings, perform: Perform) -> str | None:
        """Why one of these implementations fails its first dropout case, if one does."""
        for op, name in chosen_ops(settings).items():
            if case := first_dropout_case(self.context.registry.op(op)):
                alone = {k: x for k, x in settings.items() if k in (f"ops.{op}", PRECISION)}
                result = perform(Conformance(alone, op, case))
                if result.status == "failed" and result.reason:
                    return f"In ops.{op}={name} alone, {result.reason}"
        return None

    def _reproduce_in_model(self, check: Check) -> str:
        context = self.context
        settings = check.settings | {PRECISION: check.precision}
        settings |= dict(_model_overrides(context.config.model))
        settings |= {"gate.vary": False, "gate.layer": check.layer}
        if isinstance(check, Orthogonality):
            settings[DROPOUT] = check.settings.get(DROPOUT, 0)
        else:
            settings |= without(check.implied, DROPOUT) | {"gate.case": check.label}
        if context.gate.level != "default":
            settings["gate.level"] = context.gate.level
        return self.command(settings)

    def _model_checks(self, layers: set[str]) -> Iterator[Check]:
        switches = TrainerSwitches(self.context)
        _refuse_unless_trainable(switches)
        if "invariants" in layers:
            yield from (check for check in _invariants(switches) if self.selects(check.label))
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


def _invariants(switches: TrainerSwitches) -> Iterator[Check]:
    # Recompute has an invariant of its own, so the other invariants needn't vary it.
    everyone = each_implementation(switches, unvaried="ops.recompute")
    defaults = default_combinations(switches)
    if about_one_kernel(switches):  # the orthogonality layer still tries it in each precision
        everyone = defaults = defaults[:1]
    for name, rule in RULES.items():
        chosen = everyone
        if rule.varies:
            key = f"ops.{rule.varies}"
            values = [value for value in switches.ops.get(key, ()) if value]
            chosen = [one | value for one in defaults for value in values]
        if rule.packed:  # the baseline is tried too, which tests the model's own code
            packs = {DOCUMENTS: True} in switches.values[DOCUMENTS]
            everywhere = distinct([{}, *chosen]) if packs else []
            chosen = [one for one in everywhere if switches.runs(one | {DOCUMENTS: True})]
        if rule.model_only:
            chosen = [{}] if switches.context.own_model or not switches.context.named else []
        for settings in chosen:
            if not (rule.fp32_only and PRECISION in settings):
                yield Invariant(settings, name)


def _refuse_unless_trainable(switches: TrainerSwitches) -> None:
    """Raise the error that `train` would, if the named implementations decline every model."""
    context, refusals = switches.context, []
    for precision in switches.values[PRECISION]:
        for dropout in switches.values[DROPOUT]:
            for shape in context.models.candidates(dropout):
                try:
                    switches.bind(context.named, shape, precision | switches.values[DOCUMENTS][0])
                except Declined as refusal:
                    refusals.append(refusal)
                else:
                    return
    raise refusals[0]


def _simpler(settings: Settings) -> Iterator[Settings]:
    """Each way to drop one setting along with those that depend on it, the slow ones first."""
    dependents = {PROCESSES: [STRATEGY]}
    if settings.get(ATTENTION_DROPOUT) == 0:
        dependents[DROPOUT] = [ATTENTION_DROPOUT]
    for key in sorted(settings, key=lambda key: key not in SLOW):
        yield without(settings, key, *dependents.get(key, ()))


def _model_overrides(model: ModelConfig) -> Iterator[tuple[str, Any]]:
    """The model's settings that affect the checks and differ from their defaults."""
    replaced = "layers", "sequence_length", "vocab_size", "dropout", "attention_dropout", "options"
    for name, default in vars(ModelConfig()).items():
        if name not in replaced and getattr(model, name) != default:
            yield f"model.{name}", getattr(model, name)
    if isinstance(model.window, list) and len(model.window) > ModelConfig.layers:
        yield "model.layers", model.layers
    yield from ((f"++model.options.{name}", value) for name, value in model.options.items())
