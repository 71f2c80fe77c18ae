"""Seeded arguments for an op's test cases and benchmarks."""

from typing import Any

import torch
from torch import Tensor

from orthotrain.masks import DropoutKey


class Call:
    """The arguments of one call. Tensors that require a gradient are the ones differentiated."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


class Inputs:
    """Draws a case's tensors on one device, in one working dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype, self.seed = device, dtype, seed
        self.generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        """Gaussian fp32 values that take no gradient."""
        return torch.randn(shape, generator=self.generator, device=self.device) * std + mean

    def activation(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return self.normal(*shape, mean=mean, std=std).to(self.dtype).requires_grad_()

    def weight(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        """A parameter: fp32, whatever the working dtype."""
        return self.normal(*shape, mean=mean, std=std).requires_grad_()

    def integers(self, *shape: int, below: int) -> Tensor:
        return torch.randint(below, shape, generator=self.generator, device=self.device)

    def key(self) -> DropoutKey:
        """A key with no field at zero, held on the device as a model holds it."""
        return DropoutKey(self.seed + 11, step=5, site=3, first_sample=2).snapshot(self.device)
