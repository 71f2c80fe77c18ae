"""Keeps copies of what op calls were given and what they gave, forward and backward."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

from orthotrain.gates.calls.evaluation import Results, map_named, named_outputs, named_tensors
from orthotrain.gates.engine.state import in_backward
from orthotrain.masks import DropoutKey
from orthotrain.ops.contract import Op
from orthotrain.ops.inputs import Call
from orthotrain.registry import Ops, Registry
from orthotrain.registry.bound import Function
from orthotrain.system.generators import GeneratorState


@dataclass(eq=False)
class RecordedCall:
    """One call. Its tensors are copies, and have no history."""

    op: Op
    function: Function
    module: str  # the name of the innermost module that was running
    call: Call
    generators: GeneratorState  # their state before the call
    original: "RecordedCall | None" = None  # the call that this one recomputes
    requiring_grad: set[str] = field(default_factory=set)  # the arguments that take a gradient
    outputs: Results = field(default_factory=dict)
    upstream: dict[str, Tensor] = field(default_factory=dict)  # by output
    gradients: dict[str, Tensor] = field(default_factory=dict)  # by argument
    # The real tensors' strides, by argument. An upstream gradient's are under its output's name.
    strides: dict[str, tuple[int, ...]] = field(default_factory=dict)
    error: str = ""

    @property
    def arguments(self) -> dict[str, Tensor]:
        return named_tensors(self.op, self.call)

    def as_called(self) -> Call:
        """Fresh arguments with the strides of the real ones, which may decide a kernel's path."""

        def fresh(name: str, x: Tensor) -> Tensor:
            return with_strides(x, self.strides[name]).requires_grad_(name in self.requiring_grad)

        return map_named(self.op, self.call, fresh)

    def results(self) -> dict[str, Tensor]:
        """The tensors that the implementation gave. A gradient that never came counts as zeros."""
        results = {name: y for name, y in self.outputs.items() if isinstance(y, Tensor)}
        for name, x in self.arguments.items():
            if self.upstream and name in self.requiring_grad:
                gradient = self.gradients.get(name)
                results[f"grad {name}"] = torch.zeros_like(x) if gradient is None else gradient
        return results


def with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    copy = x.new_empty_strided(x.shape, strides)
    once = tuple(slice(None if step else 1) for step in strides)  # a stride of 0 repeats a value
    copy[once] = x[once]
    return copy


