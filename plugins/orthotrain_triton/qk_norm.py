"""QK-norm and RoPE in one pass over the packed projection, forward and backward.

A program takes a few tokens through all their heads, so it reads their angles once. It keeps its
share of the norms' gradients to itself, and the shares are added afterwards in a fixed order.
"""

from collections.abc import Sequence
from typing import Any

import torch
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
from orthotrain_triton.vector_gradients import vector_gradients

PAIRS, WARPS, STAGES = 512, 2, 3  # a program holds this many pairs of channels at a time

_UNSPECIALISED = ["rows", "tokens"]


@triton.jit
def _place(
    rows: tl.tensor, tokens: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """This program's samples, tokens and channels, and which of them exist."""
    row = from_the_end().to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.broadcast_to(tl.arange(0, BLOCK).to(tl.int64)[None, :], ROWS, BLOCK)
    return row // tokens, row % tokens, channel, (row < rows) & (channel < HALF)


@triton.jit
def _address(x: Heads, head: tl.tensor, place: tl.tuple) -> tl.tensor:
    sample, token, channel, _ = place
    return (
        x.data
        + sample * x.batch
        + token * x.token
        + channel * x.dim
        + tl.cast(head, tl.int64) * x.head
    )


@triton.jit
def _load(x: Heads, head: tl.tensor, place: tl.tuple, HALF: tl.constexpr) -> tl.tuple:
    """A head's two halves."""
    at, inside = _address(x, head, place), place[3]
    second = tl.load(at + tl.cast(x.dim, tl.int64) * HALF, inside, 0.0)
    return tl.load(at, inside, 0.0).to(tl.float32), second.to(tl.float32)


@triton.jit
def _store(
    x: Heads, head: tl.tensor, place: tl.tuple, halves: tl.tuple, HALF: tl.constexpr
) -> None:
    at = _address(x, head, place)  # its last stride is 1
    tl.store(at, halves[0], place[3])
    tl.store(at + HALF, halves[1], place[3])


@triton.jit
def _load_pair(first: tl.tensor, second: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tuple:
    one, other = tl.load(first + at, inside, 0.0), tl.load(second + at, inside, 0.0)
    return one.to(tl.float32), other.to(tl.float32)


@triton.jit
def _mean(first: tl.tensor, second: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.sum(first + second, 1, keep_dims=True) / (2 * HALF)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _forward_kernel(
    sources: tl.tuple,  # q and k
    targets: tl.tuple,
    weights: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,  # the tokens of all the samples
    tokens: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    place = _place(rows, tokens, HALF, BLOCK, ROWS)
    _, token, channel, inside = place
    c, s = _load_pair(cos, sin, token * HALF + channel, inside)
    for part in tl.static_range(2):
        w1, w2 = _load_pair(weights[part], weights[part] + HALF, channel, inside)
        for head in tl.range(KV_HEADS if part else Q_HEADS, num_stages=STAGES):
            x1, x2 = _load(sources[part], head, place, HALF)
            inverse_rms = tl.rsqrt(_mean(x1 * x1, x2 * x2, HALF) + eps)
            y1, y2 = x1 * inverse_rms * w1, x2 * inverse_rms * w2
            _store(targets[part], head, place, (y1 * c - y2 * s, y2 * c + y1 * s), HALF)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _backward_kernel(
    upstream: tl.tuple,  # the gradients of q, k and v
    sources: tl.tuple,  # q and k before their norms
    targets: tl.tuple,  # where to write the gradients of the sources and of v
    weights: tl.tuple,
    shares: tl.tensor,  # (programs, 2, dim), of the weights' gradients; None if they are frozen
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    place = _place(rows, tokens, HALF, BLOCK, ROWS)
    _, token, channel, inside = place
    c, s = _load_pair(cos, sin, token * HALF + channel, inside)
    for part in tl.static_range(2):
        w1, w2 = _load_pair(weights[part], weights[part] + HALF, channel, inside)
        dw1, dw2 = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
        for head in tl.range(KV_HEADS if part else Q_HEADS, num_stages=STAGES):
            x1, x2 = _load(sources[part], head, place, HALF)
            g1, g2 = _load(upstream[part], head, place, HALF)
            g1, g2 = g1 * c + g2 * s, g2 * c - g1 * s
            # With eps=0, the rows past the end would otherwise add NaN to the sums.
            inverse_rms = tl.where(inside, tl.rsqrt(_mean(x1 * x1, x2 * x2, HALF) + eps), 0.0)
            x1, x2 = x1 * inverse_rms, x2 * inverse_rms
            dw1, dw2 = dw1 + g1 * x1, dw2 + g2 * x2
            g1, g2 = g1 * w1, g2 * w2
            along = _mean(g1 * x1, g2 * x2, HALF)
            dx = (g1 - x1 * along) * inverse_rms, (g2 - x2 * along) * inverse_rms
            _store(targets[part], head, place, dx, HALF)
        if shares is not None:  # or else the compiler drops the sums above
            column = tl.arange(0, BLOCK)
            mine = shares + (2 * tl.program_id(0).to(tl.int64) + part) * 2 * HALF + column
            tl.store(mine, tl.sum(dw1, 0), column < HALF)
            tl.store(mine + HALF, tl.sum(dw2, 0), column < HALF)
    for head in tl.range(KV_HEADS, num_stages=STAGES):
        _store(targets[2], head, place, _load(upstream[2], head, place, HALF), HALF)


def split(packed: Tensor, q_heads: int, kv_heads: int) -> tuple[Tensor, ...]:
    """The q, k and v in a projection, each as (batch, its heads, tokens, dim)."""
    by_head = packed.unflatten(-1, (q_heads + 2 * kv_heads, -1)).transpose(1, 2)
    return tuple(by_head.split([q_heads, kv_heads, kv_heads], dim=1))


def _tiling(q: Tensor) -> tuple[int, int, int]:
    """The number of programs, and the channels and tokens of each."""
    batch, _, tokens, dim = q.shape
    block = next_power_of_2(max(1, int(dim) // 2))
    rows = max(1, PAIRS // block)
    return cdiv(batch * tokens, rows), block, rows


def _launch(
    kernel: Any, q: Tensor, k: Tensor, *args: Any, cos: Tensor, sin: Tensor, eps: float
) -> None:
    (batch, q_heads, tokens, dim), (programs, block, rows) = q.shape, _tiling(q)
    launch(
        kernel,
        (programs,),
        q,
        *(*args, cos.contiguous(), sin.contiguous(), eps, batch * tokens, tokens),
        *(q_heads, k.shape[1], dim // 2, block, rows, STAGES if block <= PAIRS else 1),
        num_warps=WARPS,
    )


def _each(*tensors: Tensor) -> tuple[Heads, ...]:
    return tuple(map(heads, tensors))


@custom_op("orthotrain_triton::qk_norm")
def forward(
    packed: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_heads: int,
    kv_heads: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """q and k, normalised and rotated."""
    q, k, _ = split(packed, q_heads, kv_heads)
    turned, weights = (empty_heads(q), empty_heads(k)), (q_norm.contiguous(), k_norm.contiguous())
    _launch(_forward_kernel, q, k, _each(q, k), _each(*turned), weights, cos=cos, sin=sin, eps=eps)
    return turned


def backward(*args: Any, leaves: Sequence[Tensor | None] = ()) -> tuple[Tensor, Sequence[Tensor]]:
    """The gradient of `packed`, and if asked those of the norms' weights, which are `leaves`."""
    d_packed, shares = _backward(*args)
    return d_packed, vector_gradients(shares, leaves)


@custom_op("orthotrain_triton::qk_norm_backward")
def _backward(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    packed: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    for_norms: bool,
) -> tuple[Tensor, Tensor]:
    d_packed, counts = packed.new_empty(packed.shape), (dq.shape[1], dk.shape[1])
    q, k, _ = split(packed, *counts)
    shares = packed.new_empty((_tiling(q)[0], 2 * for_norms, len(q_norm)), dtype=torch.float32)
    tensors = _each(dq, dk, dv), _each(q, k), _each(*split(d_packed, *counts))
    weights = q_norm.contiguous(), k_norm.contiguous()
    wanted = shares if for_norms else None
    _launch(_backward_kernel, q, k, *tensors, weights, wanted, cos=cos, sin=sin, eps=eps)
    return d_packed, shares


@forward.register_fake
def _(packed: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, q_heads, kv_heads, _ = args
    q, k, _ = split(packed, q_heads, kv_heads)
    return empty_heads(q), empty_heads(k)


@_backward.register_fake
def _(dq: Tensor, dk: Tensor, dv: Tensor, packed: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    shares = dq.new_empty((_tiling(dq)[0], 2 * others[-1], dq.shape[3]), dtype=torch.float32)
    return packed.new_empty(packed.shape), shares
