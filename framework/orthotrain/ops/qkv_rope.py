"""A fusion: the merged q, k and v projection, its split into heads, QK-norm, and RoPE."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from orthotrain.ops.contract import (
    Case,
    Op,
    Parts,
    Property,
    Request,
    Workload,
    expect,
    expect_floats,
)
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.low_rank import LowRankSum, checked_base, linear, with_term
from orthotrain.ops.pieces import by_samples
from orthotrain.ops.properties import past_32_bits
from orthotrain.ops.rope import check_tables, draw_tables


def qkv_rope(
    x: Tensor,  # (batch, tokens, width)
    weight: Tensor | LowRankSum,  # ((heads + 2 kv_heads) · dim, width): q's rows, k's, then v's
    cos: Tensor,  # (tokens, dim / 2)
    sin: Tensor,  # like cos
    *,
    heads: int,
    kv_heads: int,
    bias: Tensor | None = None,  # one for each row of weight
    q_norm: Tensor | None = None,  # (dim,): the weight of an RMSNorm over each head of q
    k_norm: Tensor | None = None,  # the same for k; give both or neither
    eps: float = 1e-5,  # of those norms
    ops: Parts,
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as attention takes them, with q and k normalised if asked, and then rotated."""
    q, k, v = project_heads(x, weight, heads, kv_heads, bias)
    if q_norm is not None:
        q, k = ops.rmsnorm(q, q_norm, eps=eps), ops.rmsnorm(k, k_norm, eps=eps)
    q, k = ops.rope(q, k, cos, sin)
    return q, k, v


def project_heads(
    x: Tensor, weight: Tensor | LowRankSum, heads: int, kv_heads: int, bias: Tensor | None = None
) -> list[Tensor]:
    """q, k and v, each as (batch, its heads, tokens, dim)."""
    packed = linear(x, weight, bias)
    packed = packed.unflatten(-1, (heads + 2 * kv_heads, -1))
    return [part.transpose(1, 2) for part in packed.split([heads, kv_heads, kv_heads], dim=2)]


def check(
    x: Tensor,
    weight: Tensor | LowRankSum,
    cos: Tensor,
    sin: Tensor,
    *,
    heads: int,
    kv_heads: int,
    bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-5,
) -> Request:
    weight, norms = checked_base("qkv_rope", x, weight), {"q_norm": q_norm, "k_norm": k_norm}
    expect_floats("qkv_rope", {"x": x}, weight=weight, cos=cos, sin=sin, bias=bias, **norms)
    fits = x.ndim == 3 and weight.ndim == 2 and weight.shape[1] == x.shape[2]
    fits = fits and min(heads, kv_heads) > 0 and len(weight) % (2 * (heads + 2 * kv_heads)) == 0
    expectation = "x as (batch, tokens, width), weight as ((heads + 2 kv_heads) · even dim, width)"
    expect(fits, "qkv_rope", expectation, x=x, weight=weight)
    dim = len(weight) // (heads + 2 * kv_heads)
    check_tables("qkv_rope", cos, sin, x.shape[1], dim)
    fits = bias is None or bias.shape == weight.shape[:1]
    expect(fits, "qkv_rope", "a bias for each row of weight", weight=weight, bias=bias)
    if q_norm is not None or k_norm is not None:
        fits = all(norm is not None and norm.shape == (dim,) for norm in norms.values())
        expect(fits, "qkv_rope", "both q_norm and k_norm as (dim,), or neither", **norms)
    return Request(x.device, x.dtype, head_dim=dim, width=x.shape[2])


def _call(
    draw: Inputs,
    *,
    shape: tuple[int, ...],
    heads: int,
    kv_heads: int,
    dim: int,
    narrow: bool = False,
    std: float = 1.0,
    table_scale: float = 1.0,
    biased: bool = False,
    normed: bool = False,
    rank: int = 0,  # of a term for q and one for v
    **options: Any,
) -> Call:
    (_, tokens, width), rows = shape, (heads + 2 * kv_heads) * dim
    weight = draw.weight(rows, width, std=width**-0.5, narrow=narrow)
    cos, sin = draw_tables(draw, tokens, dim, scale=table_scale)
    x = draw.activation(*shape, std=std)
    if biased:
        options["bias"] = draw.weight(rows, narrow=narrow)
    for name in ("q_norm", "k_norm") if normed else ():
        options[name] = draw.weight(dim, mean=1, std=0.3, narrow=narrow)
    spans = (0, heads * dim), (rows - kv_heads * dim, rows)
    given = with_term(draw, weight, rank, *spans) if rank else weight
    return Call(x, given, cos, sin, heads=heads, kv_heads=kv_heads, **options)


