"""The types that define an op, and the functions that validate its arguments."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from orthotrain.errors import UsageError
from orthotrain.measures import Measure, shape_and_dtype
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.pieces import Splitter, one_piece

# The size of a case. Small cases always run, medium ones from gate.level=default up, and large ones
# only at gate.level=full.
Size = Literal["small", "medium", "large"]
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
COARSE_EPSILONS = {"tf32": 2.0**-10, "bf16": 2.0**-7, "fp8": 2.0**-3}  # by `computes_in`


@dataclass(frozen=True)
class Request:
    """What an implementation is asked to serve: a whole run before it starts, or one call."""

    device: torch.device
    dtype: torch.dtype  # of the activations
    p: float = 0.0  # the dropout probability, in an op that has one
    head_dim: int | None = None  # in an op that works on heads
    width: int | None = None  # the length of a row, in an op that works on rows
    arguments: frozenset[str] = frozenset()  # the op's later arguments that are in use
    own_masks: bool = False  # whether the caller accepts dropout masks other than the contract's


@dataclass(frozen=True)
class Case:
    """Arguments on which the gates compare an implementation with the reference."""

    name: str
    make: Callable[[Inputs], Call]
    _: KW_ONLY
    size: Size = "small"
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp16")
    # Also try it in every memory layout and way of calling, as an op's first case always is.
    varied: bool = False


@dataclass(frozen=True)
class Property:
    """Something that must hold of an implementation, and that one comparison can't show."""

    name: str
    measure: Callable[[Callable[..., Any], Inputs], Iterable[Measure]]  # given the implementation
    _: KW_ONLY
    size: Size = "small"
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp16")
    # Whether it applies to the implementation of this name on this type of device.
    binds: Callable[[str, str], bool] = lambda name, device: True
    # Whether it needs the contract's masks, so that one with `own_masks=True` skips it.
    contract_masks: bool = False
    # Whether it tests the randomness of masks. No other check does that for an implementation with
    # `own_masks=True`, so such an implementation gets it at every level, and in preflight.
    judges_masks: bool = False


@dataclass(frozen=True)
class Workload:
    """Arguments on which `orthotrain bench` times an op."""

    name: str
    make: Callable[[Inputs], Call]
    flops: float = 0  # the least that forward's and backward's matrix products must take
    elements_moved: float = 0  # activations that forward and backward must read or write


class Parts(Protocol):
    """The `ops` through which a fusion's reference calls its parts, as in `ops.swiglu(a, b)`."""

    def __getattr__(self, op: str) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Exact:
    """One call of an op's reference, in float64."""

    arguments: dict[str, Any]  # by name, in the signature's order and with its defaults
    upstream: list[Tensor | None]  # the gradient given to each output
    tensors: dict[str, Tensor]  # "output" (or "output 0", "output 1") and "grad <argument>"
    dtype: torch.dtype  # the working dtype of the implementation under test
    computes_in: str | None = None  # the coarser type that it declares

    @property
    def epsilon(self) -> float:
        """Of the coarsest type that any value may be held in. TF32 and FP8 hold only operands."""
        held = COARSE_EPSILONS["bf16"] if self.computes_in == "bf16" else 0.0
        return max(torch.finfo(self.dtype).eps, held)


