"""Derives further cases from one case of a new op, by changing its values and its sizes."""

import fnmatch
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orthotrain import Call, Case, Declined, Inputs, Op, UsageError
from orthotrain.gates import (
    DerivedCase,
    OpContext,
    evaluate,
    forward,
    is_wide_float,
    largest,
    largest_finite,
    leaf,
    named_tensors,
    one_line,
    plain_state,
    random_upstream,
    rms,
)

Make = Callable[[Inputs], Call]
# Gives a tensor's new values, from its old ones in fp32, its number and the working dtype.
Change = Callable[[Tensor, int, torch.dtype], Tensor]

# Squares of the large values overflow fp16, and their exponentials overflow fp32. The small ones
# are where an epsilon matters.
SCALES = {"large-values": 300.0, "small-values": 1e-3}
# What each size becomes in turn. From each tuple, we take the first that the op accepts.
ROUND_SIZES = 4096, 2048, 512  # for a kernel that takes no others
SIZES: list[tuple[str, tuple[int, ...]]] = [
    ("small", (1,)),
    ("small", (128,)),
    ("small", (129, 130)),
    ("medium", (4099, 4100, 1031, 1032, 259, 260)),
    ("medium", ROUND_SIZES),
]
MOST_ELEMENTS = 1 << 22  # in any tensor that the reference makes, unless the first case has more
MOST_ZEROED = 6  # arguments that get cases in which they alone are zero, or aren't
DIVERGED = 1e19  # a result's square would overflow fp32
CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class Example(Case):
    """A case to derive others from, wherever it stands among its op's."""

    prefix: str  # of their names


def derived_cases(op: Op, cases: list[Case], context: OpContext) -> list[Case]:
    """The cases derived from each `Example`, or else from the first case."""
    sources: list[tuple[Case, str]] = [(x, x.prefix) for x in cases if isinstance(x, Example)]
    sources = sources or [(cases[0], "auto-")]
    with plain_state(context.device), warnings.catch_warnings(action="ignore"):
        return [x for case, prefix in sources for x in _derived(context, op, case, prefix)]


def _derived(context: OpContext, op: Op, first: Case, prefix: str) -> Iterator[Case]:
    with _Resizing(_Place(0), 0) as noting:
        example = first.make(Inputs(CPU, torch.float32))
    is_finite = _trouble(context, op, first.make, Inputs(context.device, torch.float32)) is None

    def case(name: str, make: Make, **fields: Any) -> Case:
        make = partial(_if_defined, context, op, make, is_finite)
        return DerivedCase(prefix + name, make, precisions=first.precisions, **fields)

    for name, change in _changes(op, example).items():
        make = partial(_revalued, first.make, change)
        flags = {"scale": SCALES.get(name, 1.0), "ties": name == "tied"}
        yield case(name, make, size=first.size, ordinary=(first.make,), **flags)
    if any(type(x) is float for x in (*example.args, *example.kwargs.values())):
        yield case("halved-numbers", lambda draw: first.make(draw).map(_half, float), resized=True)
    limit = max(MOST_ELEMENTS, *(x.numel() for x in example.tensors()), 0)
    for size, place, options in _places(noting.shapes):
        if size == "medium" and not _is_wanted(context, [prefix + place.name(x) for x in options]):
            continue
        for new, at_size in _resizings(first.make, place, options):
            if new == place.old or not _accepts(context, op, at_size, place.old, new, limit):
                continue
            make = partial(at_size, new)
            if place.tensor and not _reads_everything(context, op, make):
                continue
            ordinary: tuple[Make, ...] = ()
            if new == 1:
                ordinary = first.make, partial(_repeated, context, op, first.make, make)
            elif options == ROUND_SIZES:  # a long sum of centred values hides a narrow accumulator
                make = partial(_revalued, make, _off_centre)
            yield case(place.name(new), make, size=size, ordinary=ordinary, resized=True)
            break


