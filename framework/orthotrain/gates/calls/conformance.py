"""The conformance layer: each implementation alone, against its op's reference in float64."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.errors import Declined
from orthotrain.gates.calls.context import DerivedCase, OpContext, dtype_of, precision_of
from orthotrain.gates.calls.evaluation import (
    MakeUpstream,
    Results,
    Upstream,
    drawn_mask,
    evaluate,
    leaf,
    named_tensors,
    random_upstream,
    under_mask,
)
from orthotrain.gates.calls.judge import GRADIENT_FACTOR, Expectation, Judge, summing_error
from orthotrain.gates.calls.memory import HUGE, NAN, Guard, guarding
from orthotrain.gates.calls.variants import (
    RefusedSecondBackward,
    VariantRun,
    changes,
    frozen_sets,
)
from orthotrain.gates.engine.bounds import is_gradient
from orthotrain.gates.engine.checks import Check, Mismatch, save_failure
from orthotrain.measures import FP32_EPSILON, Measure, is_wide_float, largest_finite
from orthotrain.ops.contract import COARSE_EPSILONS, Case, Exact, Property, Size
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.properties import Z_LIMIT
from orthotrain.system.generators import GeneratorState, seed_generators

OWN_EXPECTATION = "summed", "repeated", "faint"  # these can't share the cached expectation
NO_GRAD = ", with gradients off"  # ends the name of an output that was measured so
FAINT = 2.0**-30  # the size of the upstream gradients in the variant "faint"
MOST_PROGRAMS = 512  # in a launch in Triton's interpreter, at a derived size
SIGNED_DRAWS = 12  # of the inputs, in the variant "signed"
STANDARD_ERRORS = 6  # by which chance may move the mean of their signed errors
ALLOWED_EPSILONS = 0.25  # of signed error; truncation has 0.36
# FlashAttention compares 8 random bits with its threshold, so its rate is no finer than this.
RATE_STEP = 1 / 256
FEWEST_EXPECTED = 100  # with fewer expected drops or keeps, a count is too far from normal to test

NOT_REPEATED = (
    "its dropout mask changes from call to call, even with the same key and the same state of "
    "PyTorch's generators, so recompute would see another mask than forward did. Draw it from the "
    "key, as docs/masks.md specifies, or from PyTorch's generator and declare own_masks=True."
)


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
        return self.measure_on(self.find_case(context), context)

    def measure_on(self, case: Case | Property, context: OpContext) -> Iterator[Measure]:
        seed_generators(context.config.seed, context.device)  # for a kernel that draws from them
        try:
            judge = context.cache.get(
                repr(self.settings), lambda: Judge(context.ops(self.settings), context.registry)
            )
            if isinstance(case, Property):
                yield from case.measure(getattr(judge.ops, self.op), self.inputs(context))
            else:
                yield from _Comparison(self, context, case, judge).measures()
        except RefusedSecondBackward as refusal:
            setting, reason = f"ops.{self.topic}", str(refusal)
            message = f"{setting} declines: {reason}"
            raise Declined(message, setting=setting, reason=reason) from refusal
        except Declined as refusal:
            if refusal.broken:
                raise Mismatch(str(refusal)) from refusal
            raise

    def find_case(self, context: OpContext) -> Case | Property:
        cases = context.cases(context.registry.op(self.op))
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

    def __init__(self, check: Conformance, context: OpContext, case: Case, judge: Judge) -> None:
        self.check, self.context, self.case, self.judge = check, context, case, judge
        self.op, self.variant = context.registry.op(check.op), check.variant
        self.declared = judge.ops.implementations[check.op]
        self.function = getattr(judge.ops, check.op)
        self.reference = getattr(judge.yardstick, check.op)

    def measures(self) -> list[Measure]:
        check = self.check
        if self.variant == "signed":
            return self._signed_errors()
        own_variant = self.variant if self.variant in OWN_EXPECTATION else None
        key = check.op, self.case.name, check.precision, own_variant, self.declared.computes_in
        expected = self.context.latest.get(key, self._expect)
        if self.variant == "overflowed":
            hides = _overflows(expected, self.reference)
            with self._guarding():
                hides = hides and not _overflows(expected, self.function)
            return [Measure("infinite upstream gradients that come out finite", int(hides), 0)]
        measures: list[Measure] = []
        for frozen in frozen_sets(self.variant, expected):
            found = self._compare(expected, frozen)
            suffix = f", with {' and '.join(frozen)} frozen" if frozen else ""
            measures += (dataclasses.replace(one, what=one.what + suffix) for one in found)
        return measures

    def _expect(self) -> Expectation:
        draw = self.check.inputs(self.context)

        def upstream(outputs: Results) -> Upstream:
            faint = self.variant == "faint" and draw.dtype != torch.float16
            gradients = random_upstream(draw, outputs, FAINT if faint else 1.0)
            if self.variant == "summed":
                return [None if g is None else torch.ones_like(g) for g in gradients]
            return gradients

        case = self.case
        expected = self.judge.expect(self.op, case.make(draw), upstream)
        if isinstance(case, DerivedCase) and case.ordinary:
            calls = (make(self.check.inputs(self.context)).map(leaf) for make in case.ordinary)
            ordinary = [evaluate(self.op, self.reference, call, upstream) for call in calls]
            expected.slack, expected.ties = _slack(expected, ordinary, case), case.ties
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
            measures += self._keep_rate(expected.call, mask)
            expected = self._under(expected, mask)
        values = self.judge.compare(expected, run.got)
        measures += values
        if self.variant == "updated" and not self.op.writes:
            run.before.restore()
            with self._guarding():
                outputs = run.without_gradients()
            for one in self.judge.compare(expected, outputs):
                measures.append(dataclasses.replace(one, what=one.what + NO_GRAD))
        # Larger cases are repeated too, since a kernel splits its sums, and so can race, only on
        # large tensors.
        if self.declared.repeatable and (self.variant == "repeated" or self.case.size != "small"):
            if self.declared.own_masks:
                start.restore()
            again = self._run(expected, frozen).got
            for name in (name for name in expected.exact.tensors if name in again):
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
        with (
            _on_another_gpu(device) if self.variant == "other-gpu" else nullcontext(),
            self._guarding() as guard,
        ):
            run = VariantRun(self.function, expected, self.variant, other, frozen)
            if guard:
                guard.begin_call()
            return run.perform(device)

    def _guarding(self) -> AbstractContextManager[Guard | None]:
        """Guards cost time, so the built-in implementations get them only at gate.level=full."""
        context = self.context
        wanted = context.level == "full" or not self.declared.built_in
        if wanted and self.case.size != "large":
            case = self.case
            optional = isinstance(case, DerivedCase) and case.resized and case.size == "medium"
            hurries = optional and context.level != "full" and self.check.label != context.gate.case
            poison = HUGE if self.variant == "repeated" else NAN
            return guarding(context.device, poison, MOST_PROGRAMS if hurries else torch.inf)
        return nullcontext()

    def _mask(self, run: VariantRun) -> Tensor | None:
        with torch.set_grad_enabled(self.variant != "no-grad"):
            return drawn_mask(self.op, self.function, run.call, run.before)

    def _keep_rate(self, call: Call, mask: Tensor) -> Iterator[Measure]:
        """Check a mask's keep rate, counting only the elements that can affect the reference."""
        assert self.op.read_mask is not None
        request = self.op.check(*call.args, **call.kwargs)
        matters = self.op.read_mask(self.reference, under_mask(call, mask.new_ones(mask.shape)))
        if request is None or matters is None:
            return
        p, kept = request.p, mask[matters]
        if kept.numel() * min(p, 1 - p) >= FEWEST_EXPECTED:
            distance = abs(kept.sum().item() / kept.numel() - (1 - p))
            bound = Z_LIMIT * (p * (1 - p) / kept.numel()) ** 0.5 + RATE_STEP
            yield Measure(f"keep rate at p={p}, distance from {1 - p:g}", distance, bound)

    def _under(self, expected: Expectation, mask: Tensor) -> Expectation:
        call = under_mask(expected.call, mask)
        return self.judge.expect(self.op, call, lambda _: expected.upstream)

    def _blame_the_mask(self, expected: Expectation, run: VariantRun) -> None:
        """If the wrong values come from the dropout mask, raise a `Mismatch` that says so."""
        mask, again = self._mask(run), self._mask(run)
        if mask is None or again is None or self.variant.startswith("layouts-"):
            return
        if not torch.equal(mask, again):
            raise Mismatch(NOT_REPEATED)
        contract = drawn_mask(self.op, self.reference, expected.call, run.before)
        if contract is None or contract.shape != mask.shape or torch.equal(mask, contract):
            return
        right = all(one.holds for one in self.judge.compare(self._under(expected, mask), run.got))
        if right and not self.declared.own_masks:
            raise Mismatch(_undeclared(mask, contract))

    def _signed_errors(self) -> list[Measure]:
        """Look for rounding that leans one way, over many draws of the inputs.

        Such rounding stays within every bound on an error's size, but it doesn't average out over a
        run. For example, a bf16 store that truncates shrinks each value by 0.28%.
        """
        context, op, check = self.context, self.op, self.check

        def expect(call: Call, upstream: MakeUpstream) -> Expectation:
            return self.judge.expect(op, call, upstream, cancelling=False)

        def draw_all() -> list[Expectation]:
            draws = [check.inputs(context, other=2 * n) for n in range(SIGNED_DRAWS)]
            return [expect(self.case.make(x), partial(random_upstream, x)) for x in draws]

        def one_draw(expected: Expectation) -> tuple[dict[str, float], dict[str, float]]:
            call, upstream, before = (
                expected.call,
                expected.upstream,
                GeneratorState(context.device),
            )
            with self._guarding():
                copies = [g if g is None else leaf(g) for g in upstream]
                got = evaluate(op, self.function, call.map(leaf), lambda _: copies)
            mask = drawn_mask(op, self.function, call, before) if self.declared.own_masks else None
            if mask is not None:
                expected = expect(under_mask(call, mask), lambda _: upstream)
            return _biases(got, expected), _biases(expected.yardstick, expected)

        key = op.name, self.case.name, check.precision, "signed", self.declared.computes_in
        drawn = context.latest.get(key, draw_all)
        got, yardstick = zip(*map(one_draw, drawn), strict=True)
        return list(_mean_biases(got, yardstick, drawn[0].exact))

    def _save(self, expected: Expectation, got: Results) -> None:
        upstream = dict(zip(expected.outputs, expected.upstream, strict=True))
        given, want = named_tensors(self.op, expected.call), expected.exact.tensors
        save_failure(self.context, self.check, input=given, upstream=upstream, got=got, want=want)


