"""The suite of conformance checks for a gate's settings, and how a failure is blamed."""

import dataclasses
import fnmatch
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch

from orthotrain.errors import Declined, UsageError
from orthotrain.gates.calls.conformance import NO_GRAD, Conformance
from orthotrain.gates.calls.context import PRECISION, OpContext, dtype_of, precision_setting
from orthotrain.gates.calls.variants import DROPOUT_VARIANTS, IN_PLACE_VARIANTS, VARIANTS
from orthotrain.gates.config import LEVELS
from orthotrain.gates.engine.checks import Check, Omitted, Perform, Result
from orthotrain.gates.engine.culprits import Departure, Finding
from orthotrain.gates.engine.settings import Settings, command_line, describe, includes, without
from orthotrain.gates.engine.suite import Suite
from orthotrain.gates.engine.workers import workers_for
from orthotrain.masks import DropoutKey
from orthotrain.measures import shape_and_dtype
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.contract import Case, Op, Property, Request
from orthotrain.ops.inputs import Call, Inputs

SIZES = "small", "medium", "large"  # each level adds the next


class OpSuite(Suite):
    context: OpContext
    check_type = Conformance

    def __init__(self, context: OpContext) -> None:
        self.context, gate = context, context.gate
        self._labels: set[str] = set()
        for op, name in context.named.items():
            context.find(op, name)
            if why := context.obstacle(op, name):
                raise Declined(_cannot_run(op, name, why, context))
        self.checks = list(self.plan())
        if not self.checks or (gate.case and all(isinstance(x, Omitted) for x in self.checks)):
            known = f" The cases are {', '.join(sorted(self._labels))}." if self._labels else ""
            asked = {f"gate.{key}": getattr(gate, key) for key in ("layer", "op", "case")}
            selection = describe({key: value for key, value in asked.items() if value})
            raise UsageError(f"{selection} selects no check.{known}")
        for number, problem in enumerate(context.registry.problems, start=1):
            self.checks.append(Omitted({}, f"plugins/broken plugin {number}", problem))

    def plan(self) -> Iterator[Check]:
        context, gate = self.context, self.context.gate
        if gate.layer in (None, "conformance"):
            # If the user named implementations, the ops that are left at auto aren't checked.
            for name in [gate.op] if gate.op else context.named or context.registry.ops:
                yield from self._conformance(context.registry.op(name))

    def selects(self, label: str) -> bool:
        """Whether `gate.case` matches a label. It notes the label, to list it if none matches."""
        if label.rpartition(".")[2] not in VARIANTS:
            self._labels.add(label)
        return fnmatch.fnmatchcase(label, self.context.gate.case or "*")

    def blame(self, failure: Result, results: list[Result], perform: Perform) -> Finding:
        """Blame the implementation, and the precision too if the implementation passes in fp32."""
        check = failure.check
        assert isinstance(check, Conformance)
        alone = without(check.settings, PRECISION)
        in_fp32 = {
            result.status
            for result in results
            if isinstance(result.check, Conformance) and result.check.settings == alone
        }
        culprit = check.settings if in_fp32 - {"skipped"} == {"passed"} else alone
        return Finding(culprit, failure, self.reproduce(check))

    def reproduce(self, check: Conformance) -> str:
        selection = {PRECISION: check.precision, "gate.op": check.op, "gate.case": check.label}
        return self.command(check.settings | selection)

    def command(self, settings: Settings) -> str:
        """The command with these settings, and with the run's own device, seed and options."""
        context, config, settings = self.context, self.context.config, dict(settings)
        if context.interpreted:
            settings["gate.interpreter"] = True
        elif config.trainer.device != "auto":
            settings["trainer.device"] = config.trainer.device
        if config.seed:
            settings["seed"] = config.seed
        for plugin in config.plugins:
            given, defaults = (context.registry.options(plugin, x) for x in (config.plugins, None))
            for name, value in vars(given).items() if given else ():
                if value != getattr(defaults, name):
                    settings[f"plugins.{plugin}.{name}"] = value
        return command_line(settings)

    def diagnose(self, finding: Finding, perform: Perform) -> None:
        check, worst = finding.example.check, finding.example.worst
        if isinstance(check, Conformance) and worst and not (worst.holds or worst.at_least):
            direction = "backward" if "grad" in worst.what.removesuffix(NO_GRAD) else "forward"
            finding.departure = Departure.of(worst, check.op, direction, "")
        if isinstance(check, Conformance):
            with suppress(Exception):  # a property or a broken case has no call to describe
                case = check.find_case(self.context)
                assert isinstance(case, Case)
                call = case.make(check.inputs(self.context))
                note = f"The arguments are {_described(self.context.registry.op(check.op), call)}."
                finding.example = dataclasses.replace(finding.example, notes=(note,))

    def named(self) -> dict[str, Callable[[Settings], bool]]:
        chosen = [{f"ops.{op}": name} for op, name in self.context.named.items()]
        return {describe(one): partial(includes, part=one) for one in chosen}

    def workers(self) -> int:
        context = self.context
        if not context.portable:
            return 0
        asked = context.gate.workers
        return workers_for(len(self.checks), context.device) if asked is None else asked

    def _conformance(self, op: Op) -> Iterator[Check]:
        """An op's checks, ordered by case so that implementations share the reference's work."""
        context, names = self.context, []
        for name in context.candidates(op.name):
            if why := context.obstacle(op.name, name):
                yield Omitted({}, f"conformance/{op.name}={name}", why)
            else:
                names.append(name)
        try:
            cases, dropout_case = context.cases(op), first_dropout_case(op)
        except Exception:  # the plugin's cases are broken, which this check will report
            yield from (Conformance({f"ops.{op.name}": name}, op.name, "cases") for name in names)
            return
        # A built-in reference is plain PyTorch, where strides and ways of calling don't matter.
        plain = op.baseline if op.name in BUILT_IN_OPS and op.name not in context.named else None
        kernels = [
            x for x in names if x != plain or context.find(op.name, x).function is not op.reference
        ]
        ways = IN_PLACE_VARIANTS if op.writes else VARIANTS
        for index, case in enumerate(cases):
            variants = [""]
            if isinstance(case, Case) and (case.varied or index == 0):
                variants += [x for x in ways if x != "other-gpu" or context.device.type != "cpu"]
            elif case.name == dropout_case:
                variants += DROPOUT_VARIANTS
            wanted = {name: self._precisions(op, name, case) for name in names}
            for precision in context.precisions:
                for variant in variants:
                    tried = kernels if variant else names
                    if (variant, precision) == ("signed", "fp32"):  # fp32's own bias is harmless
                        tried = [x for x in tried if context.find(op.name, x).computes_in]
                    for name in (name for name in tried if precision in wanted[name]):
                        settings = {f"ops.{op.name}": name} | precision_setting(precision)
                        check = self.check_type(settings, op.name, case.name, case.size, variant)
                        if self.selects(check.label):
                            yield check

    def _precisions(self, op: Op, name: str, case: Case | Property) -> list[str]:
        """The precisions to try a case in. A case that is slow here gets only the finest.

        Kernels often have a separate path for 16 bits, so the medium cases of a named
        implementation also get one 16-bit precision.
        """
        context, one = self.context, self.context.find(op.name, name)
        always = isinstance(case, Property) and case.judges_masks and one.own_masks
        beyond_the_level = SIZES.index(case.size) > LEVELS.index(context.level)
        if beyond_the_level and not (always or context.gate.case):
            return []
        if isinstance(case, Property) and not case.binds(name, context.device.type):
            return []
        if isinstance(case, Property) and case.contract_masks and one.own_masks:
            return []
        wanted = [x for x in context.precisions if x in case.precisions]
        on_cpu = context.device.type == "cpu" and context.level != "full"
        if case.size == "large" or (case.size == "medium" and on_cpu):
            requests = {x: Request(context.device, dtype_of({PRECISION: x})) for x in wanted}
            served = [x for x in wanted if not one.reasons(requests[x])] or wanted
            named = isinstance(case, Case) and case.size == "medium" and op.name in context.named
            return served[: 2 if named and served[:1] == ["fp32"] else 1]
        return wanted


