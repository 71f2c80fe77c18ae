"""Makes a function a PyTorch operator, which torch.compile and recompute treat as a whole."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


class CustomOp:
    """What `custom_op` returns. Its methods are those of `torch.library.custom_op`'s result."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(name, "default", function)
        namespace, _, short = name.partition("::")
        self.operator = getattr(getattr(torch.ops, namespace), short).default

    def __call__(self, *args: Any) -> Any:
        return self.operator(*args)

    def register_fake(self, function: Function) -> Function:
        torch.library.register_fake(self.name, function)
        return function

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None]
    ) -> None:
        torch.library.register_autograd(self.name, backward, setup_context=setup_context)


def custom_op(name: str) -> Callable[[Callable[..., Any]], CustomOp]:
    """Decorates an annotated function that changes none of its arguments. `name` is "space::name".

    `torch.library.custom_op` does the same, but its first call imports torch.compile's machinery,
    which takes longer than importing torch.
    """
    return lambda function: CustomOp(name, function)