def _undeclared(mask: Tensor, contract: Tensor) -> str:
    """What to tell the author of a kernel that is correct apart from its mask."""
    differing = int((mask != contract).sum())
    return (
        f"it breaks the mask contract by drawing its own dropout mask: {differing:,} "
        f"of {mask.numel():,} decisions differ. Under that mask its values are right. Either draw "
        "the contract's mask from the key (docs/masks.md), or declare "
        "Implementation(own_masks=True) and train with trainer.own_masks=true, or decline p > 0."
    )


def _slack(expected: Expectation, ordinary: list[Results], case: DerivedCase) -> dict[str, float]:
    """The error from rounding at the scale of the ordinary call, whose values a case has changed.

    Where a gradient vanishes, as in a saturated gate, a kernel may still compute it as a difference
    of terms of the ordinary size. Those grow with the outputs. On large values, the error of a sum
    that is an exponent, as a chunk's total decay is, becomes a relative error of the results.
    At another size, only a result that vanishes there gets any.
    """
    exact, scale = expected.exact, case.scale
    floats = [name for name in exact.tensors if is_wide_float(ordinary[0][name])]
    sizes = {name: max(largest_finite(x[name].double()) for x in ordinary) for name in floats}
    outputs = [name for name in floats if sizes[name] and not is_gradient(name)]
    growth = max([1.0, *(largest_finite(exact.tensors[name]) / sizes[name] for name in outputs)])
    held = exact.epsilon if exact.computes_in == "bf16" else 0.0
    in_gradients = (GRADIENT_FACTOR * summing_error(expected.call) + held) * growth
    in_outputs = 4 * FP32_EPSILON * (scale < 1 or case.resized)
    in_exponents = summing_error(expected.call) * scale * (scale > 1)
    return {
        name: size * (in_gradients if is_gradient(name) else in_outputs)
        + in_exponents * largest_finite(exact.tensors[name])
        for name, size in sizes.items()
        if not case.resized or largest_finite(exact.tensors[name]) < FP32_EPSILON * size
    }