def _signed_norms(draw: Inputs) -> Call:
    """Some weights are 0, which breaks a backward that divides by them to recover q and k."""
    call = _call(draw, shape=(2, 9, 32), heads=2, kv_heads=1, dim=32, normed=True)
    for name in "q_norm", "k_norm":
        call.kwargs[name].detach().sub_(1)[::5] = 0
    return call


def cases() -> Iterator[Case]:
    grouped = partial(_call, shape=(2, 19, 32), heads=4, kv_heads=2, dim=64)
    yield Case("grouped", grouped)
    yield Case("odd", partial(grouped, shape=(2, 67, 41), heads=3, kv_heads=3, dim=24))
    yield Case("one-token", partial(grouped, shape=(3, 1, 32)))
    yield Case("one-past-a-tile", partial(grouped, shape=(1, 129, 65), kv_heads=1, dim=32))
    yield Case("narrow-weights", partial(grouped, narrow=True), precisions=("bf16", "fp16"))
    for dim in 16, 80, 96, 128, 256:
        yield Case(f"head-{dim}", partial(grouped, dim=dim), size="medium")
    yield Case("many-tokens", partial(grouped, shape=(1, 2051, 32), dim=16), size="medium")
    yield from _cases_with_options()


def _cases_with_options() -> Iterator[Case]:
    plain = partial(_call, shape=(2, 9, 32), heads=4, kv_heads=2, dim=32)
    normed = partial(plain, normed=True)
    everything = partial(normed, biased=True, table_scale=1.3, eps=0.1)
    yield Case("scaled-tables", partial(plain, table_scale=1.3))
    yield Case("bias", partial(plain, biased=True), varied=True)
    yield Case("low-rank", partial(plain, rank=4), varied=True)
    yield Case("qk-norm", normed)
    yield Case("qk-norm-low-rank", partial(everything, rank=8))
    yield Case("qk-norm-and-bias", everything, varied=True)
    yield Case("qk-norm-odd", partial(everything, shape=(2, 35, 41), heads=3, kv_heads=3, dim=24))
    yield Case("qk-norm-one-token", partial(normed, shape=(3, 1, 32), eps=0.0))
    yield Case("qk-norm-small-values", partial(normed, std=2e-3))  # where the default eps matters
    yield Case("qk-norm-large-values", partial(normed, std=300))  # squares overflow fp16
    yield Case("qk-norm-zeros", partial(normed, std=0))
    yield Case("qk-norm-signed-weights", _signed_norms)
    narrow = partial(everything, narrow=True)
    yield Case("qk-norm-narrow-weights", narrow, precisions=("bf16", "fp16"))
    for dim in 80, 128, 256:
        yield Case(f"qk-norm-head-{dim}", partial(normed, dim=dim), size="medium")
    many = partial(everything, shape=(3, 2051, 32), heads=2, kv_heads=1, dim=64)
    yield Case("qk-norm-many-tokens", many, size="medium")


def properties() -> Iterator[Property]:
    make = partial(_call, shape=(4097, 128, 64), heads=64, kv_heads=2, dim=64)
    yield past_32_bits(make, baseline="composed")
    normed = partial(make, normed=True)
    yield past_32_bits(normed, baseline="composed", name="qk-norm-past-32-bits")


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (64, 256, 384), (16, 1024, 768)
    for batch, tokens, width in on_gpu if device == "cuda" else ((12, 64, 128), (4, 256, 384)):
        heads = width // 64
        make = partial(_call, shape=(batch, tokens, width), heads=heads, kv_heads=heads, dim=64)
        yield Workload(f"{batch}x{tokens}x{width}", make, flops=18 * batch * tokens * width**2)
    batch, tokens, width = (4, 2048, 1024) if device == "cuda" else (4, 256, 256)
    grouped = partial(_call, heads=width // 64, kv_heads=width // 128, dim=128)
    make = partial(grouped, shape=(batch, tokens, width), normed=True)
    yield Workload(f"{batch}x{tokens}x{width}-qk-norm", make, flops=24 * batch * tokens * width**2)


OP = Op(
    name="qkv_rope",
    reference=qkv_rope,
    check=check,
    cases=cases,
    properties=properties,
    later_arguments=("bias", "q_norm", "k_norm", "eps"),
    parts=("rope", "rmsnorm"),
    uses_part=lambda part, arguments: part == "rope" or "q_norm" in arguments,
    pieces=by_samples("x"),
    workloads=workloads,
)
