"""Any function or module with its reference, made into an op that the gates can judge."""

import copy
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from orthotrain.config import Config, TrainerConfig, require
from orthotrain.errors import Declined, UsageError, one_line
from orthotrain.gates.calls.arithmetic import in_float64, is_wide_float
from orthotrain.gates.calls.cases import Make, derived
from orthotrain.gates.calls.context import PRECISION, OpContext, dtype_of
from orthotrain.gates.calls.evaluation import (
    Results,
    backward,
    forward,
    leaf,
    named_outputs,
    random_upstream,
    require_alike,
)
from orthotrain.gates.calls.judge import BYTES_PER_ELEMENT, Judge
from orthotrain.gates.calls.memory import guarding
from orthotrain.gates.config import GateConfig
from orthotrain.gates.engine.checks import Mismatch
from orthotrain.gates.engine.state import plain_state
from orthotrain.hookspecs import hookimpl
from orthotrain.measures import Measure
from orthotrain.ops.contract import COARSE_EPSILONS, Case, Op
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.registry import Implementation, Registry
from orthotrain.system.generators import seeded
from orthotrain.training.memory import capacity

Function = Callable[..., Any]

OP, MINE = "function", "mine"
OWN = "self."  # a module's parameters join the call's keywords under this prefix
REFUSALS = AssertionError, NotImplementedError, ValueError, TypeError  # errors raised on purpose
NO_GRADIENT = (
    "no tensor of the call takes a gradient, so no gradient was checked. To check backward, draw "
    "its arguments with draw.activation(...) or draw.weight(...)"
)


@dataclass(frozen=True)
class Kernel:
    """A function or a module to gate, with its contract. `gate_function` describes the fields."""

    function: Function
    reference: Function
    make: Make | Sequence[Make]
    _: KW_ONLY
    writes: Sequence[str | int] = ()
    computes_in: str | None = None
    repeatable: bool = True
    precision: str = "auto"

    def __post_init__(self) -> None:
        for name in "function", "reference":
            require(callable(getattr(self, name)), name, getattr(self, name), "a function")
        fits = self.makes and all(map(callable, self.makes))
        require(bool(fits), "make", self.make, "a function, or a list of them")
        fits = isinstance(self.writes, tuple | list)
        require(fits, "writes", self.writes, 'a tuple of names or positions, such as ("out",)')
        known = self.computes_in in (None, *COARSE_EPSILONS)
        require(known, "computes_in", self.computes_in, "tf32, bf16 or fp8")

    @property
    def makes(self) -> list[Make]:
        return list(self.make) if isinstance(self.make, list | tuple) else [self.make]  # type: ignore[list-item]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


class Side:
    """The function or the reference as a pure function, which returns all that it changes."""

    def __init__(self, function: Function, writes: dict[str | int, set[str | int]]) -> None:
        self.function = _own_copy(function) if isinstance(function, nn.Module) else function
        self.writes = writes  # for each, the name and the position by which it may be passed
        self.parameters: dict[str, nn.Parameter] = {}  # its own, by their keyword in a call
        self.buffers = _named(self.function, nn.Module.named_buffers)
        self.compared: list[str | int] = []  # the written arguments and buffers that are outputs
        self.detached: set[int] = set()  # the numbers of the outputs that take no gradient
        self._places = list(_places(self.function))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(Call(*args, **kwargs))

    def run(self, call: Call, invoke: Function = operator.call) -> Any:
        """The outputs. `invoke(function, *args, **kwargs)` makes the call, and may time it."""
        returned, written = self.changes(call, invoke)
        if not (self.writes or self.compared or self.detached):
            return returned
        outputs = [y for y in tree_leaves(returned) if y is not None or not self.writes]
        for x in tree_leaves([written[key] for key in self.compared]):
            same = [y for y in outputs if isinstance(y, Tensor) and y.is_set_to(x)]
            outputs = [y for y in outputs if all(y is not one for one in same)] + [(*same, x)[0]]
        outputs = outputs or tree_leaves([written[key] for key in self.writes])
        if self.writes:  # backward may write there again
            outputs = tree_map_only(Tensor, torch.clone, outputs)
        return [y.detach() if n in self.detached else y for n, y in enumerate(outputs)]

    def changes(self, call: Call, invoke: Function) -> tuple[Any, dict[str | int, Any]]:
        """What it returns, and the copies that it was given of what it may write."""
        given: dict[Any, Any] = dict(enumerate(call.args)) | call.kwargs
        first = next((x for x in call.tensors() if is_wide_float(x)), call.tensors()[0])
        written: dict[str | int, Any] = {
            name: x.to(
                first if is_wide_float(x) and is_wide_float(first) else first.device, copy=True
            )
            for name, x in self.buffers.items()
        }
        own = {name: given.pop(name) for name in self.parameters} | written
        for holder, key, name in self._places:
            holder[key] = own[name]
        for write, spellings in self.writes.items():
            for at in spellings & given.keys():
                written[write] = given[at] = tree_map_only(Tensor, _with_its_strides, given[at])
        args = [given.pop(n) for n in range(len(call.args))]
        return invoke(self.function, *args, **given), written

    def take_parameters(self, names: dict[str, str]) -> None:
        """Take each of its own parameters from the keyword that `names` gives for it."""
        own = _named(self.function, nn.Module.named_parameters)
        self.parameters = {names[name]: x for name, x in own.items()}
        self._places = [(holder, key, names.get(x, x)) for holder, key, x in self._places]


