"""`ops.rope=fused`: rotates q and k in one launch. Backward rotates them the other way."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from orthotrain import custom_op
from orthotrain_triton.launching import (
    Heads,
    cdiv,
    empty_heads,
    from_the_end,
    heads,
    launch,
    next_power_of_2,
)

PAIRS, WARPS = 1024, 4  # pairs of channels in a program


@triton.jit
def _turn(
    source: Heads,
    target: Heads,
    cos: tl.tensor,  # None to copy
    sin: tl.tensor,
    direction: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,  # of heads
    tokens: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = from_the_end().to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, token, sample = row % count, row // count % tokens, row // count // tokens
    channel = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    inside = (sample < batch) & (channel < HALF)
    read = source.data + sample * source.batch + head * source.head + token * source.token
    first = tl.load(read + channel * source.dim, inside).to(tl.float32)
    second = tl.load(read + (channel + HALF) * source.dim, inside).to(tl.float32)
    if cos is not None:
        c = tl.load(cos + token * HALF + channel, inside).to(tl.float32)
        s = tl.load(sin + token * HALF + channel, inside).to(tl.float32) * direction
        first, second = first * c - second * s, second * c + first * s
    write = target.data + sample * target.batch + head * target.head + token * target.token
    tl.store(write + channel * target.dim, first, inside)
    tl.store(write + (channel + HALF) * target.dim, second, inside)


@triton.jit(do_not_specialize=["batch", "q_heads", "kv_heads", "tokens"])
def _rope_kernel(
    sources: tl.tuple,  # q, k and v, which is only copied
    targets: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    direction: tl.tensor,
    batch: tl.tensor,
    q_heads: tl.tensor,
    kv_heads: tl.tensor,
    tokens: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    part = tl.program_id(1)
    if part == 0:
        _turn(
            sources[0], targets[0], cos, sin, direction, batch, q_heads, tokens, HALF, BLOCK, ROWS
        )
    elif part == 1:
        _turn(
            sources[1], targets[1], cos, sin, direction, batch, kv_heads, tokens, HALF, BLOCK, ROWS
        )
    else:
        _turn(sources[2], targets[2], None, None, 0, batch, kv_heads, tokens, HALF, BLOCK, ROWS)


def turn(
    sources: Sequence[Tensor], targets: Sequence[Tensor], cos: Tensor, sin: Tensor, direction: float
) -> None:
    """Rotate q and k into their targets, which may be the same tensors. A given v is copied."""
    (batch, q_heads, tokens, dim), kv_heads = sources[0].shape, sources[1].shape[1]
    block = next_power_of_2(max(1, dim // 2))
    rows = max(1, PAIRS // block)
    launch(
        _rope_kernel,
        (cdiv(batch * tokens * max(q_heads, kv_heads), rows), len(sources)),
        cos,
        # Without a v, k is passed again and never read, so both uses share one compiled kernel.
        *((heads(x[0]), heads(x[1]), heads(x[-1])) for x in (sources, targets)),
        *(cos.contiguous(), sin.contiguous(), direction),
        *(batch, q_heads, kv_heads, tokens, dim // 2, block, rows),
        num_warps=WARPS,
    )


@custom_op("orthotrain_triton::rope")
def _rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: float
) -> tuple[Tensor, Tensor]:
    turned = _outputs(q, k)
    turn((q, k), turned, cos, sin, direction)
    return turned


@_rope.register_fake
def _outputs(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_heads(q), empty_heads(k)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, cos, sin, ctx.direction = inputs
    ctx.save_for_backward(cos, sin)


def _differentiate(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
    return *_rope(dq, dk, *ctx.saved_tensors, -ctx.direction), None, None, None


_rope.register_autograd(_differentiate, setup_context=_save)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    q, k = _rope(q, k, cos, sin, 1.0)
    return q, k