def _is_wanted(context: OpContext, names: list[str]) -> bool:
    """Whether the gate would run a medium case of one of these names. Finding its size is slow."""
    pattern = context.gate.case
    return bool(fnmatch.filter(names, pattern)) if pattern else context.level != "brief"


def _repeated(context: OpContext, op: Op, given: Make, at_one: Make, draw: Inputs) -> Call:
    """The given call with the values that it has at a size of 1, repeated along that axis.

    A result that cancels to zero at that size, as a norm's gradient does, shows its terms here.
    """
    few, call = iter(at_one(draw).tensors()), given(draw)

    def repeat(x: Tensor) -> Tensor:
        values = next(few).detach()
        return leaf(x, values.expand_as(x).clone()) if is_wide_float(x) else x

    with suppress(RuntimeError, StopIteration):  # its shapes may differ in other ways too
        repeated = call.map(repeat)
        if not _trouble(context, op, lambda _: repeated, draw):
            return repeated
    return call


def _reads_everything(context: OpContext, op: Op, make: Make) -> bool:
    """Whether the results depend on the last value of each float tensor.

    A reference that loops over one tensor's length, or ignores an `out`, accepts sizes that don't
    fit together.
    """
    call = make(Inputs(CPU, torch.float32)).map(Tensor.detach)
    for number, x in ((n, x) for n, x in enumerate(call.tensors()) if is_wide_float(x)):
        with suppress(Exception):
            poisoned = call.map(Tensor.clone)
            poisoned.tensors()[number][(-1,) * x.ndim] = torch.nan
            results = forward(getattr(context.references(torch.float32), op.name), poisoned)
            if any(y.isnan().any() for y in results.values() if isinstance(y, Tensor)):
                continue
        return False
    return True


def _off_centre(x: Tensor, *_: object) -> Tensor:
    return x + rms(x.nan_to_num(0, 0, 0)) if _has_both_signs(x) else x


def _has_both_signs(x: Tensor) -> bool:
    return bool((x > 0).any() and (x < 0).any())


def _scaled(scale: float, x: Tensor, *_: object) -> Tensor:
    return x * scale


def _half(x: float) -> float:
    return x / 2


def _changes(op: Op, example: Call) -> dict[str, Change]:
    """The changes of values to try, by name."""
    chosen = _changeable(example)
    names = list(named_tensors(op, example))
    # Where only some tensors have one sign, as a decay or a probability has, it is their domain.
    free = [n for n, x in chosen.items() if _has_both_signs(x)] or list(chosen)

    def signed(change: Change) -> Change:
        return lambda x, n, dtype: change(x, n, dtype) if n in free else x

    def shifted(*signs: int) -> Change:
        """By enough that E[x²] - E[x]² cancels, and downwards by enough that exp() underflows."""

        def shift(x: Tensor, n: int, dtype: torch.dtype) -> Tensor:
            up, down = (1000, -1000) if dtype == torch.float32 else (16, -128)
            sign = signs[free.index(n) % len(signs)]
            return x + (up if sign > 0 else down) * max(1.0, rms(x.nan_to_num(0, 0, 0)))

        return signed(shift)

    def zeroed(numbers: set[int]) -> Change:
        return lambda x, n, _: torch.zeros_like(x) if n in numbers else x

    changes: dict[str, Change] = {
        **{name: partial(_scaled, scale) for name, scale in SCALES.items()},
        "zeros": lambda x, *_: torch.zeros_like(x),
        "shifted-up": shifted(1),
        "shifted-down": shifted(-1),
        "positive": signed(lambda x, *_: x.abs()),
        "negative": signed(lambda x, *_: -x.abs()),
        "tied": signed(lambda x, *_: _few_levels(x)),
    }
    if len(free) > 1:
        changes["shifted-apart"] = shifted(1, -1)
    for number in list(chosen)[:MOST_ZEROED] if len(chosen) > 1 else ():
        name = "".join(x if x.isalnum() else "-" for x in names[number]).strip("-")
        changes[f"zero-{name}"] = zeroed({number})
        if len(chosen) > 2:  # an epsilon counts only once all the terms beside it vanish
            changes[f"zero-all-but-{name}"] = zeroed(chosen.keys() - {number})
    return changes if chosen else {}


