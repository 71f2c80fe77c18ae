"""One function on one workload's tensors, forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orthotrain.masks import DropoutKey
from orthotrain.ops.contract import Workload
from orthotrain.ops.inputs import Inputs


class Trial:
    """Draws its own inputs, the same each time, since a contender may overwrite them."""

    def __init__(self, function: Callable[..., Any], workload: Workload, draw: Inputs) -> None:
        call = workload.make(draw)
        self.function, self.args, self.kwargs = function, call.args, dict(call.kwargs)
        self._draw = draw
        self._upstream: list[Tensor] = []

    @property
    def has_dropout(self) -> bool:
        keyed = any(isinstance(value, DropoutKey) for value in self.kwargs.values())
        return keyed and bool(self.kwargs.get("p"))

    def forward(self) -> list[Tensor]:
        """The outputs as in training, with all that backward needs attached."""
        return self._forward()[0]

    def forward_backward(self) -> list[Tensor]:
        """The outputs, and then the inputs' gradients."""
        outputs, leaves = self._forward()
        roots = [output for output in outputs if output.requires_grad]
        if not roots:
            return outputs
        if not self._upstream:
            # A loss starts backward with 1, which some kernels have a short cut for.
            self._upstream = [
                self._gradient(root) if root.ndim else root.new_ones(()) for root in roots
            ]
        gradients = torch.autograd.grad(roots, leaves, self._upstream, materialize_grads=True)
        return [*(output.detach() for output in outputs), *gradients]

    def _gradient(self, output: Tensor) -> Tensor:
        """Laid out like the first argument if it has that shape, so that nobody has to copy it."""
        values = self._draw.normal(*output.shape).to(output.dtype)
        first = next(iter(self.args), None)
        if isinstance(first, Tensor) and first.shape == output.shape:
            return torch.empty_like(first, dtype=output.dtype).copy_(values)
        return values

    def _forward(self) -> tuple[list[Tensor], list[Tensor]]:
        leaves = []

        def fresh(value: Any) -> Any:
            # Autograd ties a leaf to the stream of its first use, which would break a capture.
            if isinstance(value, Tensor) and value.requires_grad:
                value = value.detach().requires_grad_()
                leaves.append(value)
            return value

        args = [fresh(value) for value in self.args]
        result = self.function(*args, **{name: fresh(x) for name, x in self.kwargs.items()})
        return [result] if isinstance(result, Tensor) else list(result), leaves


def relative_error(results: list[Tensor], expected: list[Tensor]) -> float:
    """The largest RMS error of any tensor, over the RMS of what was expected of it."""
    if [x.shape for x in results] != [x.shape for x in expected]:
        return torch.inf
    errors = [
        (x.float() - y.float()).norm() / y.float().norm().clamp(min=1e-30)
        for x, y in zip(results, expected, strict=True)
    ]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()


def error_bound(dtype: torch.dtype) -> float:
    """Enough to tell wrong work from rounding. `orthotrain gate` has the tight bounds."""
    return max(4 * torch.finfo(dtype).eps, 1e-4)
