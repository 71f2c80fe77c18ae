"""A measured error with its bound, and the norms in which errors are measured."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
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
    # The shape of the tensor that was compared, and the index of its largest error.
    shape: tuple[int, ...] | None = None
    index: tuple[int, ...] | None = None
    size: float | None = None  # of the expected tensor, in the same norm as `error`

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
        error, bound = distinct_digits(self.error, self.bound, digits=3)
        if self.at_least:
            return f"{self.what}: {error}, must be above {bound}"
        place = f", shape {self.shape}, worst at index {self.index}" if self.shape else ""
        return f"{self.what}: error {error}, bound {bound}{place}"


def distinct_digits(a: float, b: float, digits: int = 2) -> tuple[str, str]:
    """Two numbers as text, with this many digits, or as many more as it takes to differ."""
    texts = [(f"{a:.{n}g}", f"{b:.{n}g}") for n in range(digits, 18)]
    return next((pair for pair in texts if pair[0] != pair[1]), texts[0])


def located(what: str, error: float, bound: float, difference: Tensor) -> Measure:
    """A measure of `difference`. If it fails, it also says where the largest value or a NaN is."""
    if error <= bound or not difference.numel():
        return Measure(what, error, bound)
    worst = difference.abs().nan_to_num(torch.inf, torch.inf).argmax()
    index = tuple(map(int, np.unravel_index(int(worst), difference.shape)))
    return Measure(what, error, bound, shape=tuple(difference.shape), index=index)


def largest(x: Tensor | None) -> float:
    """The largest magnitude in `x`. It is 0 if `x` is empty or None, and NaN if `x` has one."""
    return x.detach().abs().max().item() if x is not None and x.numel() else 0.0


def largest_finite(x: Tensor) -> float:
    return largest(x.detach().nan_to_num(0, 0, 0))


def rms(x: Tensor) -> float:
    return x.detach().double().square().mean().sqrt().item() if x.numel() else 0.0


def value_range(x: Tensor) -> tuple[float, float]:
    return -largest(x), largest(x)


def shape_and_dtype(x: Tensor) -> str:
    """For a message, as in "(3, 64) bfloat16"."""
    return f"{tuple(x.shape)} {x.dtype}".replace("torch.", "")


def is_wide_float(x: object) -> bool:
    """Whether it is a float tensor of 16 bits or more. FP8 has no arithmetic, and must stay FP8."""
    return isinstance(x, Tensor) and x.is_floating_point() and x.itemsize > 1


def is_finite(x: Tensor) -> Tensor:
    """Whether all its values are. `isfinite` would make several tensors of its size."""
    if is_wide_float(x) and x.numel():
        x = torch.stack(x.detach().aminmax())
    return x.isfinite().all()
