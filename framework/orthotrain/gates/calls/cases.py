"""Derives further cases from a new op's first case, by changing its values and its sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orthotrain.errors import Declined, UsageError
from orthotrain.gates.calls.context import OpContext
from orthotrain.gates.calls.evaluation import evaluate, leaf, random_upstream
from orthotrain.ops import BUILT_IN_OPS
from orthotrain.ops.contract import Case, Op, Property, Size
from orthotrain.ops.inputs import Call, Inputs

Make = Callable[[Inputs], Call]

# What each argument that takes a gradient is multiplied by. Squares of the large ones overflow
# fp16, and their exponentials overflow fp32. The small ones are where an epsilon matters.
EXTREMES = {"large-values": 300.0, "small-values": 1e-3, "zeros": 0.0}
# What each size becomes in turn. From each tuple, we take the first that the op accepts.
SIZES: list[tuple[Size, tuple[int, ...]]] = [
    ("small", (1,)),
    ("small", (128,)),
    ("small", (129, 130)),
    ("medium", (4099, 4100, 1031, 1032)),
]
MOST_ELEMENTS = 1 << 22  # in any tensor that the reference makes


@dataclass(frozen=True, kw_only=True)
class Extreme(Case):
    # In the case with small values, this makes the call before it was scaled down. A correct
    # formula may round at that call's scale, as a tanh built from a sigmoid does, so the bound
    # allows for fp32's rounding at that scale.
    ordinary: Make | None = None


def all_cases(context: OpContext, op: Op) -> list[Case | Property]:
    """The op's own cases, those derived from its first, and its properties."""

    def collect() -> list[Case | Property]:
        own = list(op.cases())
        derives = own and op.derive_cases and op.name not in BUILT_IN_OPS
        return [*own, *(_derived(context, op, own[0]) if derives else ()), *op.properties()]

    return context.cache.get(("cases", op.name), collect)


def extremes(case: Case) -> Iterator[Extreme]:
    """The same call on extreme values."""
    for name, factor in EXTREMES.items():
        make = partial(_scaled, case.make, factor)
        ordinary = case.make if 0 < factor < 1 else None
        yield Extreme(name, make, size=case.size, precisions=case.precisions, ordinary=ordinary)


def _derived(context: OpContext, op: Op, first: Case) -> Iterator[Case]:
    for case in extremes(first):
        make = partial(_if_defined, context, op, case.make)
        yield replace(case, name=f"auto-{case.name}", make=make)
    noting = _Resized(Inputs(context.device, torch.float32), 0, 0)
    first.make(noting)
    for old in sorted(noting.sizes - {0, 1}):
        for size, options in SIZES:
            new = next((x for x in options if _accepts(context, op, first.make, old, x)), old)
            if new != old:
                make = partial(_if_defined, context, op, partial(_resized, first.make, old, new))
                yield Case(f"auto-{old}-as-{new}", make, size=size, precisions=first.precisions)


def _scaled(make: Make, factor: float, draw: Inputs) -> Call:
    call = make(draw)
    learns = any(x.requires_grad for x in call.tensors())

    def scale(x: Tensor) -> Tensor:
        scales = x.requires_grad if learns else x.is_floating_point()
        return leaf(x, x.detach() * factor) if scales else x

    return call.map(scale)


def _if_defined(context: OpContext, op: Op, make: Make, draw: Inputs) -> Call:
    """The call, unless the op refuses it or its own reference isn't finite on it."""
    call = make(draw)
    try:
        op.check(*call.args, **call.kwargs)
    except UsageError as refusal:
        raise Declined(f"the op refuses this derived case: {refusal}") from refusal
    reference = getattr(context.references(draw.dtype), op.name)
    results = evaluate(op, reference, call.map(leaf), partial(random_upstream, draw))
    if not all(x.isfinite().all() for x in results.values() if isinstance(x, Tensor)):
        raise Declined("the op's own reference isn't finite on this derived case")
    return call


class _Resized(Inputs):
    """Draws as `like` would, but with `new` wherever a size is `old`."""

    def __init__(self, like: Inputs, old: int, new: int) -> None:
        vars(self).update(vars(like))
        self.old, self.new = old, new
        self.sizes: set[int] = set()  # every size that the case has drawn

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return super().normal(*self._changed(shape), mean=mean, std=std)

    def integers(self, *shape: int, below: int) -> Tensor:
        return super().integers(*self._changed(shape), below=self._size(below))

    def _changed(self, shape: tuple[int, ...]) -> list[int]:
        self.sizes.update(shape)
        return [self._size(size) for size in shape]

    def _size(self, size: int) -> int:
        return self.new if size == self.old else size


def _resized(make: Make, old: int, new: int, draw: Inputs) -> Call:
    return make(_Resized(draw, old, new))


def _accepts(context: OpContext, op: Op, make: Make, old: int, new: int) -> bool:
    """Whether the op is defined at this size, and its tensors stay small enough.

    It is tried on the CPU, where an index out of range only raises an exception. On a GPU it would
    make the device unusable.
    """
    cpu = torch.device("cpu")

    def largest_tensor(size: int) -> int:
        with _LargestTensor() as seen:
            call = _resized(make, old, size, Inputs(cpu, torch.float32))
            op.check(*call.args, **call.kwargs)
            getattr(context.references(torch.float32), op.name)(*call.args, **call.kwargs)
        return int(seen.elements)

    try:
        if new > 256:  # memory may grow as a power of the size, so see how it grows first
            small, large = largest_tensor(128), largest_tensor(256)
            power = torch.tensor(large / small).log2().ceil().item()
            if large * (new / 256) ** power > MOST_ELEMENTS:
                return False
        return largest_tensor(new) <= MOST_ELEMENTS
    except Exception:
        return False


class _LargestTensor(TorchFunctionMode):
    elements = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.elements = max(self.elements, result.numel())
        return result
