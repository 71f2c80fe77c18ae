"""The conformance layer: each implementation alone, against its op's reference in float64."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.errors import Declined
from orthotrain.gates.calls import bias, own_masks
from orthotrain.gates.calls.cases import Extreme, all_cases
from orthotrain.gates.calls.context import OpContext, dtype_of, precision_of
from orthotrain.gates.calls.evaluation import (
    Expectation,
    Upstream,
    argument_names,
    evaluate,
    exact_results,
    leaf,
    random_upstream,
)
from orthotrain.gates.calls.own_masks import drawn_mask, under_mask
from orthotrain.gates.calls.variants import (
    RefusedSecondBackward,
    VariantRun,
    changes,
    frozen_sets,
)
from orthotrain.gates.engine.checks import Check, Mismatch, save_failure
from orthotrain.gates.engine.state import seed_generators
from orthotrain.masks import GeneratorState
from orthotrain.measures import FP32_EPSILON, Measure, largest
from orthotrain.ops.contract import Case, Property, Size
from orthotrain.ops.inputs import Call, Inputs

OWN_EXPECTATION = "summed", "repeated", "faint"  # these can't share the cached expectation
FAINT = 2.0**-30  # the size of the upstream gradients in the variant "faint"


@dataclass(frozen=True)
class Conformance(Check):
    layer = "conformance"
    op: str
    case: str
    size: Size = "small"
    variant: str = ""

    @property
    def implementation(self) -> str:
        return str(self.settings[f"ops.{self.op}"])

    @property
    def precision(self) -> str:
        return precision_of(self.settings)

    @property
    def topic(self) -> str:
        return f"{self.op}={self.implementation}"

    @property
    def label(self) -> str:
        return f"{self.case}.{self.variant}" if self.variant else self.case

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.op}={self.implementation}/{self.precision}/{self.label}"

    @property
    def exclusive(self) -> bool:
        return self.size == "large"

    @property
    def family(self) -> str:
        return f"{self.layer}/{self.op}/{self.case}/{self.precision}"

    def measure(self, context: OpContext) -> Iterator[Measure]:
        case = self.find_case(context)
        seed_generators(context.config.seed, context.device)  # for a kernel that draws from them
        try:
            ops = context.cache.get(repr(self.settings), lambda: context.ops(self.settings))
            function = getattr(ops, self.op)
            if isinstance(case, Property):
                yield from case.measure(function, self.inputs(context))
            else:
                yield from _Comparison(self, context, case, function).measures()
        except RefusedSecondBackward as refusal:
            setting, reason = f"ops.{self.topic}", "it refuses a second backward"
            message = f"{setting} declines: {reason}"
            raise Declined(message, setting=setting, reason=reason) from refusal
        except Declined as refusal:
            if refusal.broken:
                raise Mismatch(str(refusal)) from refusal
            raise

    def find_case(self, context: OpContext) -> Case | Property:
        cases = all_cases(context, context.registry.op(self.op))
        return next(one for one in cases if one.name == self.case)

    def inputs(self, context: OpContext, other: int = 0) -> Inputs:
        """The source of the case's tensors.

        The "repeated" variant has its own seed, so that results left in memory by an earlier check
        can't happen to be right for it.
        """
        seed = context.config.seed ^ other ^ (self.variant == "repeated")
        return Inputs(context.device, dtype_of(self.settings), seed)


class _Comparison:
    """Runs one check's case in its variant, and compares the results with the reference's."""

    def __init__(
        self, check: Conformance, context: OpContext, case: Case, function: Callable[..., Any]
    ) -> None:
        self.check, self.context, self.case, self.function = check, context, case, function
        self.op, self.variant = context.registry.op(check.op), check.variant
        self.declared = context.find(check.op, check.implementation)
        self.dtype = dtype_of(check.settings)
        self.reference = getattr(context.references(self.dtype), check.op)

    def measures(self) -> list[Measure]:
        check = self.check
        if self.variant == "signed":
            return self._signed_errors()
        own_variant = self.variant if self.variant in OWN_EXPECTATION else None
        key = check.op, check.case, check.precision, own_variant
        expected = self.context.latest.get(key, self._expect)
        if self.variant == "overflowed":
            hides = _overflows(expected, self.reference) and not _overflows(expected, self.function)
            return [Measure("infinite upstream gradients that come out finite", int(hides), 0)]
        requiring_grad = [name for name, x in self._arguments(expected).items() if x.requires_grad]
        measures: list[Measure] = []
        for frozen in frozen_sets(self.variant, requiring_grad):
            found = self._compare(expected, frozen)
            suffix = f", with {' and '.join(frozen)} frozen" if frozen else ""
            measures += (dataclasses.replace(one, what=one.what + suffix) for one in found)
        return measures

    def _expect(self) -> Expectation:
        draw = self.check.inputs(self.context)

        def upstream(outputs: list[Any]) -> Upstream:
            faint = self.variant == "faint" and self.dtype != torch.float16
            gradients = random_upstream(draw, outputs, FAINT if faint else 1.0)
            if self.variant == "summed":
                return [None if g is None else torch.ones_like(g) for g in gradients]
            return gradients

        context, case = self.context, self.case
        expected = Expectation(context, self.op, case.make(draw), self.dtype, upstream)
        if isinstance(case, Extreme) and case.ordinary:
            call = case.ordinary(self.check.inputs(context))
            unscaled, _ = evaluate(self.op, self.reference, call, upstream)
            for name in expected.bounds:
                size = largest(unscaled[name].double().nan_to_num(0, 0, 0))
                expected.bounds[name] += 4 * FP32_EPSILON * size
        return expected

    def _compare(self, expected: Expectation, frozen: list[str]) -> list[Measure]:
        start = GeneratorState(self.context.device)
        try:
            run = self._run(expected, frozen)
        except Declined:
            raise
        except Exception:
            self._save(expected, {})
            raise
        measures = run.measures
        if self.declared.own_masks and (mask := self._mask(run)) is not None:
            measures += own_masks.judge_rate(self.op, self.reference, expected.call, mask)
            expected = self._under(expected, mask)
        values = list(expected.compare(run.got))
        measures += values
        if self.variant == "updated":
            run.before.restore()
            for one in expected.compare(run.without_gradients()):
                measures.append(dataclasses.replace(one, what=f"{one.what}, with gradients off"))
        # Larger cases are repeated too, since a kernel splits its sums, and so can race, only on
        # large tensors.
        if self.declared.repeatable and (self.variant == "repeated" or self.case.size != "small"):
            if self.declared.own_masks:
                start.restore()
            again = self._run(expected, frozen).got
            for name in (name for name in expected.bounds if name in again):
                what = f"{name}, values that change when repeated (repeatable=False allows that)"
                measures.append(changes(what, run.got[name], again[name]))
        if not all(measure.holds for measure in measures):
            self._save(expected, run.got)
        if not all(measure.holds for measure in values):
            self._blame_the_mask(expected, run)
        return measures

    def _run(self, expected: Expectation, frozen: list[str]) -> VariantRun:
        def other() -> tuple[Call, Inputs]:
            draw = self.check.inputs(self.context, other=0xD15C)
            return self.case.make(draw), draw

        device = self.context.device
        with _on_another_gpu(device) if self.variant == "other-gpu" else nullcontext():
            return VariantRun(self.function, expected, self.variant, other, frozen).perform(device)

    def _mask(self, run: VariantRun) -> Tensor | None:
        with torch.set_grad_enabled(self.variant != "no-grad"):
            return drawn_mask(self.op, self.function, run.call, run.before)

    def _under(self, expected: Expectation, mask: Tensor) -> Expectation:
        call = under_mask(expected.call, mask)
        return Expectation(self.context, self.op, call, self.dtype, lambda _: expected.upstream)

    def _blame_the_mask(self, expected: Expectation, run: VariantRun) -> None:
        """If the wrong values come from the dropout mask, raise a `Mismatch` that says so."""
        mask, again = self._mask(run), self._mask(run)
        if mask is None or again is None or self.variant.startswith("layouts-"):
            return
        if not torch.equal(mask, again):
            raise Mismatch(own_masks.NOT_REPEATED)
        contract = drawn_mask(self.op, self.reference, expected.call, run.before)
        if contract is None or contract.shape != mask.shape or torch.equal(mask, contract):
            return
        right = all(one.holds for one in self._under(expected, mask).compare(run.got))
        if right and not self.declared.own_masks:
            raise Mismatch(own_masks.undeclared(mask, contract))

    def _signed_errors(self) -> list[Measure]:
        context, op, check = self.context, self.op, self.check

        def references(call: Call, upstream: Callable[[list[Any]], Upstream]) -> Any:
            plain, given = evaluate(op, self.reference, call.map(leaf), upstream)
            exact = exact_results(context, op, call, given, self.dtype).tensors
            return call, given, exact, bias.biases(plain, exact)

        def draw_all() -> list[Any]:
            draws = [check.inputs(context, other=2 * n) for n in range(bias.DRAWS)]
            return [references(self.case.make(x), partial(random_upstream, x)) for x in draws]

        def one_draw(call: Call, upstream: Upstream, exact: Any, plain: bias.Biases) -> Any:
            before = GeneratorState(context.device)
            copies = [g if g is None else leaf(g) for g in upstream]
            got, _ = evaluate(op, self.function, call.map(leaf), lambda _: copies)
            mask = drawn_mask(op, self.function, call, before) if self.declared.own_masks else None
            if mask is not None:
                *_, exact, plain = references(under_mask(call, mask), lambda _: upstream)
            return bias.biases(got, exact), plain

        drawn = context.latest.get((op.name, check.case, check.precision, "signed"), draw_all)
        got, yardstick = zip(*(one_draw(*one) for one in drawn), strict=True)
        return list(bias.judge(got, yardstick, self.dtype))

    def _arguments(self, expected: Expectation) -> dict[str, Tensor]:
        names = argument_names(self.op, expected.call)
        return dict(zip(names, expected.call.tensors(), strict=True))

    def _save(self, expected: Expectation, got: dict[str, Any]) -> None:
        upstream = dict(zip(expected.outputs, expected.upstream, strict=True))
        given, want = self._arguments(expected), expected.exact.tensors
        save_failure(self.context, self.check, input=given, upstream=upstream, got=got, want=want)


def _on_another_gpu(device: torch.device) -> Any:
    if torch.cuda.device_count() < 2:
        raise Declined("it needs a second GPU")
    return torch.cuda.device((device.index + 1) % torch.cuda.device_count())


def _overflows(expected: Expectation, function: Callable[..., Any]) -> bool:
    upstream = [None if g is None else torch.full_like(g, torch.inf) for g in expected.upstream]
    got, _ = evaluate(expected.op, function, expected.call.map(leaf), lambda _: upstream)
    return not all(x.isfinite().all() for name, x in got.items() if name not in expected.outputs)
