"""Any function or module with its reference, made into an op that the gates can judge."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from orthotrain import (
    Call,
    Case,
    Config,
    Declined,
    Implementation,
    Inputs,
    Measure,
    Op,
    Property,
    Registry,
    TrainerConfig,
    UsageError,
    hookimpl,
)
from orthotrain.gates import (
    GateConfig,
    Judge,
    Mismatch,
    OpContext,
    backward,
    forward,
    guarding,
    in_float64,
    is_wide_float,
    leaf,
    one_line,
    plain_state,
    random_upstream,
    require_room,
)
from orthotrain_functions.derived import Example, Make
from orthotrain_functions.offsets import PAST_32_BITS, rows_far_apart
from orthotrain_functions.sides import make_sides

if TYPE_CHECKING:
    from orthotrain_functions.gating import Kernel


OP, MINE = "function", "mine"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
REFUSALS = AssertionError, NotImplementedError, ValueError, TypeError  # errors raised on purpose
NO_GRADIENT = (
    "no tensor of the call takes a gradient, so no gradient was checked. To check backward, draw "
    "its arguments with draw.activation(...) or draw.weight(...)"
)


class PreparedKernel:
    """A kernel after one trial of each call, which shows what can be asked of it.

    Raises `UsageError` for a mistake in `make` or the reference, so that the function isn't blamed.
    """

    def __init__(
        self,
        kernel: "Kernel",
        *,
        device: str = "auto",
        seed: int = 0,
        gate: GateConfig | None = None,
    ) -> None:
        sides = make_sides(kernel.function, kernel.reference, kernel.writes)
        self.function, self.reference, self._parameters = sides
        self.not_checked: dict[str, str] = {}
        self._learns, self._has_run = True, False
        # For a `make` that doesn't give the working dtype, which of its tensors are cast to it.
        self._casts: dict[tuple[Make, torch.dtype], Callable[[Tensor], bool]] = {}
        self.examples: list[Case] = []  # one for each `make`

        self.op = Op(
            name=OP, reference=self.reference, cases=lambda: self.examples, properties=self._large
        )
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
        self.device = self.context.device
        with plain_state(self.device):
            for number, make in enumerate(kernel.makes, start=1):
                self._add_example("given" if number == 1 else f"given-{number}", make)
        if kernel.precision == "auto" and "bf16" not in self.context.precisions:
            self.not_checked["bf16"] = "this device, or Triton's interpreter, has no sound bf16"

    def draw(self, precision: str, seed: int) -> tuple[Call, Inputs]:
        """The first example's call on fresh values, and the source of further ones."""
        draw = Inputs(self.device, DTYPES[precision], seed)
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
        ops = self.context.ops({f"ops.{OP}": MINE, "trainer.precision": precision})
        judge, got = Judge(ops, self.context.registry), forward(lambda: outputs, Call())
        with plain_state(self.device):
            expected = judge.expect(self.op, call, lambda _: list(upstream))
            names = (name for name in expected.yardstick if name not in expected.outputs)
            try:
                return judge.compare(expected, got | dict(zip(names, gradients, strict=False)))
            except Mismatch as mismatch:
                return [Measure(str(mismatch), torch.inf, 0)]

    def _large(self) -> list[Property]:
        """Arguments that may be written are copied with their strides, which leaves no room."""
        measure, finest = partial(rows_far_apart, self), self.examples[0].precisions[:1]
        far = Property(PAST_32_BITS, measure, size="large", precisions=finest)
        return [] if self.function.writes else [far]

    def _call(self, make: Make, draw: Inputs) -> Call:
        """What `make` gives, with a module's parameters, on the device and in the working dtype."""
        with draw.seeding(), guarding(draw.device):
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
            draw = Inputs(self.device, DTYPES[precision])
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
        case = Example(
            name,
            partial(self._call, make),
            precisions=tuple(served or refused),
            varied=True,
            prefix="" if name == "given" else f"{name}-",
        )
        self.examples.append(case)

    def _vet(self, call: Call) -> None:
        """Try the reference, and see which arguments and buffers it changes."""
        require_room(call, self.device)
        passed = {*range(len(call.args)), *call.kwargs}
        for write in (x for x, spellings in self.function.writes.items() if not spellings & passed):
            raise UsageError(f"writes has {write!r}, which is not an argument of the call.")
        wide = call.map(lambda x: leaf(x, x.double()) if is_wide_float(x) else x)
        compared = self.function.compared = self.reference.compared
        try:
            _, before = self.reference.changes(wide, lambda *args, **kwargs: None)
            _, after = in_float64(self.reference.changes)(wide.map(leaf), operator.call)
            for key in after:
                is_buffer = key in self.function.buffers and is_wide_float(after[key])
                is_new = (is_buffer or key in self.function.writes) and key not in compared
                if is_new and not _same(before[key], after[key]):
                    compared.append(key)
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

    def _note_gradients(self, call: Call, outputs: dict[str, Any], draw: Inputs) -> None:
        def learning(results: dict[str, Any]) -> set[int]:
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
