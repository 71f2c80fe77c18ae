"""What the patches share: the ops that they may call, and how one stands in for a `forward`."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from orthotrain import Ops

_generating = ContextVar("generating", default=False)


class Precision(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of the matrix products
    autocast: bool


def precision_of(x: Tensor) -> Precision:
    device = x.device
    if torch.is_autocast_enabled(device.type) and x.dtype != torch.float64:
        return Precision(device, torch.get_autocast_dtype(device.type), True)
    return Precision(device, x.dtype, False)


def for_products(x: Tensor) -> Tensor:
    """`x` as autocast would cast it for a matrix product. The ops themselves ignore autocast."""
    dtype = precision_of(x).dtype
    return x if x.dtype == dtype else x.to(dtype)


class Kernels:
    """The ops of one model's patches. A trainer may yet move the model, or turn autocast on.

    So `choose` is asked at the first call in each precision, for the ops and the patches that
    may use them there.
    """

    def __init__(
        self, choose: Callable[[Precision], tuple[Ops, Collection[str]]], small: float = 0
    ) -> None:
        self._choose, self.small = choose, small
        self.chosen: dict[Precision, tuple[Ops, Collection[str]]] = {}
        self.used: set[str] = set()
        self.passed_over: dict[str, str] = {}  # why a patch last left a call to the model

    def ops(self, patch: str, x: Tensor) -> Ops | None:
        """The ops with which `patch` now serves a call on `x`, or None if it may not."""
        if not (is_ordinary(x) and (x.is_cuda or x.is_cpu) and x.numel()):
            return None
        precision = precision_of(x)
        if precision not in self.chosen:
            self.chosen[precision] = self._choose(precision)
        ops, allowed = self.chosen[precision]
        if patch not in allowed:
            return None
        self.used.add(patch)
        return ops

    def is_small(self, x: Tensor) -> bool:
        """Whether a GPU would finish a layer on `x` before the host had launched our kernels.

        PyTorch's own are launched from C++, so they serve then where it has a fused one.
        """
        return x.is_cuda and x.numel() < self.small

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernels":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernels, (self._choose, self.small)


class Method:
    """Stands in for one module's `forward`. Unlike a closure, it follows the module into a copy."""

    def __init__(self, module: Any) -> None:
        self.module, self._earlier = module, vars(module).get("forward")

    def install(self) -> None:
        self.module.forward = self
        _keep_from_replicas(self.module)

    @property
    def own(self) -> Any:
        return self._earlier or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.own)


def wrap_method(model: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes the model's method call `around(model, own, *args, **kwargs)`.

    It stays a bound method with its signature, since trainers read that and wrap it in turn.
    """
    vars(model)[f"_unpatched_{name}"] = vars(model).get(name)

    @functools.wraps(getattr(type(model), name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = vars(self)[f"_unpatched_{name}"] or getattr(type(self), name).__get__(self)
        return around(self, own, *args, **kwargs)

    setattr(model, name, MethodType(method, model))
    _keep_from_replicas(model)


def generate(model: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`generate` runs the model's own code alone, and so gives the same logits to the last bit."""
    token = _generating.set(True)
    try:
        return own(*args, **kwargs)
    finally:
        _generating.reset(token)


def _keep_from_replicas(module: Any) -> None:
    module._replicate_for_data_parallel = functools.partial(_replica, module)


def _replica(module: Any) -> nn.Module:
    """`DataParallel`'s shallow copy, without the `forward` that would call the original."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    vars(replica).pop("forward", None)
    return replica


class Patch(Method):
    """A `forward` that calls our ops where it can, and otherwise the module's own."""

    def __init__(self, module: nn.Module, kernels: Kernels, bypassed: Iterable[str] = ()) -> None:
        """`bypassed` names the children whose work the ops do."""
        super().__init__(module)
        self.kernels = kernels
        self._bypassed = {name: module._modules[name] for name in bypassed}
        self._settings = {
            name: value
            for name, value in vars(module).items()
            if not name.startswith("_") and name != "training"
            if value is None or isinstance(value, int | float | str) or callable(value)
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.serve(args, kwargs) if in_force() and self.is_as_probed() else None
        return self.own(*args, **kwargs) if result is None else result

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call's result, or None if it is left to the module."""
        raise NotImplementedError

    def is_as_probed(self) -> bool:
        children = self.module._modules
        return self._settings.items() <= vars(self.module).items() and all(
            children.get(name) is child and is_unwatched(child)
            for name, child in self._bypassed.items()
        )


def in_force() -> bool:
    return not (torch.compiler.is_compiling() or _generating.get())


def is_ordinary(x: Any) -> bool:
    """Whether it is a float tensor, and not a quantised or sharded one."""
    return type(x) in (Tensor, nn.Parameter) and x.is_floating_point() and x.itemsize > 1


def is_unwatched(module: Any) -> bool:
    """Whether nobody would notice if the module were never called."""
    forward = vars(module).get("forward")
    return (forward is None or isinstance(forward, Patch)) and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_plain_linear(module: Any, x: Tensor) -> bool:
    """Whether an op may multiply `x` by the module's weight, in place of calling the module."""
    if type(module) is not nn.Linear or not is_unwatched(module):
        return False
    weight, (device, dtype, autocast) = module.weight, precision_of(x)
    fits = weight.dtype == dtype or (autocast and weight.dtype == torch.float32)
    return fits and is_ordinary(weight) and weight.device == device


def can_merge(projections: list[Any], x: Tensor) -> bool:
    """Whether to multiply by their weights at once.

    Backward keeps the merged copy. With as many tokens as channels, the product is as large.
    """
    pays = len(projections) == 1 or x.numel() >= x.shape[-1] ** 2
    return pays and all(is_plain_linear(one, x) for one in projections)


def merged(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
