"""An error beside its bound, and what an op's tolerance is worked out from."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

FP32_EPSILON = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Measure:
    """Holds if `error` is at most `bound`, or with `at_least` if it is above. NaN never holds."""

    what: str
    error: float
    bound: float
    _: KW_ONLY
    at_least: bool = False

    def __post_init__(self) -> None:
        for name in "error", "bound":  # a tensor would keep its graph and its device alive
            object.__setattr__(self, name, float(getattr(self, name)))

    @property
    def holds(self) -> bool:
        return self.error > self.bound if self.at_least else self.error <= self.bound

    @property
    def ratio(self) -> float:
        """How much of the bound is used up: above 1 is a failure."""
        over, under = (self.bound, self.error) if self.at_least else (self.error, self.bound)
        if under > 0 and math.isfinite(over):
            return over / under
        return 0.0 if self.holds else math.inf

    def __str__(self) -> str:
        if self.at_least:
            return f"{self.what}: {self.error:.3g}, must be above {self.bound:.3g}"
        return f"{self.what}: error {self.error:.3g}, bound {self.bound:.3g}"


@dataclass(frozen=True)
class Exact:
    """One call of an op's reference, in float64."""

    arguments: dict[str, Any]  # by name, in the signature's order and with its defaults
    upstream: list[Tensor | None]  # the gradient given to each output
    tensors: dict[str, Tensor]  # "output" (or "output 0", "output 1") and "grad <argument>"
    dtype: torch.dtype  # the working dtype of the implementation under test

    @property
    def epsilon(self) -> float:
        return torch.finfo(self.dtype).eps


def largest(x: Tensor | None) -> float:
    """The largest magnitude: 0 if there is none, and NaN if there is one of those."""
    return x.detach().abs().max().item() if x is not None and x.numel() else 0.0


def rms(x: Tensor) -> float:
    return x.detach().double().square().mean().sqrt().item() if x.numel() else 0.0


def value_range(x: Tensor) -> tuple[float, float]:
    return -largest(x), largest(x)