class PreparedKernel:
    """A kernel after one trial of each call, which shows what can be asked of it.

    Raises `UsageError` for a mistake in `make` or the reference, so that the function isn't blamed.
    """

    def __init__(
        self, kernel: Kernel, *, device: str = "auto", seed: int = 0, gate: GateConfig | None = None
    ) -> None:
        signature = _signature(kernel.reference) or _signature(kernel.function)
        writes = _spellings(kernel.writes, _signature(kernel.function), signature)
        self.function, self.reference = (
            Side(kernel.function, writes),
            Side(kernel.reference, writes),
        )
        self._parameters = _share_parameters(self.function, self.reference)
        self.not_checked: dict[str, str] = {}
        self._learns, self._has_run = True, False
        # For a `make` that doesn't give the working dtype, which of its tensors are cast to it.
        self._casts: dict[tuple[Make, torch.dtype], Callable[[Tensor], bool]] = {}
        self.examples: list[Case] = []  # one for each `make`

        reference = _with_signature(self.reference, signature, bool(self._parameters))
        self.op = Op(name=OP, reference=reference, cases=self._cases, derive_cases=False)
        fields: Any = {"computes_in": kernel.computes_in, "repeatable": kernel.repeatable}
        offer = Implementation(OP, MINE, self.function, **fields)
        plugin = SimpleNamespace(
            orthotrain_ops=hookimpl(lambda: [self.op]),
            orthotrain_implementations=hookimpl(lambda: [offer]),
        )
        trainer = TrainerConfig(device=device, precision=kernel.precision)
        config = Config(seed=seed, trainer=trainer, ops={OP: MINE})
        self.context = OpContext(config, gate or GateConfig(), Registry({"gate_function": plugin}))
        self.context.level = self.context.gate.level  # an op's is brief in the interpreter
        self.device, self._derived = self.context.device, list[Case]()
        with plain_state(self.device):
            for number, make in enumerate(kernel.makes, start=1):
                self._add_example("given" if number == 1 else f"given-{number}", make)
            for example in self.examples:
                prefix = "" if example.name == "given" else f"{example.name}-"
                self._derived += derived(self.context, self.op, example, prefix)
        if kernel.precision == "auto" and "bf16" not in self.context.precisions:
            self.not_checked["bf16"] = "this device, or Triton's interpreter, has no sound bf16"

    def draw(self, precision: str, seed: int) -> tuple[Call, Inputs]:
        """The first example's call on fresh values, and the source of further ones."""
        draw = Inputs(self.device, dtype_of({PRECISION: precision}), seed)
        return self.examples[0].make(draw), draw

    def measure(
        self,
        call: Call,
        precision: str,
        outputs: Sequence[Any],
        upstream: Sequence[Tensor | None],  # for each output
        gradients: Sequence[Tensor],  # of each tensor in the call that takes one
    ) -> list[Measure]:
        """Judge a call that was made outside the gates."""
        judge = Judge(
            self.context.ops({f"ops.{OP}": MINE, PRECISION: precision}), self.context.registry
        )
        with plain_state(self.device):
            expected, got = (
                judge.expect(self.op, call, lambda _: list(upstream)),
                named_outputs(outputs),
            )
            try:
                require_alike(got, expected.outputs)
            except Mismatch as mismatch:
                return [Measure(str(mismatch), torch.inf, 0)]
            names = (name for name in expected.yardstick if name not in got)
            return judge.compare(expected, got | dict(zip(names, gradients, strict=False)))

    def _cases(self) -> list[Case]:
        return [*self.examples, *self._derived]

    def _call(self, make: Make, draw: Inputs) -> Call:
        """What `make` gives, with a module's parameters, on the device and in the working dtype."""
        with seeded(draw.seed, 0, "make", draw.device), guarding(draw.device):
            call = make(draw)
        if not (isinstance(call, Call) and call.tensors()):
            raise UsageError("make(draw) must return an orthotrain.Call(...) that holds a tensor.")
        casts = self._casts.get((make, draw.dtype), lambda x: False)

        def place(x: Tensor, cast: bool) -> Tensor:
            dtype = draw.dtype if cast and x.dtype == torch.float32 else x.dtype
            return leaf(x, x.detach().to(draw.device, dtype, copy=True)).requires_grad_(
                x.requires_grad and self._learns
            )

        call = call.map(lambda x: place(x, casts(x)))
        call.kwargs |= {name: place(x, True) for name, x in self._parameters.items()}
        return call

    def _add_example(self, name: str, make: Make) -> None:
        self._vet(self._call(make, Inputs(self.device, torch.float32)))
        served, refused = [], {}
        for precision in self.context.precisions:
            thing = precision if name == "given" else f"{name} in {precision}"
            draw = Inputs(self.device, dtype_of({PRECISION: precision}))
            if obstacle := self._choose_cast(make, draw):
                self.not_checked[thing] = obstacle
            elif refusal := self._try(make, draw):
                refused[precision] = thing, refusal
            else:
                served.append(precision)
        if served:  # otherwise the checks will show the error
            self.not_checked |= dict(refused.values())
        if not (served or refused):
            raise Declined(f"No precision can be checked: {'; '.join(self.not_checked.values())}.")
        precisions = tuple(served or refused)
        self.examples.append(
            Case(name, partial(self._call, make), precisions=precisions, varied=True)
        )

    def _vet(self, call: Call) -> None:
        """Try the reference, and see which arguments and buffers it changes."""
        needed = BYTES_PER_ELEMENT * sum(x.numel() for x in call.tensors())
        if needed > (available := capacity(self.device)):
            raise UsageError(
                f"The call is too large to gate here: its copies need {needed / 2**30:,.0f} GiB "
                f"of memory, and there are {available / 2**30:,.0f}.\nGive it smaller sizes."
            )
        passed = {*range(len(call.args)), *call.kwargs}
        for write in (x for x, spellings in self.function.writes.items() if not spellings & passed):
            raise UsageError(f"writes has {write!r}, which is not an argument of the call.")
        wide = call.map(lambda x: leaf(x, x.double()) if is_wide_float(x) else x)
        try:
            _, before = self.reference.changes(wide, lambda *args, **kwargs: None)
            _, after = in_float64(self.reference.changes)(wide.map(leaf), operator.call)
            for key in after:
                shared = key in self.function.writes or (
                    key in self.function.buffers and is_wide_float(after[key])
                )
                if (
                    shared
                    and key not in self.reference.compared
                    and not _same(before[key], after[key])
                ):
                    self.reference.compared = self.function.compared = [
                        *self.reference.compared,
                        key,
                    ]
            first, again = (forward(in_float64(self.reference), wide.map(leaf)) for _ in range(2))
        except Exception as error:
            raise UsageError(
                f"The reference must take float64 tensors. It raised {one_line(error)}"
            ) from error
        if not any(isinstance(y, Tensor) and y.double().isfinite().any() for y in first.values()):
            raise UsageError("The reference returns no tensor with a finite value to compare.")
        if not _same(first, again):
            raise UsageError(
                "The reference gives other values each time, so nothing can be compared with it.\n"
                "Pass its random numbers as arguments, or call eval() on a module with dropout."
            )
        for write in (x for x in self.function.writes if x not in self.function.compared):
            reason = "the reference doesn't write it, so it is compared only if it is the result"
            self.not_checked[f"what is left in {write!r}"] = reason
        if not any(x.requires_grad for x in call.tensors()):
            self.not_checked.setdefault("backward", NO_GRADIENT)

    def _choose_cast(self, make: Make, draw: Inputs) -> str | None:
        """Get the call to hold the working dtype. Returns why it can't, or None."""
        dtypes = {x.dtype for x in self._call(make, draw).tensors() if is_wide_float(x)}
        own = {x.dtype for x in make(draw).tensors()}
        narrow = {dtype for dtype in dtypes & own if dtype.itemsize == 2}
        # A call in fp32 is cast. Weights and scalars stay in fp32, if the reference allows.
        casts: list[Callable[[Tensor], bool] | None] = [
            lambda x: x.ndim > 0 and not x.requires_grad,
            lambda x: x.ndim > 0,
        ]
        if draw.dtype == torch.float32 and narrow:
            in_fp16 = {x.dtype for x in make(Inputs(draw.device, torch.float16)).tensors()}
            in_bf16 = {x.dtype for x in make(Inputs(draw.device, torch.bfloat16)).tensors()}
            if in_fp16 == in_bf16:
                return "make(draw) chooses its own dtypes"
        if draw.dtype == torch.float32 or draw.dtype in own or narrow or torch.float32 not in own:
            casts = []
        reason = "the call has no tensor of this dtype"
        for cast in casts or [None]:
            if cast:
                self._casts[make, draw.dtype] = cast
            call = self._call(make, draw)
            if draw.dtype == torch.float32 or any(x.dtype == draw.dtype for x in call.tensors()):
                try:
                    forward(self.reference, call)
                    return None
                except Exception as error:
                    reason = f"the reference raised {one_line(error)}"
        return reason

    def _try(self, make: Make, draw: Inputs) -> str | None:
        """See which outputs have a gradient. Returns its error, if it refuses the precision."""
        try:
            with guarding(self.device):
                call = self._call(make, draw)
                outputs = forward(self.function, call)
                if not self._has_run:  # a gradient that is missing only later is a fault
                    self._has_run = True
                    self._note_gradients(call, outputs, draw)
        except (Exception, SystemExit) as error:
            was_cast = (make, draw.dtype) in self._casts and not isinstance(error, Mismatch)
            if was_cast or isinstance(error, REFUSALS):
                return f"it raised {one_line(error)}"
        return None

    def _note_gradients(self, call: Call, outputs: Results, draw: Inputs) -> None:
        def learning(results: Results) -> set[int]:
            upstream = random_upstream(draw, results)
            return {n for n, gradient in enumerate(upstream) if gradient is not None}

        wanted, offered = forward(self.reference, call.map(leaf)), learning(outputs)
        try:
            backward(self.op, call, outputs, random_upstream(draw, outputs))
        except RuntimeError as error:
            if not (isinstance(error, NotImplementedError) or "no autograd formula" in str(error)):
                raise
            offered = set()
        if len(wanted) != len(outputs) or not (missing := learning(wanted) - offered):
            return
        if not offered:
            self._learns = False
            self.not_checked["backward"] = "it has no backward, so no gradient was checked"
            return
        self.function.detached = self.reference.detached = self.function.detached | missing
        for name in (list(outputs)[n] for n in missing):
            self.not_checked[f"backward from {name}"] = "the function gives it no gradient"


