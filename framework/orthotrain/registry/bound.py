"""Ops bound to their implementations: what a model calls."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey
from orthotrain.ops.contract import Op, Request, is_default
from orthotrain.ops.low_rank import LowRankSum
from orthotrain.registry.implementations import OWN_MASKS, Implementation
from orthotrain.registry.registry import Registry

Function = Callable[..., Any]
Wrapper = Callable[[str, Function], Function]
# Is called as `listener(op, function, args, kwargs)`, and must call the function.
TapListener = Callable[[str, Function, tuple[Any, ...], dict[str, Any]], Any]


class Tap:
    """Lets a check listen in on op calls for a while. Bound ops have one, as `ops.tap`."""

    def __init__(self) -> None:
        self._listener: TapListener | None = None

    def wrap(self, op: str, function: Function) -> Function:
        def tapped(*args: Any, **kwargs: Any) -> Any:
            if self._listener is None:
                return function(*args, **kwargs)
            return self._listener(op, function, args, kwargs)

        return tapped

    @contextmanager
    def listening(self, listener: TapListener) -> Iterator[None]:
        before, self._listener = self._listener, listener
        try:
            yield
        finally:
            self._listener = before


class Ops:
    """One implementation of each op, as attributes: `ops.rmsnorm(x, weight)`.

    They belong to the model that is given them, so models with other choices can live beside it.
    `wrap(op, function)` may put a tracer or a profiler around each. With `own_masks`, an
    implementation that draws its own dropout masks may serve p > 0. `documents` says that the
    model will be given document masks.
    """

    def __init__(
        self,
        registry: Registry,
        implementations: Mapping[str, Implementation],
        *,
        device: torch.device,
        dtype: torch.dtype,
        plugins: Mapping[str, Any] | None = None,
        wrap: Wrapper | None = None,
        own_masks: bool = False,
        documents: bool = False,
    ) -> None:
        self.implementations = dict(implementations)
        self.device = device
        self.dtype = dtype  # of the model's activations
        self.own_masks, self.documents = own_masks, documents
        self.tap = Tap()
        for name, implementation in implementations.items():
            given = {"ops": self, "options": registry.options(implementation.plugin, plugins)}
            given = {key: value for key, value in given.items() if implementation.declares(key)}
            function = checked(registry.op(name), implementation, given, own_masks=own_masks)
            setattr(self, name, self.tap.wrap(name, wrap(name, function) if wrap else function))

    @property
    def names(self) -> dict[str, str]:
        """The implementation of each op, by name."""
        return {op: implementation.name for op, implementation in self.implementations.items()}

    def require(self, names: Mapping[str, str], device: torch.device, dtype: torch.dtype) -> None:
        """Refuse the ops of a model that was built for other settings than a run's."""
        own = self.names | {"device": self.device.type, "dtype": str(self.dtype)}
        for key, value in {**names, "device": device.type, "dtype": str(dtype)}.items():
            if own[key] != value:
                raise UsageError(
                    f"The model's ops were bound with {key}={own[key]}, and the run has {value}.\n"
                    "Bind them as the config says, or let the run build the model."
                )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ops":
        return self

    def __repr__(self) -> str:
        return f"Ops({', '.join(f'{op}={name}' for op, name in self.names.items())})"

    if TYPE_CHECKING:

        def __getattr__(self, op: str) -> Function: ...


def checked(
    op: Op, implementation: Implementation, given: Mapping[str, Any], *, own_masks: bool = False
) -> Function:
    """The implementation's function, wrapped so that it gets what the op's contract promises it.

    When it is called, its arguments are valid and it hasn't declined them. Autocast is off, in
    backward too. A dropout key is a copy that won't change before backward. An unused later
    argument is left out.
    """
    function = implementation.load()
    parameters = inspect.signature(op.reference).parameters
    unused = {name: parameters[name].default for name in op.later_arguments}
    lacking = [name for name in unused if not implementation.declares(name)]
    takes_low_rank = implementation.low_rank or function is op.reference
    refuses_dropout = implementation.own_masks and not own_masks

    @functools.lru_cache(maxsize=64)
    def reasons(request: Request, later: frozenset[str]) -> list[str]:
        if later or own_masks:
            request = dataclasses.replace(request, arguments=later, own_masks=own_masks)
        return implementation.reasons(request)

    def refuse(why: list[str]) -> None:
        if why:
            raise implementation.declined("can't serve this call", why)

    def passed(value: Any, beside: Tensor) -> Any:
        if isinstance(value, LowRankSum) and not takes_low_rank:
            if beside.itemsize == 2:
                refuse([f"it takes a weight with a low-rank term only in fp32, not {beside.dtype}"])
            return value.summed()
        return value.snapshot(beside.device) if isinstance(value, DropoutKey) else value

    def call(*args: Any, **kwargs: Any) -> Any:
        request = op.check(*args, **kwargs)
        for name in unused:
            if name in kwargs and is_default(kwargs[name], unused[name]):
                del kwargs[name]
        first = first_tensor(args, kwargs)
        if first is None:
            return function(*args, **kwargs, **given)
        if torch.compiler.is_compiling():
            # A plugin's `declines` needn't be traceable, so only what it declared is asked here.
            refuse([f"it doesn't take the argument {name}" for name in lacking if name in kwargs])
            refuse([OWN_MASKS] if refuses_dropout and request is not None and request.p else [])
        else:
            request = request or Request(first.device, first.dtype)
            refuse(reasons(request, frozenset(kwargs.keys() & unused.keys())))
        if any(isinstance(value, (DropoutKey, LowRankSum)) for value in (*args, *kwargs.values())):
            args = tuple(passed(value, first) for value in args)
            kwargs = {name: passed(value, first) for name, value in kwargs.items()}
        # Recompute runs the caller's own block, which keeps the caller's autocast.
        if args and callable(args[0]):
            return function(*args, **kwargs, **given)
        return outside_autocast(first.device.type, function, args, kwargs | dict(given))

    return op.with_outputs(call)


def outside_autocast(
    device: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call the function with autocast off, and turn it off for each step of its backward too."""
    recording = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    start = torch._C._autograd._get_sequence_nr() if recording else 0
    if not torch.is_autocast_enabled(device):
        returned = function(*args, **kwargs)
    elif torch.compiler.is_compiling():
        with torch.autocast(device, enabled=False):
            returned = function(*args, **kwargs)
    else:  # the same, in a tenth of the time
        torch.set_autocast_enabled(device, False)
        try:
            returned = function(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(device, True)
    if not recording:
        return returned

    def turn_off(gradients: object) -> None:  # autograd restores the caller's after each node
        torch.set_autocast_enabled(device, False)

    # Autograd numbers its nodes as it makes them, which tells the function's own from the rest.
    own, seen = range(start, torch._C._autograd._get_sequence_nr()), set()
    nodes: list[Any] = []
    for part in returned if isinstance(returned, tuple) else (returned,):
        outputs = [part] if isinstance(part, Tensor) else tree_leaves(part)
        nodes += [y.grad_fn for y in outputs if isinstance(y, Tensor)]
    for node in nodes:
        if node is not None and node not in seen and node._sequence_nr() in own:
            seen.add(node)
            node.register_prehook(turn_off)
            nodes += (earlier for earlier, _ in node.next_functions)
    return returned


def first_tensor(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    """A call's first tensor, which gives its device, and its dtype unless `check` does."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            return value
    return None