def first_dropout_case(op: Op) -> str | None:
    for case in op.cases() if op.read_mask else ():
        call = case.make(Inputs(torch.device("cpu"), torch.float32))
        if (request := op.check(*call.args, **call.kwargs)) and request.p > 0:
            return case.name
    return None


def _described(op: Op, call: Call) -> str:
    def summary(value: object) -> str:
        if isinstance(value, torch.Tensor):
            return shape_and_dtype(value)
        if isinstance(value, list):
            return f"[{', '.join(map(summary, value[:3]))}{', ...' * (len(value) > 3)}]"
        if isinstance(value, DropoutKey):
            fields = ("seed", "step", "site", "first_sample")
            return f"({', '.join(f'{name} {int(getattr(value, name))}' for name in fields)})"
        return repr(value) if isinstance(value, int | float | str | torch.dtype) else "..."

    given = (
        f"{name}={summary(x)}" for name, x in call.named(op.reference).items() if x is not None
    )
    by_position = map(summary, [*call.args, *call.kwargs.values()])
    return ", ".join(by_position if "args" in call.named(op.reference) else given)


def _cannot_run(op: str, name: str, why: str, context: OpContext) -> str:
    advice = f"Use ops.{op}=auto"
    if context.device.type == "cpu" and not context.interpreted:
        advice += ", or run on a GPU. To run Triton kernels on a CPU, add gate.interpreter=true"
    return f"ops.{op}={name} can't run here: {why}.\n{advice}."
