"""Scaled dot-product attention, with the contract's dropout on its probabilities."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from orthotrain.masks import (
    DropoutKey,
    attention_keep_mask,
    check_attention_size,
    check_dropout,
    keep_scale,
)
from orthotrain.ops.contract import Case, Op, Request, Workload, expect, expect_floats, widened
from orthotrain.ops.inputs import Call, Inputs


def attention(
    q: Tensor,  # (batch, heads, queries, dim)
    k: Tensor,  # (batch, kv_heads, keys, dim)
    v: Tensor,  # like k
    *,
    causal: bool = True,
    scale: float | None = None,
    p: float = 0.0,
    dropout_key: DropoutKey | None = None,
) -> Tensor:
    """softmax(q kᵀ · scale) v, where `scale` defaults to 1 / √dim.

    Query head h reads kv head h // (heads / kv_heads). A causal mask aligns bottom-right, so the
    last query sees every key. A query that sees no key gives zeros.
    """
    batch, heads, queries, dim = q.shape
    kv_heads, keys = k.shape[1:3]
    if heads != kv_heads:
        k, v = (x.repeat_interleave(heads // kv_heads, dim=1) for x in (k, v))
    scores = widened(q) @ widened(k).mT * (dim**-0.5 if scale is None else scale)
    if causal:
        unseen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(
            keys - queries + 1
        )
        blind = unseen.all(-1, keepdim=True)  # softmax would give these rows NaN
        scores = scores.masked_fill(unseen & ~blind, -torch.inf)
    weights = scores.softmax(-1)
    if causal and queries > keys:
        weights = weights.masked_fill(blind, 0)
    if p > 0 and dropout_key is not None:
        shape = batch, heads, queries, keys
        keep = attention_keep_mask(shape, p=p, key=dropout_key, device=q.device)
        weights = torch.where(keep, weights * keep_scale(p), 0)
    return weights.to(v.dtype) @ v


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    p: float = 0.0,
    dropout_key: DropoutKey | None = None,
) -> Request:
    expect_floats("attention", {"q": q, "k": k, "v": v})
    fits = q.ndim == k.ndim == 4 and k.shape == v.shape
    fits = fits and q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3] > 0
    expectation = "q as (batch, heads, queries, dim), and k and v as (batch, kv_heads, keys, dim)"
    expect(fits, "attention", expectation, q=q, k=k, v=v)
    grouped = k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0
    expect(grouped, "attention", "heads to be a multiple of kv_heads", q=q, k=k)
    check_dropout(p, dropout_key, q.shape[0], "dropout_key")
    if p > 0:
        check_attention_size(q.shape[1], max(q.shape[2], k.shape[2]))
    return Request(q.device, q.dtype, p=p, head_dim=q.shape[3])


def _call(draw: Inputs, *, shape: tuple[int, ...], p: float = 0.0) -> Call:
    q, k, v = (draw.activation(*shape) for _ in range(3))
    return Call(q, k, v, p=p, dropout_key=draw.key() if p else None)


def cases() -> Iterator[Case]:
    yield Case("odd", partial(_call, shape=(2, 3, 131, 16), p=0.1))


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (64, 6, 256, 64), (16, 12, 1024, 64), (2, 8, 8192, 64), (4, 16, 4096, 128)
    on_cpu = (12, 4, 64, 32), (4, 4, 256, 32), (1, 4, 1024, 64)
    for p in 0.1, 0.0:
        for shape in on_gpu if device == "cuda" else on_cpu:
            batch, heads, length, dim = shape
            flops = 7 * batch * heads * length**2 * dim  # 7 products, each over half the square
            name = f"{batch}x{heads}x{length}x{dim}-p{p:g}"
            yield Workload(name, partial(_call, shape=shape, p=p), flops=flops)


OP = Op(name="attention", reference=attention, check=check, cases=cases, workloads=workloads)
