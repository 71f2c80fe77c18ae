"""The one place where a fused op multiplies by a weight, and `ops.linear=fused`.

The weight may be frozen, and may have a low-rank term. That term's product is written first, and
the weight's own is added to it in fp32, so the sum needs no pass of its own. Hopper does both
in one product.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from orthotrain import LowRankSum, cast_weight, custom_op, gradient_dtype
from orthotrain_triton.hopper import MIN_WIDTH, TILE_COLUMNS, TILE_ROWS
from orthotrain_triton.hopper.compilers import suits_gluon
from orthotrain_triton.launching import cdiv, multiprocessors
from orthotrain_triton.low_rank import spread, thin_gradients
from orthotrain_triton.products import as_leaf, as_rows, weight_gradient

# Without a low-rank term, Hopper's product takes up to 15% less time than cuBLAS's if its sums are
# short, and 2% less if not. The host takes 35 µs longer to launch it, so it must save some.
LEAST_ROWS, SHORT_SUM, MANY_MULTIPLICATIONS = 4096, 2048, 55 * 10**9

Parts = tuple[Tensor, Tensor | None, Tensor | None]  # of a weight: its base, a and b


class Plan(NamedTuple):
    """What autograd's function must know of a product, besides its tensors."""

    spans: list[int]
    scale: float
    dtypes: list[torch.dtype | None]  # of the three parts' gradients; None for a frozen one
    leaves: list[Tensor | None]  # the three parts, for `take_gradient`

    @property
    def needs_input(self) -> bool:
        return self.dtypes[0] is not None or self.dtypes[1] is not None


def unpack(weight: Tensor | LowRankSum) -> tuple[Parts, Plan]:
    parts: Parts
    if isinstance(weight, LowRankSum):
        parts, scale = (weight.base, weight.a, weight.b), weight.scale
        spans = [end for span in weight.spans for end in span]
    else:
        parts, spans, scale = (weight, None, None), [], 1.0
    dtypes = [gradient_dtype(x) if x is not None and x.requires_grad else None for x in parts]
    return parts, Plan(spans, scale, dtypes, [as_leaf(x) for x in parts])


def prepare(parts: Parts, plan: Plan, dtype: torch.dtype) -> Parts:
    """The parts as the products take them."""
    base, a, b = parts
    if a is not None:
        a, b = cast_weight(a, dtype), spread(b, len(base), plan.spans, plan.scale, dtype)
    return cast_weight(base, dtype), a, b


def thin_of(x: Tensor, a: Tensor | None) -> Tensor | None:
    """x aᵀ, which everything here calls `thin`."""
    return None if a is None else functional.linear(x, a)


def multiply(
    x: Tensor, base: Tensor, thin: Tensor | None, b: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """x baseᵀ + thin bᵀ + bias."""
    y: Tensor
    if thin is None and not _may_beat_cublas(x, base):
        y = functional.linear(x, base, bias)
    else:
        y = _multiply(x, base, thin, b, bias)
    return y


def _may_beat_cublas(x: Tensor, base: Tensor) -> bool:
    if torch.compiler.is_compiling() or x.numel() < LEAST_ROWS * x.shape[-1]:
        return False
    return x.shape[-1] <= SHORT_SUM or x.numel() * len(base) >= MANY_MULTIPLICATIONS


# Selective recompute keeps this op's result, because its name has "projection" in it.
@custom_op("orthotrain_triton::projection")
def _multiply(
    x: Tensor, base: Tensor, thin: Tensor | None, b: Tensor | None, bias: Tensor | None
) -> Tensor:
    rows, thin = as_rows(x), None if thin is None else as_rows(thin)
    if bias is None and _suits_hopper(rows, base, thin, b):
        from orthotrain_triton.hopper import projection

        projection.multiply(y := x.new_empty(len(rows), len(base)), rows, base, thin, b)
    elif thin is None or b is None:
        y = functional.linear(rows, base, bias)
    else:
        y = functional.linear(thin, b, bias).addmm_(rows, base.T)
    return y.view(*x.shape[:-1], len(base))


def fills_the_card(x: Tensor, columns: int) -> bool:
    """Hopper's product has tiles of one size, so it pays only where those keep the card busy."""
    tiles = cdiv(len(x), TILE_ROWS) * cdiv(columns, TILE_COLUMNS)
    cores = multiprocessors(x.device)
    return tiles >= 0.8 * cores * cdiv(tiles, cores)


def _suits_hopper(x: Tensor, base: Tensor, thin: Tensor | None, b: Tensor | None) -> bool:
    pays = min(base.shape) >= MIN_WIDTH and fills_the_card(x, len(base))
    weights = [w if base.stride(1) == 1 else w.T for w in (base, b) if w is not None]
    inputs = [x] if thin is None else [x, thin]
    return pays and len(base) % 8 == 0 and suits_gluon("linear", *inputs, *weights)


@_multiply.register_fake
def _(x: Tensor, base: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], base.shape[0]))


def backward_without_x(
    dy: Tensor, prepared: Parts, thin: Tensor | None, plan: Plan, wanted: bool = True
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of x, if that is `wanted`, and of `thin` and b."""
    base, a, b = prepared
    if a is None:
        return multiply(dy, base.T, None, None) if wanted else None, None, None
    d_thin, d_b = thin_gradients(dy, thin, b, plan.spans, plan.scale)
    dx = multiply(dy, base.T, d_thin, a.T) if wanted else None
    return dx, d_thin, None if plan.dtypes[2] is None else d_b


def backward_with_x(
    dy: Tensor, d_thin: Tensor | None, x: Tensor | None, plan: Plan
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the base and of a."""
    each = zip((dy, d_thin), plan.dtypes, plan.leaves, strict=False)
    d_base, d_a = (
        None if dtype is None or x is None or g is None else weight_gradient(g, x, dtype, leaf)
        for g, dtype, leaf in each
    )
    return d_base, d_a


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, base: Tensor, a: Any, b: Any, plan: Plan
    ) -> Tensor:
        base, a, b = prepare((base, a, b), plan, x.dtype)
        ctx.plan, thin = plan, thin_of(x, a)
        ctx.save_for_backward(x if plan.needs_input else None, thin, base, a, b)
        y = multiply(x, base, thin, b, None if bias is None else bias.to(x.dtype))
        return y.detach()  # not a view, since a model couldn't write to one in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, thin, base, a, b = ctx.saved_tensors
        dx, d_thin, d_b = backward_without_x(
            dy, (base, a, b), thin, ctx.plan, ctx.needs_input_grad[0]
        )
        d_bias = as_rows(dy).sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        return dx, d_bias, *backward_with_x(dy, d_thin, x, ctx.plan), d_b, None


def linear(x: Tensor, weight: Tensor | LowRankSum, bias: Tensor | None = None) -> Tensor:
    parts, plan = unpack(weight)
    y: Tensor = _Linear.apply(x, bias, *parts, plan)  # type: ignore[no-untyped-call, unused-ignore]
    return y
