"""The variants of a case: the ways in which a model may call an implementation."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.errors import Declined
from orthotrain.gates.calls.evaluation import (
    Results,
    Upstream,
    backward,
    differentiable,
    evaluate,
    forward,
    gradients,
    leaf,
    named_tensors,
    random_upstream,
    require_alike,
)
from orthotrain.gates.calls.judge import Expectation
from orthotrain.measures import Measure, located
from orthotrain.ops.accumulation import accumulating
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.system.generators import GeneratorState

# The same values, laid out in memory in the ways that catch a kernel's assumptions.
LAYOUTS = "dense", "transposed", "sliced", "offset", "permuted", "stepped"
VARIANTS = (
    # Tensor i takes layout i + n, so each one meets every layout while the others differ from it.
    *(f"layouts-{n}" for n in range(len(LAYOUTS))),
    "no-grad",  # The call is made under torch.no_grad().
    "first-frozen",  # The first argument takes no gradient.
    "rest-frozen",  # Only the first argument takes a gradient.
    "each-frozen",  # Every other pattern of arguments is frozen.
    "updated",  # The arguments changed in place since an earlier call, as an optimizer does.
    "rearranged",  # The upstream gradients have other strides than in an earlier backward.
    "other-gpu",  # The current GPU is not the one that holds the tensors.
    "summed",  # The upstream gradient is that of `.sum()`, whose strides are all 0.
    "repeated",  # It is called twice, with other calls between each forward and its backward.
    "followed",  # Another call follows, and must leave this one's results alone.
    "retained",  # The graph is retained, and backward runs a second time.
    "accumulated",  # The arguments have gradients already, which it may take and add to.
    "faint",  # The upstream gradients are far below fp16's range, as in a mean over many tokens.
    "overflowed",  # The upstream gradients are infinite, which fp16's loss scaling must get to see.
    "signed",  # Many inputs are drawn in 16 bits, to see whether rounding leans one way.
)
# Those that also apply to an op's first case with dropout, where a mask can get lost or mixed up.
DROPOUT_VARIANTS = "repeated", "retained"
# Those that apply to an op that works in place, which has no backward.
IN_PLACE_VARIANTS = (
    *VARIANTS[: len(LAYOUTS)],
    *("updated", "other-gpu", "repeated", "followed", "signed"),
)
# With more arguments that take a gradient, each is frozen alone and is left unfrozen alone.
MAX_FOR_EVERY_PATTERN = 7


def frozen_sets(variant: str, expected: Expectation) -> list[list[str]]:
    """For each call that a variant makes, the arguments that take no gradient in it."""
    arguments = named_tensors(expected.op, expected.call)
    requiring_grad = [name for name, x in arguments.items() if x.requires_grad]
    first, rest = requiring_grad[:1], requiring_grad[1:]
    if variant != "each-frozen":
        return [{"first-frozen": first, "rest-frozen": rest}.get(variant, [])]
    count = len(requiring_grad)
    sizes = range(1, count) if count <= MAX_FOR_EVERY_PATTERN else (1, count - 1)
    patterns = (list(x) for size in sizes for x in itertools.combinations(requiring_grad, size))
    return [frozen for frozen in patterns if frozen not in (first, rest)] or [[]]


class VariantRun:
    """One call of `function` in one variant, forward and backward, on copies of the arguments.

    `other` makes another call of the same shapes, with its `draw`.
    """

    got: Results  # the outputs and the gradients
    before: GeneratorState  # as the call began

    def __init__(
        self,
        function: Callable[..., Any],
        expected: Expectation,
        variant: str,
        other: Callable[[], tuple[Call, Inputs]],
        frozen: Collection[str],
    ) -> None:
        self.function, self.expected, self.variant = function, expected, variant
        self.op, self._other = expected.op, other
        self.call, self.upstream = self._arguments()
        self.arguments = named_tensors(self.op, self.call)
        for name in frozen:
            self.arguments[name].requires_grad_(False)
        self.measures: list[Measure] = []  # side effects, such as an overwritten argument

    def perform(self, device: torch.device) -> "VariantRun":
        with torch.no_grad() if self.variant == "no-grad" else nullcontext():
            self._lead_up()
            watched = self.arguments | {
                f"the upstream gradient of {name}": gradient
                for name, gradient in zip(self.expected.outputs, self.upstream, strict=True)
                if gradient is not None
            }
            untouched = {name: storage_bytes(x).clone() for name, x in watched.items()}
            self.before = GeneratorState(device)
            self._forward_and_backward()
        written = {id(x) for x in self.op.written(self.call)}
        for name, x in watched.items():
            if id(x) in written:  # only the gaps between its elements must stay as they were
                place = x.shape, x.stride(), x.storage_offset()
                if x.numel():
                    untouched[name].view(x.dtype).as_strided(*place).copy_(x.detach())
            if changed := (storage_bytes(x) != untouched[name]).sum().item():
                self.measures.append(Measure(f"bytes overwritten in {name}", changed, 0))
        return self

    def without_gradients(self) -> Results:
        """The call's outputs with gradients off. A kernel may keep a separate cache for that."""
        with torch.no_grad():
            return forward(self.function, self.call)

    def _arguments(self) -> tuple[Call, Upstream]:
        """Fresh copies, so that no two results can share storage."""
        layouts: Iterator[str] = itertools.repeat("")
        if self.variant.startswith("layouts-"):
            layouts = itertools.islice(itertools.cycle(LAYOUTS), VARIANTS.index(self.variant), None)

        def copy(x: Tensor) -> Tensor:
            layout = next(layouts)
            return leaf(x, laid_out(x, layout) if layout else None)

        call = self.expected.call.map(copy)
        upstream = [None if g is None else copy(g) for g in self.expected.upstream]
        if self.variant == "summed":
            upstream = [None if g is None else g.new_ones(()).expand(g.shape) for g in upstream]
        if self.variant == "updated":
            call = call.map(lambda x: torch.nn.Parameter(x) if x.requires_grad else x)
        return call, upstream

    def _lead_up(self) -> None:
        """Make the variant's earlier calls, which may leave a stale cache or buffer behind."""
        if self.variant == "repeated":
            self._call_another()
        elif self.variant == "rearranged":
            self._rehearse()
            self.upstream = [None if g is None else _rearranged(g) for g in self.upstream]
        elif self.variant == "updated":
            # A write to `.data` leaves a weight's `_version` as it is, and so does the fused AdamW.
            tensors = [x.data if x.requires_grad else x for x in self.call.tensors()]
            originals = [x.clone() for x in tensors]
            for x, values in zip(tensors, originals, strict=True):
                x.copy_(_earlier(values))
            with suppress(AssertionError, ValueError):  # it may check the values that it is given
                self._rehearse()
                self.without_gradients()
            for x, values in zip(tensors, originals, strict=True):
                x.copy_(values)

    def _rehearse(self) -> None:
        backward(self.op, self.call, self._forward(), self.upstream)

    def _forward(self) -> Results:
        outputs = forward(self.function, self.call)
        require_alike(outputs, self.expected.outputs)
        return outputs

    def _forward_and_backward(self) -> None:
        outputs = self._forward()
        self.got = dict(outputs)
        differentiate = partial(backward, self.op, self.call, outputs, self.upstream)
        if self.variant == "repeated":
            self._call_another()
        if self.variant == "retained":
            self.got |= _second_backward(differentiate)
        elif self.variant == "followed":
            self._follow(differentiate)
        elif self.variant == "accumulated":
            self.got |= self._accumulate(outputs)
        elif self.variant != "no-grad":
            self.got |= differentiate()

    def _accumulate(self, outputs: Results) -> Results:
        """What backward adds to earlier gradients. Those cancel it, so the sum isn't rounded."""
        earlier = {}
        for name, x in self.arguments.items():
            want = self.expected.exact.tensors.get(f"grad {name}")
            if want is not None and x.dtype == torch.float32:
                earlier[f"grad {name}"] = before = (-want).to(x).nan_to_num(0, 0, 0)
                x.grad = before.clone()
        if live := differentiable(outputs, self.upstream):
            starts, upstream = zip(*live, strict=True)
            with accumulating(*starts):
                torch.autograd.backward(starts, upstream)
        sums = gradients(self.op, self.call)
        return sums | {name: sums[name].to_dense() - before for name, before in earlier.items()}

    def _call_another(self) -> None:
        """Call it on other values, once with a backward and once without."""
        call, draw = self._other()
        evaluate(self.op, self.function, call, partial(random_upstream, draw))
        self.function(*call.args, **call.kwargs)

    def _follow(self, differentiate: Callable[[], Results]) -> None:
        """Run backward, then check that another call leaves its outputs and gradients alone.

        `.grad` is often a copy, so hooks catch the very tensors that backward returned. Those
        matter, since autograd holds on to one while it waits for other uses of the same weight.
        """
        returned = {name: y for name, y in self.got.items() if isinstance(y, Tensor)}
        for name, x in self.arguments.items():
            if x.requires_grad:
                x.register_hook(partial(returned.__setitem__, f"grad {name}"))
        self.got |= differentiate()
        copies = {name: x.detach().clone() for name, x in returned.items() if x is not None}
        self._call_another()
        for name, copy in copies.items():
            what = f"{name}, values that a later call overwrote"
            self.measures.append(changes(what, returned[name], copy))