def _biases(got: Results, expected: Expectation) -> dict[str, float]:
    """Each tensor's mean error over its mean size, measured both away from zero and upwards."""
    found = {}
    for name, want in expected.exact.tensors.items():
        if is_wide_float(want):
            error = got[name].detach().double() - want
            counts = error.isfinite()  # the other checks judge the rest
            error, want = error[counts], want[counts]
            size = want.abs().sum().item() or 1.0
            found[f"{name}, signed error in magnitude"] = (error * want.sign()).sum().item() / size
            found[f"{name}, signed error"] = error.sum().item() / size
    return found


def _mean_biases(
    got: Sequence[dict[str, float]], yardstick: Sequence[dict[str, float]], exact: Exact
) -> Iterator[Measure]:
    """Bound each mean bias. `got` and `yardstick` have an entry for each draw of the inputs.

    Errors within one call aren't independent, since a row shares its rounded scale. So chance is
    estimated from the spread between the draws.
    """
    for what in got[0]:
        values, plain = ([draw[what] for draw in draws] for draws in (got, yardstick))
        mean, spread = statistics.fmean(values), statistics.stdev(values)
        if mean and not spread:  # the inputs aren't drawn at random, so this is one sample
            continue
        chance = STANDARD_ERRORS * spread / len(values) ** 0.5
        # Rounding a product's operands to the nearest value leans only in the second order.
        operands = COARSE_EPSILONS.get(exact.computes_in or "", 0.0)
        allowed = max(ALLOWED_EPSILONS * exact.epsilon, operands**2)
        bound = max(allowed, chance, 2 * abs(statistics.fmean(plain)))
        yield Measure(f"{what} (mean {mean:+.2%})" if abs(mean) > bound else what, abs(mean), bound)


def _on_another_gpu(device: torch.device) -> Any:
    if torch.cuda.device_count() < 2:
        raise Declined("it needs a second GPU")
    return torch.cuda.device((device.index + 1) % torch.cuda.device_count())


def _overflows(expected: Expectation, function: Callable[..., Any]) -> bool:
    upstream = [None if g is None else torch.full_like(g, torch.inf) for g in expected.upstream]
    got = evaluate(expected.op, function, expected.call.map(leaf), lambda _: upstream)
    return not all(x.isfinite().all() for name, x in got.items() if is_gradient(name))
