"""Watches what is done to each `.grad` between two steps, which wide bounds could hide."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .tensors import is_dtensor


class GradientWatch:
    def __init__(self) -> None:
        self.used: dict[Tensor, weakref.ref[Tensor]] = {}  # by the last step, and not zeroed since
        self.clipped: dict[Tensor, int] = {}  # each gradient's version as backward began
        self.seen: dict[Tensor, dict[str, bool]] = {}

    def after_clipping(self, weights: Iterable[Tensor]) -> None:
        self.clipped.update(dict.fromkeys(weights, 0))

    def before_backward(self) -> None:
        for weight, used in list(self.used.items()):
            is_kept = weight.grad is not None and weight.grad is used() and _any(weight.grad)
            self.seen.setdefault(weight, {})["not zeroed"] = is_kept
            if not is_kept:
                del self.used[weight]
        held = ((weight, weight.grad) for weight in self.clipped)
        self.clipped = {weight: x._version for weight, x in held if x is not None and _any(x)}

    def after_backward(self) -> None:
        for weight, version in self.clipped.items():
            if weight.grad is not None and weight.grad._version != version:
                self.seen.setdefault(weight, {})["clipped early"] = True

    def take(self, weight: Tensor) -> dict[str, bool]:
        """What is known of the gradient that a step is about to use."""
        seen = {"clipped early": False, **self.seen.pop(weight, {})}
        if weight in self.used and self.used.pop(weight)() is not weight.grad:
            seen.pop("not zeroed", None)  # it was assigned, and not added to
        self.clipped.pop(weight, None)
        return seen

    def after_step(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self.seen.pop(weight, None)  # a closure may have run again inside the step
            if weight.grad is not None and _any(weight.grad):
                self.used[weight] = weakref.ref(weight.grad)


def _any(x: Any) -> bool:
    """Of a DTensor it reads this rank's part, so that the others needn't call it."""
    return bool((x.to_local() if is_dtensor(x) else x).to_dense().any())
