"""16-bit copies of the weights. The optimizer keeps them current, so forward needn't cast."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

Made = TypeVar("Made")

_in_use: ContextVar["WeightCopies | None"] = ContextVar("weight_copies", default=None)


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`. Don't write to the result, which may be the optimizer's copy."""
    copies = None if torch.compiler.is_compiling() else _in_use.get()
    copy = copies.of(weight) if copies and dtype == copies.dtype else None
    if copy is None:
        return weight.to(dtype)
    if torch.is_grad_enabled() and weight.requires_grad:
        copy = _AsCast.apply(weight, copy)  # type: ignore[no-untyped-call, unused-ignore]
    return copy


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """What to return its gradient in. A weight that FSDP has gathered in 16 bits takes fp32."""
    says = not torch.compiler.is_compiling() and weight.is_leaf
    return (weight.grad_dtype if says else None) or weight.dtype


def once_a_step(make: Callable[[Tensor], Made], weight: Tensor) -> Made | None:
    """`make(weight)`, shared by a step's micro-batches. None where a run keeps no copies."""
    copies = None if torch.compiler.is_compiling() else _in_use.get()
    return copies.made_from(make, weight) if copies else None


class WeightCopies:
    """A copy of each parameter that `cast_weight` has been asked for.

    Whoever changes a weight must write its copy in `by_name` too, or call `refresh` afterwards.
    """

    def __init__(self, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self.parameters, self.dtype = parameters, dtype
        self.by_name: dict[str, Tensor] = {}
        self._made: dict[tuple[object, int], Any] = {}  # by `once_a_step`, while these are in use
        self._names = {id(parameter): name for name, parameter in parameters.items()}

    def of(self, weight: Tensor) -> Tensor | None:
        name = self._names.get(id(weight))
        if name is not None and weight.dtype == self.dtype:
            return None
        if name is not None and name not in self.by_name:
            self.by_name[name] = weight.detach().to(self.dtype)
        return None if name is None else self.by_name[name]

    def made_from(self, make: Callable[[Tensor], Made], weight: Tensor) -> Made | None:
        if id(weight) in self._names and (make, id(weight)) not in self._made:
            self._made[make, id(weight)] = make(weight)
        return self._made.get((make, id(weight)))

    @torch.no_grad()
    def refresh(self) -> None:
        for name, copy in self.by_name.items():
            copy.copy_(self.parameters[name])

    @contextmanager
    def in_use(self, *, keeping: bool = False) -> Iterator[None]:
        """What `once_a_step` has made is then dropped, unless `keeping` it for the next use."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)
            if not keeping:
                self._made.clear()


class _AsCast(torch.autograd.Function):
    """Passes the copy's gradient to the weight, as a cast would. Autograd converts the dtype."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
