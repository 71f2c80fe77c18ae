"""Ops bound to their implementations: what a model calls."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from orthotrain.masks import DropoutKey
from orthotrain.ops.contract import Op, Request, is_default
from orthotrain.registry.implementations import OWN_MASKS, Implementation
from orthotrain.registry.registry import Registry

Function = Callable[..., Any]
Wrapper = Callable[[str, Function], Function]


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
        for name, implementation in implementations.items():
            given = {"ops": self, "options": registry.options(implementation.plugin, plugins)}
            given = {key: value for key, value in given.items() if implementation.declares(key)}
            function = checked(registry.op(name), implementation, given, own_masks=own_masks)
            setattr(self, name, wrap(name, function) if wrap else function)

    @property
    def names(self) -> dict[str, str]:
        """The implementation of each op, by name."""
        return {op: implementation.name for op, implementation in self.implementations.items()}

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

    When it is called, its arguments are valid and it hasn't declined them. Autocast is off. A
    dropout key is a copy that won't change before backward. An unused later argument is left out.
    """
    function = implementation.load()
    parameters = inspect.signature(op.reference).parameters
    unused = {name: parameters[name].default for name in op.later_arguments}
    reasons = functools.lru_cache(maxsize=64)(implementation.reasons)
    lacking = [name for name in unused if not implementation.declares(name)]
    refuses_dropout = implementation.own_masks and not own_masks

    def refuse(why: list[str]) -> None:
        if why:
            raise implementation.declined("can't serve this call", why)

    def call(*args: Any, **kwargs: Any) -> Any:
        request = op.check(*args, **kwargs)
        kwargs = {k: v for k, v in kwargs.items() if not (k in unused and is_default(v, unused[k]))}
        first = first_tensor(args, kwargs)
        if first is None:
            return function(*args, **kwargs, **given)
        if torch.compiler.is_compiling():
            # A plugin's `declines` needn't be traceable, so only what it declared is asked here.
            refuse([f"it doesn't take the argument {name}" for name in lacking if name in kwargs])
            refuse([OWN_MASKS] if refuses_dropout and request is not None and request.p else [])
        else:
            request = request or Request(first.device, first.dtype)
            if (later := frozenset(kwargs.keys() & unused.keys())) or own_masks:
                request = dataclasses.replace(request, arguments=later, own_masks=own_masks)
            refuse(reasons(request))
        args = tuple(_with_key_copied(value, first) for value in args)
        kwargs = {name: _with_key_copied(value, first) for name, value in kwargs.items()}
        # Recompute runs the caller's own block, which keeps the caller's autocast.
        if torch.is_autocast_enabled(first.device.type) and not (args and callable(args[0])):
            with torch.autocast(first.device.type, enabled=False):
                return function(*args, **kwargs, **given)
        return function(*args, **kwargs, **given)

    return op.with_outputs(call)


def first_tensor(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    """A call's first tensor, which gives its device, and its dtype unless `check` does."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            return value
    return None


def _with_key_copied(value: Any, beside: Tensor) -> Any:
    return value.snapshot(beside.device) if isinstance(value, DropoutKey) else value