@dataclass(frozen=True, kw_only=True)
class Op:
    """A contract that implementations honour. It needs only `name`, `reference` and `cases`."""

    name: str
    # What the op computes, in plain PyTorch, for every float dtype up to float64. Its signature is
    # the op's. A fusion's reference also takes `ops`, and calls its parts through it.
    reference: Callable[..., Any]
    cases: Callable[[], Iterable[Case]]
    # Takes the op's arguments, raises UsageError on bad ones, and may describe them as a Request.
    check: Callable[..., Request | None] = lambda *args, **kwargs: None
    # Optional keywords, such as those added after implementations were written. Each is passed only
    # when it is used, and an implementation whose signature lacks one declines such a call.
    later_arguments: tuple[str, ...] = ()
    # For an optimizer's update: the arguments that it overwrites, each a tensor or a list of them.
    # An implementation returns nothing, and those tensors count as its outputs, in this order.
    writes: tuple[str, ...] = ()
    # The smaller ops that a fusion is made of.
    parts: tuple[str, ...] = ()
    # Whether a call reaches this part, given the later arguments that it uses.
    uses_part: Callable[[str, Collection[str]], bool] = lambda part, arguments: True
    # The implementation that the gates compare all others with.
    baseline: str = "composed"
    properties: Callable[[], Iterable[Property]] = lambda: ()
    # The next three change the bounds in docs/kernels-reference.md, where those don't suit.
    # A version of the reference that rounds as a sound kernel may. Its error sets the bounds.
    yardstick: Callable[..., Any] | None = None
    # The error that each tensor may have on top of that.
    floors: Callable[[Exact], Mapping[str, float]] | None = None
    # Further measures that the results must satisfy.
    limits: Callable[[Exact, Mapping[str, Tensor]], Iterable[Measure]] = lambda exact, got: ()
    # For an op with dropout: returns the mask that an implementation draws for a call, or None if
    # the call needs none. It is given the implementation as a function that draws the same mask
    # each time, and it may call that function on other values.
    read_mask: Callable[[Callable[..., Any], Call], Tensor | None] | None = None
    # How preflight and audits split a large call, so that its reference fits in memory.
    pieces: Splitter = one_piece
    # Whether a plugin's op is also tried on its first case at extreme values and at other sizes.
    derive_cases: bool = True
    # Sizes to benchmark, given the device's type.
    workloads: Callable[[str], Iterable[Workload]] = lambda device: ()

    def written(self, call: Call) -> list[Tensor]:
        """The tensors that a call overwrites."""
        arguments = call.named(self.reference) if self.writes else {}
        return Call(*(arguments[name] for name in self.writes)).tensors()

    def with_outputs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an in-place op's implementation so that it returns the tensors it overwrites."""

        def returning(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            function(*args, **kwargs)
            return tuple(self.written(Call(*args, **kwargs)))

        return returning if self.writes else function

    def parts_in_use(self, arguments: Collection[str]) -> tuple[str, ...]:
        """The parts that a call with these later arguments reaches."""
        return tuple(part for part in self.parts if self.uses_part(part, arguments))

    def arguments_in_use(self, keywords: Mapping[str, Any]) -> frozenset[str]:
        """The later arguments that a call's keywords set to something other than the default."""
        parameters = inspect.signature(self.reference).parameters
        given = keywords.keys() & self.later_arguments
        return frozenset(x for x in given if not is_default(keywords[x], parameters[x].default))


def is_default(value: Any, default: Any) -> bool:
    return not isinstance(value, Tensor) and value == default


def expect(holds: bool, op: str, expectation: str, **tensors: Tensor | None) -> None:
    """Refuse a call to `op` unless `holds`, and describe the tensors at fault."""
    if not holds:
        got = ", ".join(
            f"{name} {shape_and_dtype(x)} on {x.device}"
            for name, x in tensors.items()
            if x is not None
        )
        raise UsageError(f"{op} expects {expectation}, but got {got}.")


def expect_floats(op: str, activations: dict[str, Tensor], **weights: Tensor | None) -> None:
    """Require activations of one float dtype, and weights of that dtype or fp32, on one device."""
    first = next(iter(activations.values()))
    dtype, device = first.dtype, first.device
    # Every call of every op comes here, so a message is put together only for a fault.
    if dtype not in FLOATS:
        expect(False, op, "fp16, bf16, fp32 or fp64 input", **activations)
    for x in activations.values():
        if x.dtype != dtype or x.device != device:
            expect(False, op, "activations of one dtype on one device", **activations)
    for name, weight in weights.items():
        if weight is not None and (
            weight.dtype not in (dtype, torch.float32) or weight.device != device
        ):
            expectation = f"{name} on the activations' device, in their dtype or fp32"
            expect(False, op, expectation, **activations, **{name: weight})


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that ops compute in: at least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
