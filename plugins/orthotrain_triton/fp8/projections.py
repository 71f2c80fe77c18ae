"""`ops.linear=fp8`, `ops.qkv_rope=fp8` and `ops.mlp=fp8`, whose three products each take FP8."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from orthotrain import custom_op, once_a_step, take_gradient
from orthotrain_triton import qk_norm
from orthotrain_triton.fp8 import cublas
from orthotrain_triton.fp8.quantise import Quantised, activate, differentiate, to_fp8
from orthotrain_triton.hopper import TILE_DEPTH
from orthotrain_triton.hopper.compilers import suits_gluon
from orthotrain_triton.products import as_rows
from orthotrain_triton.projection import Plan, fills_the_card, unpack
from orthotrain_triton.qkv_rope import pack

ALIGNMENT = 16  # cuBLAS takes only sizes that are multiples of this
MOST_DEPTH = 8192  # for Hopper's own product, which adds up its runs in bf16


# Selective recompute keeps this op's result, because its name has "projection" in it.
@custom_op("orthotrain_triton::fp8_projection")
def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """a bᵀ."""
    if run := _run_on_hopper(a, b, dtype):
        from orthotrain_triton.hopper import fp8

        out = _empty_product(a, a_scale, b, b_scale, dtype)
        fp8.multiply(out, a, a_scale, b, b_scale, run)
        return out
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=dtype)


def _run_on_hopper(a: Tensor, b: Tensor, dtype: torch.dtype) -> int:
    """The steps in a run of Hopper's own product, or 0 if that doesn't suit these matrices."""
    run = next((steps for steps in (4, 3) if a.shape[1] % (steps * 2 * TILE_DEPTH) == 0), 0)
    suits = run and a.shape[1] <= MOST_DEPTH and dtype == torch.bfloat16
    suits = suits and fills_the_card(a, len(b))
    return run if suits and suits_gluon("fp8", a.view(dtype), b.view(dtype)) else 0


@_product.register_fake
def _empty_product(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


def _both_ways(weight: Tensor) -> Quantised:
    return Quantised(*to_fp8(weight, False, True, True))


class Saved(NamedTuple):
    """What backward needs of one product x weightᵀ."""

    weight: Tensor
    weight_transposed: Tensor | None  # None where that would be a copy to keep for each layer
    weight_scale: Tensor
    x_transposed: Tensor
    x_scale: Tensor


def _forward(x: Quantised, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Saved]:
    kept = once_a_step(_both_ways, weight)
    w = kept or Quantised(*to_fp8(weight, False, True, False))
    y = _product(x.plain, x.scale, w.plain, w.scale, dtype)
    return y, Saved(weight, w.transposed if kept else None, w.scale, x.transposed, x.scale)


def _input_gradient(dy: Quantised, saved: Saved, dtype: torch.dtype) -> Tensor:
    weight, transposed, scale = saved[:3]
    if transposed is None:
        _, transposed, scale = to_fp8(weight, False, False, True)
    dx: Tensor = _product(dy.plain, dy.scale, transposed, scale, dtype)
    return dx


def _weight_gradient(dy: Quantised, saved: Saved, plan: Plan) -> Tensor:
    """Added to the sum so far, if there is one and cuBLAS can do that."""
    leaf, operands = plan.leaves[0], (dy.transposed, dy.scale, *saved[3:])
    adds = leaf is not None and leaf.is_cuda and cublas.library()
    if (total := take_gradient(leaf) if adds else None) is None:
        total = _product(*operands, plan.dtypes[0])
    else:
        cublas.add_product(total, *operands)
    return total


def _plan(weight: Tensor) -> Plan:
    """With gradients off, nothing needs the transpose of the input."""
    return unpack(weight if torch.is_grad_enabled() else weight.detach())[1]


def _aligned(x: Tensor) -> Tensor:
    """With zeros added to its last two axes, if their sizes need that."""
    rows, columns = (-size % ALIGNMENT for size in x.shape[-2:])
    return pad(x, (0, columns, 0, rows)) if rows or columns else x


def _rows_like(x: Tensor, y: Tensor, width: int) -> Tensor:
    """`y` without those zeros. Unlike `view`, this gives no view, which FSDP would warn of."""
    shape = *x.shape[:-1], width
    if y.shape != (rows := x.shape[:-1].numel(), width):
        y = y[:rows, :width].contiguous()
    unviewed: Tensor = torch.ops.aten._unsafe_view(y, shape)
    return unviewed


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, plan: Plan) -> Tensor:
        rounded = Quantised(*to_fp8(x, False, True, plan.needs_input))
        ctx.plan, (y, saved) = plan, _forward(rounded, weight, x.dtype)
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, (for_x, for_weight, _) = Saved(*ctx.saved_tensors), ctx.needs_input_grad
        dy = Quantised(*to_fp8(grad, True, for_x, for_weight))
        dx = _input_gradient(dy, saved, grad.dtype) if for_x else None
        return dx, _weight_gradient(dy, saved, ctx.plan) if for_weight else None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    aligned = _aligned(weight)
    y = _Linear.apply(_aligned(as_rows(x)), aligned, _plan(aligned))  # type: ignore[no-untyped-call, unused-ignore]
    y = _rows_like(x, y, len(weight))
    return y if bias is None else y + bias.to(y.dtype)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, activation: str, *plans: Plan
    ) -> Tensor:
        ctx.activation, ctx.plans = activation, plans
        rounded = Quantised(*to_fp8(x, False, True, plans[0].needs_input))
        projected, of_up = _forward(rounded, gate_up, x.dtype)
        hidden = Quantised(*activate(projected, down.shape[1], activation))
        y, of_down = _forward(hidden, down, x.dtype)
        ctx.save_for_backward(projected, *of_up, *of_down)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        projected, *others = ctx.saved_tensors
        of_up, of_down = Saved(*others[:5]), Saved(*others[5:])
        for_x, for_up, for_down = ctx.needs_input_grad[:3]
        dy = Quantised(*to_fp8(grad, True, True, for_down))
        *parts, hidden = differentiate(
            _input_gradient(dy, of_down, grad.dtype),
            *(projected, ctx.activation, for_x, for_up, of_down.x_scale if for_down else None),
        )
        d_projected, of_down = Quantised(*parts), of_down._replace(x_transposed=hidden)
        d_down = _weight_gradient(dy, of_down, ctx.plans[1]) if for_down else None
        d_up = _weight_gradient(d_projected, of_up, ctx.plans[0]) if for_up else None
        dx = _input_gradient(d_projected, of_up, grad.dtype) if for_x else None
        return dx, d_up, d_down, None, None, None


def mlp(x: Tensor, gate_up: Tensor, down: Tensor, *, activation: str = "swiglu") -> Tensor:
    if any(size % ALIGNMENT for size in down.shape):  # the gate and up are padded apart
        gate_up = _aligned(gate_up.unflatten(0, (-1, down.shape[1]))).flatten(0, 1)
    weights = gate_up, _aligned(down)
    y = _Mlp.apply(_aligned(as_rows(x)), *weights, activation, *[_plan(w) for w in weights])  # type: ignore[no-untyped-call, unused-ignore]
    return _rows_like(x, y, x.shape[-1])


class _Rotation(torch.autograd.Function):
    """QK-norm, if it is given weights, and RoPE."""

    @staticmethod
    def forward(
        ctx: Any,
        packed: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        counts: tuple[int, int],
        eps: float,
    ) -> tuple[Tensor, ...]:
        ctx.eps, (q, k, v) = eps, qk_norm.split(packed, *counts)
        ctx.save_for_backward(None if q_norm is None else packed, q_norm, k_norm, cos, sin)
        if q_norm is None:
            return qk_norm.split(pack(q, k, v, cos, sin, 1.0), *counts)
        return *qk_norm.forward(packed, q_norm, k_norm, cos, sin, *counts, eps), v

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, (for_q, for_k) = ctx.saved_tensors, ctx.needs_input_grad[1:3]
        if saved[0] is None:
            return pack(*upstream, *saved[3:], -1.0), *[None] * 6
        d_packed, d_norms = qk_norm.backward(*upstream, *saved, ctx.eps, for_q or for_k)
        return d_packed, d_norms[0] if for_q else None, d_norms[1] if for_k else None, *[None] * 4


def qkv_rope(
    x: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    heads: int,
    kv_heads: int,
    bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = linear(x, weight, bias), q_norm, k_norm, cos, sin
    q, k, v = _Rotation.apply(*tensors, (heads, kv_heads), eps)  # type: ignore[no-untyped-call, unused-ignore]
    return q, k, v
