"""Rotary position embedding, in the rotate-half convention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.ops.contract import (
    Case,
    Op,
    Property,
    Request,
    Workload,
    expect,
    expect_floats,
    widened,
)
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.pieces import by_samples
from orthotrain.ops.properties import past_32_bits


def rope(
    q: Tensor,  # (batch, heads, tokens, dim)
    k: Tensor,  # (batch, kv_heads, tokens, dim)
    cos: Tensor,  # (tokens, dim / 2)
    sin: Tensor,  # like cos
) -> tuple[Tensor, Tensor]:
    """Turn channels (i, i + dim / 2) of each head by the token's i-th angle."""

    def turned(x: Tensor) -> Tensor:
        first, second = widened(x).chunk(2, dim=-1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)

    return turned(q), turned(k)


def rope_frequencies(dim: int, theta: float) -> Tensor:
    """The angle by which each pair of channels turns from one position to the next, in fp32."""
    frequencies: Tensor = 1 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    return frequencies


def rope_tables(tokens: int, dim: int, theta: float = 10000.0) -> tuple[Tensor, Tensor]:
    """The cosines and sines for positions 0 to `tokens` - 1, in fp32."""
    angles = torch.arange(tokens, dtype=torch.float32)[:, None] * rope_frequencies(dim, theta)
    return angles.cos(), angles.sin()


def check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Request:
    expect_floats("rope", {"q": q, "k": k}, cos=cos, sin=sin)
    fits = q.ndim == k.ndim == 4 and q.shape[0] == k.shape[0] and q.shape[2:] == k.shape[2:]
    fits = fits and q.shape[3] % 2 == 0 and q.shape[1] > 0 and k.shape[1] > 0
    expect(fits, "rope", "q and k as (batch, heads, tokens, an even dim)", q=q, k=k)
    check_tables("rope", cos, sin, q.shape[2], q.shape[3])
    return Request(q.device, q.dtype, head_dim=q.shape[3])


def check_tables(op: str, cos: Tensor, sin: Tensor, tokens: int, dim: int) -> None:
    fits = cos.shape == sin.shape == (tokens, dim // 2)
    expect(fits, op, "cos and sin as (tokens, dim / 2)", cos=cos, sin=sin)
    constant = not (cos.requires_grad or sin.requires_grad)
    expect(constant, op, "cos and sin that require no gradient", cos=cos, sin=sin)


def draw_tables(
    draw: Inputs, tokens: int, dim: int, *, narrow: bool = False, scale: float = 1.0
) -> list[Tensor]:
    """Tables of arbitrary angles, which a kernel can't work out for itself."""
    angles = draw.normal(tokens, dim // 2, std=3)
    return [(x * scale).to(draw.dtype if narrow else x.dtype) for x in (angles.cos(), angles.sin())]


def _call(
    draw: Inputs, *, shape: tuple[int, ...], kv_heads: int | None = None, **tables: Any
) -> Call:
    batch, heads, tokens, dim = shape
    k = draw.activation(batch, kv_heads or heads, tokens, dim)
    return Call(draw.activation(*shape), k, *draw_tables(draw, tokens, dim, **tables))


def cases() -> Iterator[Case]:
    yield Case("grouped", partial(_call, shape=(2, 6, 19, 64), kv_heads=2))
    yield Case("odd", partial(_call, shape=(2, 3, 67, 24)))
    yield Case("one-token", partial(_call, shape=(3, 2, 1, 64)))
    yield Case("one-past-a-tile", partial(_call, shape=(1, 2, 129, 32)))
    narrow = partial(_call, shape=(2, 2, 19, 64), narrow=True)
    yield Case("narrow-tables", narrow, precisions=("bf16", "fp16"))
    # YaRN scales the tables, so the reverse rotation no longer undoes the forward one.
    yield Case("scaled-tables", partial(_call, shape=(2, 2, 19, 64), scale=1.3))
    for dim in 2, 16, 80, 96, 128, 256:
        yield Case(f"head-{dim}", partial(_call, shape=(2, 3, 19, dim)), size="medium")
    yield Case("many-tokens", partial(_call, shape=(1, 2, 4099, 16), kv_heads=1), size="medium")
    yield Case("many-heads", partial(_call, shape=(9, 33, 3, 64), kv_heads=11), size="medium")


def properties() -> Iterator[Property]:
    yield past_32_bits(partial(_call, shape=(4097, 32, 128, 128), kv_heads=2), baseline="composed")


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (64, 6, 256, 64), (16, 12, 1024, 64), (4, 32, 4096, 128)
    for shape in on_gpu if device == "cuda" else ((12, 4, 64, 32), (4, 12, 256, 64)):
        moved = 8 * torch.Size(shape).numel()
        yield Workload("x".join(map(str, shape)), partial(_call, shape=shape), elements_moved=moved)


OP = Op(
    name="rope",
    reference=rope,
    check=check,
    cases=cases,
    properties=properties,
    pieces=by_samples("q", "k"),
    workloads=workloads,
)
