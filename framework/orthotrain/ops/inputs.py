"""Seeded arguments for an op's test cases and benchmarks."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from orthotrain.masks import DropoutKey
from orthotrain.system.generators import seeded


class Call:
    """The arguments of one call. Tensors that require a gradient are the ones differentiated."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def tensors(self) -> list[Tensor]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]

    def named(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The arguments under `function`'s names for them, in its order and with its defaults."""
        bound = inspect.signature(function).bind_partial(*self.args, **self.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    def map(self, change: Callable[[Any], Any], kind: type = Tensor) -> "Call":
        """This call with each argument of one kind changed, in order."""
        args, kwargs = tree_map_only(kind, change, (self.args, self.kwargs))
        return Call(*args, **kwargs)


class Inputs:
    """Draws a case's tensors on one device, in one working dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype, self.seed = device, dtype, seed
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        """Gaussian fp32 values that take no gradient."""
        return torch.randn(shape, generator=self.generator, device=self.device).mul_(std).add_(mean)

    def activation(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return self.normal(*shape, mean=mean, std=std).to(self.dtype).requires_grad_()

    def weight(
        self, *shape: int, mean: float = 0.0, std: float = 1.0, narrow: bool = False
    ) -> Tensor:
        """A parameter: fp32, unless `narrow` asks for the working dtype."""
        dtype = self.dtype if narrow else torch.float32
        return self.normal(*shape, mean=mean, std=std).to(dtype).requires_grad_()

    def integers(self, *shape: int, below: int) -> Tensor:
        return torch.randint(below, shape, generator=self.generator, device=self.device)

    def seeding(self) -> AbstractContextManager[None]:
        """While it lasts, the global generators follow this seed, as `torch.randn` needs."""
        return seeded(self.seed, 0, "make", self.device)

    def key(self) -> DropoutKey:
        """A key with no field at zero, held on the device as a model holds it."""
        return DropoutKey(self.seed ^ 11, step=5, site=3, first_sample=2).snapshot(self.device)