def _earlier(x: Tensor) -> Tensor:
    """Other values, which are still valid as indices, lengths or sorted offsets."""
    if x.is_floating_point():
        return x.double().flip(list(range(x.ndim))) / 2
    if x.dtype == torch.bool:
        return ~x if x.ndim else x  # a flag may turn the whole call off
    halved = x.long().where(x.long() < 2, x.long() // 2)
    is_sorted = x.ndim < 2 and torch.equal(halved, halved.sort().values)
    return halved if is_sorted else halved.roll(1)


def changes(what: str, a: Tensor, b: Tensor) -> Measure:
    """How many values differ at all."""
    differs = (a != b) & ~(a.isnan() & b.isnan())
    return located(what, differs.sum().item(), 0, differs.float())


def _second_backward(differentiate: Callable[..., Results]) -> Results:
    """Run backward twice. The second may raise, as under a selective checkpoint."""
    try:
        differentiate(retain=True)
        return differentiate()
    except RuntimeError as error:
        raise RefusedSecondBackward("it refuses a second backward") from error


class RefusedSecondBackward(Declined):
    pass


def _rearranged(x: Tensor) -> Tensor:
    """`x` with other strides. Rows stay dense if possible, since kernels copy any other layout."""
    return laid_out(x, "permuted" if x.ndim > 2 else "transposed")


def laid_out(x: Tensor, layout: str) -> Tensor:
    """A copy of `x`. The gaps in a float tensor hold NaN, so that reading one shows."""
    axes = list(range(x.ndim))  # from the largest stride to the smallest
    if layout == "transposed":
        axes.reverse()
    elif layout == "permuted" and x.ndim > 2:  # as when heads are split off a projection
        axes[-3], axes[-2] = axes[-2], axes[-3]
    strides, extent = [0] * x.ndim, 2 if layout == "stepped" else 1
    for axis in reversed(axes):
        padded = layout == "stepped" or (layout == "sliced" and axis == x.ndim - 1)
        strides[axis] = extent
        extent *= max(1, x.shape[axis]) + 3 * padded
    offset = int(layout == "offset")  # by one element, which breaks any alignment
    size, filler = (extent + 64 * offset) * x.itemsize, 0xFF if x.is_floating_point() else 0
    storage = torch.full((size,), filler, dtype=torch.uint8, device=x.device).view(x.dtype)
    return storage.as_strided(x.shape, strides, offset).copy_(x.detach())


def storage_bytes(x: Tensor) -> Tensor:
    """A view of all the memory behind `x`, gaps included."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
