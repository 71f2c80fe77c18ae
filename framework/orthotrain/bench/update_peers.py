"""PyTorch's own optimizers, behind the signatures of the update ops."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from orthotrain.errors import Declined
from orthotrain.ops.updates import Tensors


def adamw(
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    steps: Tensors,
    copies: Tensors = (),
    *,
    divisor: Tensor,
    skip: Tensor,
    **settings: Any,
) -> None:
    """The fused kernel as a GradScaler calls it, and then the casts of the next forward pass."""
    lists: Any = map(list, (weights, gradients, means, squares, (), steps))
    settings |= {"grad_scale": divisor, "found_inf": skip.float()}
    torch._fused_adamw_(*lists, amsgrad=False, maximize=False, **settings)
    for copy, weight in zip(copies, weights, strict=False):
        copy.copy_(weight)


def muon(
    weights: Tensors, gradients: Tensors, momenta: Tensors, copies: Tensors = (), **given: Any
) -> None:
    """`torch.optim.Muon.step`. It does no clipping, so the divisor must be 1."""
    if given["dtype"] != torch.bfloat16:
        raise Declined("it computes only in bf16")
    usual_scale = math.isclose(given["scale"], 0.2 * math.sqrt(max(weights[0].shape)))
    if copies or _number(given["divisor"]) != 1 or not usual_scale:
        raise Declined("it writes no copies, divides no gradients and has its own scale")
    optimizer = torch.optim.Muon(
        weights,
        lr=_number(given["lr"]),
        ns_steps=given["iterations"],
        ns_coefficients=given["coefficients"],
        adjust_lr_fn="match_rms_adamw",
        **{name: given[name] for name in ("weight_decay", "momentum", "nesterov")},
    )
    for weight, gradient, momentum in zip(weights, gradients, momenta, strict=True):
        weight.grad, optimizer.state[weight]["momentum_buffer"] = gradient, momentum
    optimizer.step()


@functools.lru_cache(maxsize=4)
def _number(x: Tensor) -> float:
    """It is read only once, since a CUDA graph can't wait for the device."""
    return x.item()
