"""Makes a function a PyTorch operator, which torch.compile and recompute treat as a whole."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from orthotrain.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])

_TENSORS = torch.Tensor, torch.nn.Parameter
_REQUIRED: dict[str, tuple[type, ...]] = {
    "Tensor": _TENSORS,
    "SymInt": (int,),
    "int": (int,),
    "float": (float,),
    "bool": (bool,),
    "str": (str,),
    "ScalarType": (torch.dtype,),
}
# For each type in a schema, the Python types that need no conversion.
_PLAIN = _REQUIRED | {f"Optional[{name}]": (*x, type(None)) for name, x in _REQUIRED.items()}
_PLAIN |= dict.fromkeys(("List[bool]", "List[int]", "List[SymInt]"), (list,))


class CustomOp:
    """What `custom_op` returns. Its two methods are those of `torch.library.custom_op`'s result.

    A plain eager call goes straight to the function, since on a GPU the dispatcher's work on the
    host can take longer than the kernel.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._function = name, function
        self._with_autograd: Callable[..., Any] | None = None
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])

        def outside_autocast(*args: Any, **kwargs: Any) -> Any:
            # A compiled backward calls the operator under the autocast of `backward`'s caller.
            with torch._C._DisableAutocast():
                return function(*args, **kwargs)

        torch.library.impl(name, "default", outside_autocast)
        namespace, _, short = name.partition("::")
        self.operator = getattr(getattr(torch.ops, namespace), short).default
        self._types = [
            _PLAIN.get(str(one.real_type), ()) for one in self.operator._schema.arguments
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.operator(*args, **kwargs)
        recorded = torch.is_grad_enabled() and any(map(_takes_gradient, args))
        # Without this check, PyTorch would only warn and take the derivative to be zero.
        if recorded and self._with_autograd is None:
            raise UsageError(
                f"{self.name} has no derivative. For a second derivative use the `composed` "
                "implementation. In an op of your own, register one or detach the arguments."
            )
        if kwargs or _is_observed() or not self._are_plain(args):
            return self.operator(*args, **kwargs)
        return (self._with_autograd if recorded and self._with_autograd else self._function)(*args)

    def _are_plain(self, args: tuple[Any, ...]) -> bool:
        """Whether the dispatcher would hand these to the function as they are."""
        if len(args) != len(self._types):
            return False
        for value, types in zip(args, self._types, strict=True):
            kind = type(value)
            if kind not in types or (kind in _TENSORS and (value.is_meta or value.is_neg())):
                return False
        return True

    def register_fake(self, function: Function) -> Function:
        torch.library.register_fake(self.name, function)
        return function

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None]
    ) -> None:
        torch.library.register_autograd(self.name, backward, setup_context=setup_context)

        def forward(ctx: Any, *args: Any) -> Any:
            output = self._function(*args)
            setup_context(ctx=ctx, inputs=args, output=output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self.name.replace("::", "_"), (torch.autograd.Function,), methods)
        self._with_autograd = function.apply


def _is_observed() -> bool:
    """Whether a mode, a transform, a tracer, the profiler or autocast needs to see operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._is_any_autocast_enabled()
        or torch.autograd.profiler._is_profiler_enabled
    )


def _takes_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def custom_op(name: str) -> Callable[[Callable[..., Any]], CustomOp]:
    """Decorates an annotated function that changes none of its arguments. `name` is "space::name".

    `torch.library.custom_op` does the same, but its first call imports torch.compile's machinery,
    which takes longer than importing torch.
    """
    return lambda function: CustomOp(name, function)