def _few_levels(x: Tensor) -> Tensor:
    """Four levels of the same signs and size, so that the largest value is nearly always tied."""
    step = rms(x.nan_to_num(0, 0, 0))
    return x.sign() * step * torch.where(x.abs() > step, 1.5, 0.5)


def _changeable(call: Call) -> dict[int, Tensor]:
    """The first tensor and those that take a gradient, or all if none does, by their number."""
    floats = {n: x for n, x in enumerate(call.tensors()) if is_wide_float(x)}
    learns = any(x.requires_grad for x in floats.values())
    return {n: x for n, x in floats.items() if x.requires_grad or not learns or n == 0}


def _revalued(make: Make, change: Change, draw: Inputs) -> Call:
    call = make(draw)
    chosen, numbers = _changeable(call), iter(range(len(call.tensors())))

    def revalue(x: Tensor) -> Tensor:
        if (number := next(numbers)) not in chosen:
            return x
        values = change(x.detach().float(), number, draw.dtype).to(x.dtype)
        return leaf(x, values.where(x.isfinite(), x.detach()))  # a mask's -inf stays

    return call.map(revalue)


def _if_defined(context: OpContext, op: Op, make: Make, is_finite: bool, draw: Inputs) -> Call:
    """The call, unless the op refuses it or its own reference isn't finite on it."""
    call = make(draw)
    if trouble := _trouble(context, op, lambda _: call, draw, must_be_finite=is_finite):
        raise Declined(f"{trouble} on this derived case")
    return call


def _trouble(
    context: OpContext, op: Op, make: Make, draw: Inputs, *, must_be_finite: bool = True
) -> str | None:
    call, reference = make(draw), getattr(context.references(draw.dtype), op.name)
    try:
        op.check(*call.args, **call.kwargs)
        results = evaluate(op, reference, call.map(leaf), partial(random_upstream, draw))
    except UsageError as refusal:
        return f"the op refuses ({refusal})"
    except Exception as error:
        return f"the reference raised {one_line(error)}"
    size = largest if must_be_finite else largest_finite
    if all(size(x.double()) < DIVERGED for x in results.values() if isinstance(x, Tensor)):
        return None
    return "the reference itself isn't finite"


@dataclass(frozen=True)
class _Place:
    """Where a size changes: wherever it is `old`, or only on one axis or in one tensor."""

    old: int
    axis: int | None = None  # from the end
    tensor: int | None = None  # from 1, in the order in which they are made

    @property
    def is_everywhere(self) -> bool:
        """Whether a count or an integer argument may follow it. A 1 there is seldom a size."""
        return self.old > 1 and not (self.axis or self.tensor)

    def name(self, new: int) -> str:
        within = f"-on-axis{self.axis}" if self.axis else f"-in-tensor-{self.tensor}"
        return f"{self.old}-as-{new}" + (within if self.axis or self.tensor else "")