def _same(a: Any, b: Any) -> bool:
    pairs = zip(tree_leaves(a), tree_leaves(b), strict=True)
    return all(
        torch.allclose(x.double(), y.double(), 1e-6, 1e-9, equal_nan=True)
        for x, y in pairs
        if isinstance(x, Tensor)
    )


def _with_its_strides(x: Tensor) -> Tensor:
    """A copy that may be written to, even if `x` is a leaf."""
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _signature(function: Function) -> inspect.Signature | None:
    with suppress(ValueError, TypeError):  # PyTorch's own functions have none
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    return None


def _with_signature(side: Side, signature: inspect.Signature | None, is_module: bool) -> Function:
    """The reference under its own names for the arguments, by which reports call them."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return side(*args, **kwargs)

    if signature:
        parameters = list(signature.parameters.values())
        if is_module and all(x.kind != x.VAR_KEYWORD for x in parameters):
            parameters.append(inspect.Parameter("parameters", inspect.Parameter.VAR_KEYWORD))
        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call


def _spellings(
    writes: Sequence[str | int], *signatures: inspect.Signature | None
) -> dict[str | int, set[str | int]]:
    spellings = {write: {write} for write in writes}
    for signature in filter(None, signatures):
        for position, x in enumerate(signature.parameters.values()):
            for found in spellings.values() if x.kind <= x.POSITIONAL_OR_KEYWORD else ():
                if found & {position, x.name}:
                    found |= {position, x.name}
    return spellings


def _own_copy(module: nn.Module) -> nn.Module:
    """A deep copy that shares the module's kernels and extensions, which can't be copied."""
    attributes = (x for one in module.modules() for x in vars(one).values())
    shared = (x for x in attributes if callable(x) or isinstance(x, ModuleType))
    memo = {id(x): x for x in shared if not isinstance(x, nn.Module | MethodType)}
    try:
        return copy.deepcopy(module, memo)
    except Exception as error:
        raise UsageError(
            f"The gates work on a copy of a module, and copy.deepcopy raised {one_line(error)}"
        ) from error


def _named(function: Function, members: Function) -> dict[str, Any]:
    return (
        {OWN + name: x for name, x in members(function)} if isinstance(function, nn.Module) else {}
    )


def _places(function: Function) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each dict and key under which a module holds a parameter or a buffer, with its name."""
    tensors = _named(function, nn.Module.named_parameters) | _named(
        function, nn.Module.named_buffers
    )
    names = {id(x): name for name, x in tensors.items()}
    for module in function.modules() if isinstance(function, nn.Module) else ():
        holder: dict[str, Any]
        for holder in module._parameters, module._buffers:
            yield from ((holder, key, names[id(x)]) for key, x in holder.items() if x is not None)


