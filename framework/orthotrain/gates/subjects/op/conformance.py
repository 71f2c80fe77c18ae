"""The conformance layer: each implementation alone, against its op's reference in float64."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.errors import Declined
from orthotrain.gates.engine.checks import Check, Mismatch
from orthotrain.gates.engine.saving import save_tensors
from orthotrain.gates.subjects.op.calls import (
    Expectation,
    Upstream,
    argument_names,
    backward,
    leaf,
    named_outputs,
)
from orthotrain.gates.subjects.op.context import OpContext
from orthotrain.gates.subjects.op.layouts import LAYOUTS, laid_out, storage_bytes
from orthotrain.gates.subjects.op.settings import dtype_of, precision_of
from orthotrain.measures import Measure
from orthotrain.ops.contract import Case, Property, Size
from orthotrain.ops.inputs import Call, Inputs

VARIANTS = (
    # Tensor i takes layout i + n, so each one meets every layout while the others differ from it.
    *(f"layouts-{n}" for n in range(len(LAYOUTS))),
    "no-grad",
    "first-frozen",  # only some of the arguments take a gradient
    "rest-frozen",
    "updated",  # in place, since an earlier call, as an optimizer does to weights
    "rearranged",  # the upstream gradients in memory, since an earlier backward
    "other-gpu",  # while the current GPU isn't the tensors'
    "summed",  # the upstream gradient of `.sum()`, whose strides are all 0
    "repeated",  # twice, with another call between each forward and its backward
    "retained",  # the graph, for a second backward
    "faint",  # upstream gradients far below fp16's range, as a mean over many tokens gives
    "overflowed",  # infinite upstream gradients, which fp16's loss scaling must get to see
)
OWN_VALUES = "summed", "repeated", "faint"  # the other variants share one run of the reference
SCALAR_UPSTREAM = 3.0  # a loss that ignores its upstream gradient is right only for 1
FAINT = 2.0**-30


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
        op = context.registry.op(self.op)
        cases: list[Case | Property] = [*op.cases(), *op.properties()]
        case = next(one for one in cases if one.name == self.case)
        try:
            ops = context.cache.get(repr(self.settings), lambda: context.ops(self.settings))
            if isinstance(case, Property):
                yield from case.measure(getattr(ops, self.op), self._inputs(context))
            else:
                yield from self._compare(context, case, getattr(ops, self.op))
        except Declined as refusal:
            if refusal.broken:
                raise Mismatch(str(refusal)) from refusal
            raise

    def _inputs(self, context: OpContext, other: int = 0) -> Inputs:
        """A repeated case has values and a key that no earlier call can have left behind."""
        seed = context.config.seed ^ other ^ (self.variant == "repeated")
        return Inputs(context.device, dtype_of(self.settings), seed)

    def _expect(self, context: OpContext, case: Case) -> Expectation:
        draw = self._inputs(context)

        def upstream(outputs: list[Any]) -> Upstream:
            return [gradient(y) if getattr(y, "requires_grad", False) else None for y in outputs]

        def gradient(y: Tensor) -> Tensor:
            if self.variant == "summed":
                return torch.ones_like(y)
            size = FAINT if self.variant == "faint" and draw.dtype != torch.float16 else 1.0
            if y.ndim == 0:
                return torch.full_like(y, SCALAR_UPSTREAM * size)
            return draw.normal(*y.shape, std=size).to(y.dtype)

        op = context.registry.op(self.op)
        return Expectation(context, op, case.make(draw), draw.dtype, upstream)

    def _compare(
        self, context: OpContext, case: Case, function: Callable[..., Any]
    ) -> list[Measure]:
        key = self.op, self.case, self.precision, self.variant in OWN_VALUES and self.variant
        expected = context.latest.get(key, lambda: self._expect(context, case))
        if self.variant == "overflowed":
            reference = getattr(context.references(dtype_of(self.settings)), self.op)
            hides = _overflows(expected, reference) and not _overflows(expected, function)
            return [Measure("infinite upstream gradients that come out finite", int(hides), 0)]

        def disturb() -> None:
            if self.variant == "repeated":
                other = case.make(self._inputs(context, other=0xD15C))
                function(*other.args, **other.kwargs)

        def save(got: dict[str, Any]) -> None:
            names = argument_names(expected.op, expected.call)
            given = dict(zip(names, expected.call.tensors(), strict=True))
            upstream = dict(zip(expected.outputs, expected.upstream, strict=True))
            want = expected.exact.tensors
            save_tensors(context, self, input=given, upstream=upstream, got=got, want=want)

        try:
            with self._surroundings(context.device):
                disturb()
                got, measures = self._run(expected, function, disturb)
        except Declined:
            raise
        except Exception:
            save({})
            raise
        measures += expected.compare(got)
        if self.variant == "repeated" and context.find(self.op, self.implementation).repeatable:
            again, _ = self._run(expected, function, disturb)
            for name in expected.bounds:
                what = f"{name}, values that change when repeated (repeatable=False allows that)"
                same = torch.isclose(got[name], again[name], rtol=0, atol=0, equal_nan=True)
                measures.append(Measure(what, (~same).sum().item(), 0))
        if not all(measure.holds for measure in measures):
            save(got)
        return measures

    def _surroundings(self, device: torch.device) -> Any:
        if self.variant == "other-gpu":
            if torch.cuda.device_count() < 2:
                raise Declined("it takes a second GPU")
            return torch.cuda.device((device.index + 1) % torch.cuda.device_count())
        return torch.no_grad() if self.variant == "no-grad" else nullcontext()

    def _run(
        self, expected: Expectation, function: Callable[..., Any], disturb: Callable[[], None]
    ) -> tuple[dict[str, Any], list[Measure]]:
        """The outputs and gradients, and a measure for each argument that was written to."""
        call, upstream = self._arguments(expected)
        if self.variant == "updated":
            _reverse_in_place(call)
            function(*call.args, **call.kwargs)
            _reverse_in_place(call)
        if self.variant == "rearranged":
            outputs = named_outputs(function(*call.args, **call.kwargs))
            expected.require_alike(outputs)
            backward(expected.op, call, outputs, upstream)
            upstream = [None if g is None else _rearranged(g) for g in upstream]
        watched = dict(zip(argument_names(expected.op, call), call.tensors(), strict=True))
        for name, gradient in zip(expected.outputs, upstream, strict=True):
            if gradient is not None:
                watched[f"the upstream gradient of {name}"] = gradient
        before = {name: storage_bytes(x).clone() for name, x in watched.items()}

        got = named_outputs(function(*call.args, **call.kwargs))
        expected.require_alike(got)
        disturb()
        if self.variant != "no-grad":
            differentiate = partial(backward, expected.op, call, dict(got), upstream)
            if self.variant == "retained":
                got |= self._second_backward(differentiate)
            else:
                got |= differentiate()

        changed = {name: storage_bytes(x) != before[name] for name, x in watched.items()}
        return got, [
            Measure(f"bytes overwritten in {name}", where.sum().item(), 0)
            for name, where in changed.items()
            if where.any()
        ]

    def _second_backward(
        self, differentiate: Callable[..., dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Refusing one is allowed, as PyTorch's selective checkpoints do. A wrong answer is not."""
        try:
            differentiate(retain=True)
            return differentiate()
        except RuntimeError as error:
            setting, reason = f"ops.{self.topic}", "it refuses a second backward"
            message = f"{setting} declines: {reason}"
            raise Declined(message, setting=setting, reason=reason) from error

    def _arguments(self, expected: Expectation) -> tuple[Call, Upstream]:
        """Fresh copies, so that no two results can share storage."""
        layouts: Iterator[str] = itertools.repeat("")
        if self.variant.startswith("layouts-"):
            layouts = itertools.islice(itertools.cycle(LAYOUTS), VARIANTS.index(self.variant), None)

        def copy(x: Tensor) -> Tensor:
            layout = next(layouts)
            return leaf(x, laid_out(x, layout) if layout else None)

        call = expected.call.map(copy)
        upstream = [None if g is None else copy(g) for g in expected.upstream]
        if self.variant == "summed":
            upstream = [None if g is None else g.new_ones(()).expand(g.shape) for g in upstream]
        learning = [x for x in call.tensors() if x.requires_grad]
        for x in {"first-frozen": learning[:1], "rest-frozen": learning[1:]}.get(self.variant, ()):
            x.requires_grad_(False)
        return call, upstream


def _overflows(expected: Expectation, function: Callable[..., Any]) -> bool:
    call = expected.call.map(leaf)
    outputs = named_outputs(function(*call.args, **call.kwargs))
    upstream = [None if g is None else torch.full_like(g, torch.inf) for g in expected.upstream]
    gradients = backward(expected.op, call, outputs, upstream)
    return not all(gradient.isfinite().all() for gradient in gradients.values())


def _rearranged(x: Tensor) -> Tensor:
    """Its rows stay whole if they can, or most implementations would copy it first."""
    return laid_out(x, "permuted" if x.ndim > 2 else "transposed")


def _reverse_in_place(call: Call) -> None:
    """Other values in the same tensors, as valid as the old ones. Doing it twice undoes it."""
    for x in call.tensors():
        if x.requires_grad:
            x.detach().copy_(x.detach().flip(list(range(x.ndim))))
