"""`ops.adamw=torch`: the fused kernel behind `torch.optim.AdamW`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orthotrain import Implementation

Tensors = Sequence[Tensor]


def adamw(
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    steps: Tensors,
    copies: Tensors = (),
    *,
    lr: Tensor,
    divisor: Tensor,
    skip: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    # The kernel takes only dense tensors, and would write the divided gradients back.
    originals = weights, means, squares
    dense = [[x.contiguous() for x in tensors] for tensors in originals]
    torch._fused_adamw_(
        dense[0],
        torch._foreach_div([x.contiguous() for x in gradients], divisor),
        dense[1],
        dense[2],
        [],
        list(steps),
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        found_inf=skip.float(),
    )
    for tensors, results in zip(originals, dense, strict=True):
        for x, result in zip(tensors, results, strict=True):
            if x is not result:
                x.copy_(result)
    for copy, weight in zip(copies, weights, strict=False):
        copy.copy_(weight)


IMPLEMENTATIONS = [
    Implementation(
        "adamw",
        "torch",
        adamw,
        devices=("cpu", "cuda"),
        priority=10,
        description="PyTorch's fused kernel",
    )
]
