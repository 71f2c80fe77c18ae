"""Liger's kernels under orthotrain's contracts.

Liger's defaults save memory by overwriting inputs and upstream gradients, which the contracts
forbid, so each adapter takes a variant that doesn't. torch.compile can't trace Liger, and is told
not to try.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-call"

from typing import Any

import torch
from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_forward
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction
from torch import Tensor

from orthotrain_liger import Options


@torch.compiler.disable
def rmsnorm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    # Liger has no bias. Adding it in fp32 rounds the result only once, as the "gemma" mode does.
    source = x if bias is None else x.float()
    offset, casting_mode, in_place = 0.0, "gemma", False
    y: Tensor = LigerRMSNormFunction.apply(source, weight, eps, offset, casting_mode, in_place)
    return y if bias is None else (y + bias).to(x.dtype)


@torch.compiler.disable
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    # Liger's two-tensor kernel writes its gradients over `gate` and `up`. This one doesn't, but
    # its backward has the right shape only for a matrix.
    joined = torch.cat((gate, up), dim=-1).reshape(-1, 2 * gate.shape[-1])
    with torch.cuda.device_of(gate):
        y: Tensor = LigerFusedGateUpSiLUMulFunction.apply(joined, False)
    return y.view(gate.shape)


@torch.compiler.disable
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    rotary_dim, token_axis = q.shape[3], 1
    with torch.cuda.device_of(q):
        q, k = LigerStridedRopeFunction.apply(
            q.transpose(1, 2), k.transpose(1, 2), cos, sin, rotary_dim, token_axis
        )
    return q.transpose(1, 2), k.transpose(1, 2)


@torch.compiler.disable
def loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    cap: float | None = None,
    z_loss: float = 0.0,
    options: Options,
) -> Tensor:
    rows = hidden.reshape(-1, hidden.shape[-1]).contiguous()
    settings = {"softcap": cap, "lse_square_scale": z_loss, "chunk_mem_const": options.loss_memory}
    with torch.cuda.device_of(hidden):
        total: Tensor = _Loss.apply(
            rows, weight, targets.flatten(), settings, torch.is_grad_enabled()
        )
    return total


class _Loss(torch.autograd.Function):
    """Uses Liger's forward, which also computes the gradients, but not its in-place backward."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        settings: dict[str, Any],
        training: bool,
    ) -> Any:
        total, *_, d_hidden, d_weight, _ = fused_linear_cross_entropy_forward(
            hidden,
            weight.to(hidden.dtype).contiguous(),
            targets,
            reduction="sum",
            accum_dtype=torch.float32,
            compute_gradients=training and any(ctx.needs_input_grad),
            weight_requires_grad=ctx.needs_input_grad[1],
            **settings,
        )
        ctx.save_for_backward(d_hidden, d_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # In fp32, since fp16 can't hold a loss scale. Autograd casts each to its input's dtype.
        scaled = [None if x is None else x.float() * grad for x in ctx.saved_tensors]
        return *scaled, None, None, None