class Recorder:
    """Records the calls of `ops` for which `wanted(op, call)` holds.

    An implementation gets the model's own tensors, so one that recognises a weight by its address
    or its identity behaves as it does in training. Calls that backward recomputes are recorded only
    with `recomputations`.
    """

    def __init__(
        self,
        ops: Ops,
        registry: Registry,
        wanted: Callable[[str, Call], bool] = lambda op, call: True,
        *,
        recomputations: bool = False,
    ) -> None:
        self.tap, self.device, self.registry = ops.tap, ops.device, registry
        self.wanted, self.recomputations = wanted, recomputations
        # In time order: ("forward", record) when a call ends, and ("backward", record) when its
        # first upstream gradient arrives.
        self.events: list[tuple[str, RecordedCall]] = []
        self._modules: list[tuple[str, Counter[str]]] = []
        # The forward pass's calls by module, op and number within the module. None marks a call
        # that wasn't recorded.
        self._places: dict[tuple[str, str, int], list[RecordedCall | None]] = defaultdict(list)

    @property
    def records(self) -> list[RecordedCall]:
        """The calls that ended, in order."""
        return [record for direction, record in self.events if direction == "forward"]

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._places.clear)
            stack.enter_context(self.tap.listening(self))
            for name, module in model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, name: str, *_: object) -> None:
        if not name:  # the model itself begins another pass
            self._places.clear()
        self._modules.append((name, Counter()))

    def _leave(self, *_: object) -> None:
        self._modules.pop()

    def __call__(
        self, op: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if any(map(callable, args)):  # a block is checked through the calls inside it
            return function(*args, **kwargs)
        call = Call(*args, **kwargs)
        module, calls = self._modules[-1] if self._modules else ("", Counter())
        calls[op] += 1
        here, recomputing = self._places[module, op, calls[op]], in_backward()
        # Outside any module, or in one that ran twice, we can't tell which call is being redone.
        if recomputing and self._modules and len(here) == 1:
            original = here[0]
            if original is None:
                return function(*args, **kwargs)
            record = self._begin(op, function, module, call, original)
            return self._run(function, call, record, original)
        record = self._begin(op, function, module, call) if self.wanted(op, call) else None
        if not recomputing:
            here.append(record)
        return self._run(function, call, record, record) if record else function(*args, **kwargs)

    def _begin(
        self,
        op: str,
        function: Function,
        module: str,
        call: Call,
        original: RecordedCall | None = None,
    ) -> RecordedCall | None:
        if original and not self.recomputations:
            return None
        with _disable_current_modes():  # a selective checkpoint counts the operators that it sees
            kept = call.map(_copy).map(lambda key: key.snapshot(self.device), DropoutKey)
            generators = GeneratorState(self.device)
        record = RecordedCall(self.registry.op(op), function, module, kept, generators, original)
        record.strides = dict(
            zip(record.arguments, map(Tensor.stride, call.tensors()), strict=True)
        )
        return record

    def _run(
        self, function: Function, call: Call, record: RecordedCall | None, first: RecordedCall
    ) -> Any:
        """Make the call. Its outputs go to `record`, and its gradients to forward's record `first`.

        A reentrant checkpoint takes its gradients from the recomputed call. They are still checked
        against the forward pass's inputs, since they must be the gradients of what forward
        computed.
        """
        with _disable_current_modes():
            call = _distinct(call)
            edges = {
                tuple(get_gradient_edge(x)[:2]): name
                for name, x in zip(first.arguments, call.tensors(), strict=False)
                if x.requires_grad and torch.is_grad_enabled()
            }
        first.requiring_grad.update(edges.values())
        try:
            returned = function(*call.args, **call.kwargs)
        except Exception as error:
            # A checkpoint raises one of these to cut short a recomputation that has all it needs.
            if record and type(error).__name__ != "_StopRecomputationError":
                record.error = f"raised {type(error).__name__}"
                self.events.append(("forward", record))
            raise
        outputs = named_outputs(returned)
        with _disable_current_modes():
            if record:
                record.outputs = {name: _copy(y) for name, y in outputs.items()}
                self.events.append(("forward", record))
            ends = []
            for name, y in outputs.items():
                if getattr(y, "requires_grad", False) and torch.is_grad_enabled():
                    keep = partial(self._keep_upstream, first, name)
                    outputs[name] = _Watched.apply(y, keep)  # type: ignore[no-untyped-call, unused-ignore]
                    ends.append(outputs[name].grad_fn)
        _hook_gradients(ends, edges, first)
        return tree_unflatten(outputs.values(), tree_flatten(returned)[1])

    def _keep_upstream(self, record: RecordedCall, name: str, gradient: Tensor) -> None:
        if not record.upstream:
            self.events.append(("backward", record))
        record.strides[name] = gradient.stride()
        _add(record.upstream, name, gradient)


class _Watched(torch.autograd.Function):
    """Reports the gradient that an output gets from outside the op, but not from inside it."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, keep: Callable[[Tensor], None]) -> Tensor:
        ctx.keep = keep
        ctx.set_materialize_grads(False)
        return y.detach()  # not a view, since a model couldn't write to one in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is not None:
            ctx.keep(gradient)
        return gradient, None


def _hook_gradients(ends: list[Node], edges: Mapping[Any, str], record: RecordedCall) -> None:
    """Walk the call's own part of the graph, and collect what flows out of it to each argument."""

    def collect(names: dict[int, str], gradients: tuple[Tensor | None, ...], _: object) -> None:
        for index, name in names.items():
            if (gradient := gradients[index]) is not None:
                _add(record.gradients, name, gradient)

    waiting, seen = list(ends), set(ends)
    while waiting:
        node = waiting.pop()
        if names := {i: edges[edge] for i, edge in enumerate(node.next_functions) if edge in edges}:
            node.register_hook(partial(collect, names))
        for edge in node.next_functions:
            if edge not in edges and edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                waiting.append(edge[0])


def _add(totals: dict[str, Tensor], name: str, x: Tensor) -> None:
    x = x.detach().to_dense()
    totals[name] = totals[name] + x if name in totals else x.clone()


def _distinct(call: Call) -> Call:
    """A tensor that is given twice gets an alias, so that each argument has its own gradient."""
    seen: set[int] = set()

    def alias(x: Tensor) -> Tensor:
        repeated = id(x) in seen
        seen.add(id(x))
        return x.view_as(x) if repeated else x

    return call.map(alias)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
