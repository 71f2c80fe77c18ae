"""Makes a function a PyTorch operator, which torch.compile and recompute treat as a whole."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from orthotrain.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])


class CustomOp:
    """What `custom_op` returns. Its two methods are those of `torch.library.custom_op`'s result."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._differentiable = name, False
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])

        def outside_autocast(*args: Any, **kwargs: Any) -> Any:
            # A compiled backward calls the operator under the autocast of `backward`'s caller.
            with torch._C._DisableAutocast():
                return function(*args, **kwargs)

        torch.library.impl(name, "default", outside_autocast)
        namespace, _, short = name.partition("::")
        self.operator = getattr(getattr(torch.ops, namespace), short).default

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Without this check, PyTorch would only warn and take the derivative to be zero.
        watched = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if watched and not self._differentiable and any(map(_takes_gradient, args)):
            raise UsageError(
                f"{self.name} has no derivative. For a second derivative use the `composed` "
                "implementation. In an op of your own, register one or detach the arguments."
            )
        return self.operator(*args, **kwargs)

    def register_fake(self, function: Function) -> Function:
        torch.library.register_fake(self.name, function)
        return function

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None]
    ) -> None:
        torch.library.register_autograd(self.name, backward, setup_context=setup_context)
        self._differentiable = True


def _takes_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def custom_op(name: str) -> Callable[[Callable[..., Any]], CustomOp]:
    """Decorates an annotated function that changes none of its arguments. `name` is "space::name".

    `torch.library.custom_op` does the same, but its first call imports torch.compile's machinery,
    which takes longer than importing torch.
    """
    return lambda function: CustomOp(name, function)