def _places(shapes: list[tuple[int, ...]]) -> Iterator[tuple[str, _Place, tuple[int, ...]]]:
    """Each place to change, with the case's `size` and the sizes to try there.

    Sizes that are equal in the example may be so by chance. When they part, none becomes 1, and a 1
    becomes no other size of the call, since the reference might then only be broadcasting.
    """
    sizes = {size for shape in shapes for size in shape}
    if 1 in sizes:
        yield "small", _Place(1), tuple(x for x in (3, 2, 4, 5) if x not in sizes)
    for old in sorted(sizes - {0, 1}):
        yield from ((size, _Place(old), options) for size, options in SIZES)
        twice = [shape for shape in shapes if shape.count(old) > 1]
        axes = {n - len(shape) for shape in twice for n, size in enumerate(shape) if size == old}
        for axis in sorted(axes):
            yield from ((size, _Place(old, axis), options) for size, options in SIZES[1:])
        holders = [n for n, shape in enumerate(shapes, start=1) if old in shape]
        for tensor in holders if len(holders) > 1 and old > 3 else ():
            yield "small", _Place(old, tensor=tensor), (old // 2,)


def _resizings(
    make: Make, place: _Place, options: tuple[int, ...]
) -> Iterator[tuple[int, Callable[[int, Inputs], Call]]]:
    """Each new size with a way to make the call at any size.

    An integer argument that equals the old size probably is that size, so that is tried first.
    """

    def resized(integers_too: bool, new: int, draw: Inputs) -> Call:
        with _Resizing(place, new):
            call = make(draw)
        return call.map(lambda x: new if x == place.old and integers_too else x, int)

    for new in options:
        for integers_too in (True, False) if place.is_everywhere else (False,):
            yield new, partial(resized, integers_too)


class _Resizing(TorchFunctionMode):
    """Gives new tensors the size `new` in one place."""

    SHAPED = torch.randn, torch.rand, torch.zeros, torch.ones, torch.empty  # take sizes or a shape
    COUNTED = torch.randint, torch.full, torch.arange, torch.randperm, torch.eye, torch.normal

    def __init__(self, place: _Place, new: int) -> None:
        self.place, self.new = place, new
        self.shapes: list[tuple[int, ...]] = []  # all that were asked for

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in self.SHAPED and args and isinstance(args[0], int):
            args = (args,)
        if func in self.SHAPED or func in self.COUNTED:
            count = 1 if func is torch.full else len(args)  # its second argument is a value
            args = (*map(self._changed, args[:count]), *args[count:])
            kwargs |= {key: self._changed(kwargs[key]) for key in kwargs.keys() & {"size", "high"}}
        return func(*args, **kwargs)

    def _changed(self, given: Any) -> Any:
        place, new = self.place, self.new
        if not isinstance(given, tuple | list):  # a count, such as that of the classes
            return (
                new if type(given) is int and given == place.old and place.is_everywhere else given
            )
        self.shapes.append(tuple(given))
        if place.tensor not in (len(self.shapes), None):
            return given
        sizes = enumerate(given, start=-len(given))
        return [new if x == place.old and place.axis in (n, None) else x for n, x in sizes]


def _accepts(
    context: OpContext, op: Op, make: Callable[[int, Inputs], Call], old: int, new: int, limit: int
) -> bool:
    """Whether the op is defined at this size, and its tensors stay small enough.

    It is tried on the CPU, where an index out of range only raises an exception. On a GPU it would
    make the device unusable.
    """

    def largest_tensor(size: int) -> int:
        with _LargestTensor() as seen, torch.no_grad():
            call = make(size, Inputs(CPU, torch.float32))
            # Lengths or offsets that were written for the old size would point past a smaller one.
            indices = (x for x in call.tensors() if x.dtype in (torch.int32, torch.int64))
            if size == new and any(new < largest(x) <= old for x in indices):
                raise IndexError
            op.check(*call.args, **call.kwargs)
            getattr(context.references(torch.float32), op.name)(*call.args, **call.kwargs)
        return int(seen.elements)

    try:
        if new > 256:  # memory may grow as a power of the size, so see how it grows first
            small, large = largest_tensor(128), largest_tensor(256)
            power = torch.tensor(large / small).log2().ceil().item()
            if large * (new / 256) ** power > limit:
                return False
        return largest_tensor(new) <= limit
    except Exception:
        return False


class _LargestTensor(TorchFunctionMode):
    elements = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.elements = max(self.elements, result.numel())
        return result