def _share_parameters(function: Side, reference: Side) -> dict[str, Tensor]:
    """Give both the reference's buffers. Returns its parameters, with noise, for each call to hold.

    Fresh parameters would hide faults, since norms scale by exactly 1 and biases are 0.
    """
    own, theirs = (_named(x.function, nn.Module.named_parameters) for x in (function, reference))
    names = dict(zip(own, own if own.keys() == theirs.keys() else theirs, strict=False))
    if len(own) != len(theirs) or any(x.shape != theirs[names[k]].shape for k, x in own.items()):
        shapes = ([tuple(x.shape) for x in one.values()] for one in (own, theirs))
        raise UsageError(
            "The function and the reference must have the same parameters, by name or in order. "
            "Their shapes are {} and {}.".format(*shapes)
        )
    function.take_parameters(names)
    reference.take_parameters({name: name for name in theirs})
    for name, x in function.buffers.items():
        if (other := reference.buffers.get(name)) is not None and other.shape == x.shape:
            function.buffers[name] = other
    generator, noisy = torch.Generator().manual_seed(0), {}
    for name, x in theirs.items():
        values = x.detach().cpu()
        if is_wide_float(x):
            spread = values.float().std(correction=0).item() or 0.4
            noise = torch.randn(x.shape, generator=generator) * spread / 4
            values = (values + noise).to(x.dtype)
        noisy[name] = leaf(x, values)
    return noisy
