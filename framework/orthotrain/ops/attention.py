"""Scaled dot-product attention, with the contract's dropout on its probabilities."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain import tolerances
from orthotrain.masks import (
    DropoutKey,
    GeneratorState,
    ReplayKey,
    attention_keep_mask,
    check_attention_size,
    check_dropout,
    keep_scale,
)
from orthotrain.masks.reading import filled_like, read_attention_mask
from orthotrain.measures import FP32_EPSILON, Measure, largest, value_range
from orthotrain.ops.contract import (
    Case,
    Exact,
    Op,
    Property,
    Request,
    Workload,
    expect,
    expect_floats,
    widened,
)
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.pieces import Piece, from_sample, tiles
from orthotrain.ops.properties import (
    AWKWARD_KEYS,
    Function,
    independence,
    keep_rate,
    past_32_bits,
    peak_memory,
    reuse,
    run_backward,
)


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
    weights = _softmax(_scores(q, k, scale), causal)
    return _dropped(weights, p, dropout_key).to(v.dtype) @ _by_query_head(v, q)


def _by_query_head(x: Tensor, q: Tensor) -> Tensor:
    group = q.shape[1] // x.shape[1]
    return x if group == 1 else x.repeat_interleave(group, dim=1)


def _scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return widened(q) @ widened(_by_query_head(k, q)).mT * scale


def _softmax(scores: Tensor, causal: bool) -> Tensor:
    if not causal:
        return scores.softmax(-1)
    queries, keys = scores.shape[2:]
    unseen = scores.new_ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    blind = unseen.all(-1, keepdim=True)  # softmax would give these rows NaN
    weights = scores.masked_fill(unseen & ~blind, -torch.inf).softmax(-1)
    return weights.masked_fill(blind, 0) if queries > keys else weights


def _dropped(weights: Tensor, p: float, key: DropoutKey | None) -> Tensor:
    if p == 0 or key is None:
        return weights
    keep = attention_keep_mask(weights.shape, p=p, key=key, device=weights.device)
    return torch.where(keep, weights * keep_scale(p), 0)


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


def yardstick(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    p: float = 0.0,
    dropout_key: DropoutKey | None = None,
) -> Tensor:
    """The reference with its scores rounded to the working dtype's digits, but not to its range."""
    scores = _scores(q, k, scale)
    digits, exponent = torch.frexp(scores.detach())
    scores = scores + torch.ldexp(digits.to(q.dtype) - digits, exponent)
    return _dropped(_softmax(scores, causal), p, dropout_key).to(v.dtype) @ _by_query_head(v, q)


def floors(exact: Exact) -> dict[str, float]:
    """Roundings of each formula on absolute values, where nothing cancels.

    The exponential turns a score's absolute error into a relative one, hence the term in scores.
    """
    q, k, v, causal, scale, p, key = exact.arguments.values()
    scores = _scores(q, k, scale)
    weights = _softmax(scores, causal)
    kept = _dropped(weights, p, key)
    q, k, v = q.abs(), _by_query_head(k, q).abs(), _by_query_head(v, q).abs()
    sizes = {"output": kept @ v}
    if (upstream := exact.upstream[0]) is not None:
        through = kept * (upstream.abs() @ v.mT)
        d_scores = through + weights * through.sum(-1, keepdim=True)
        d_scores *= q.shape[3] ** -0.5 if scale is None else abs(scale)
        groups = exact.arguments["k"].shape[1], -1
        sizes["grad q"] = d_scores @ k
        sizes["grad k"] = (d_scores.mT @ q).unflatten(1, groups).sum(2)
        sizes["grad v"] = (kept.mT @ upstream.abs()).unflatten(1, groups).sum(2)
    roundings = exact.epsilon + (3 + 4 * largest(scores)) * FP32_EPSILON
    return {name: roundings * largest(size) for name, size in sizes.items()}


def limits(exact: Exact, got: Mapping[str, Tensor]) -> Iterator[Measure]:
    q, k, v, _, scale, p, _ = exact.arguments.values()
    dtypes = dict.fromkeys(("input_dtype", "compute_dtype", "output_dtype"), exact.dtype)
    with suppress(OverflowError):  # the bound isn't defined
        bound = tolerances.attention_forward(
            value_range(q), value_range(k), value_range(v), k.shape[3], k.shape[2], scale, **dtypes
        )
        error = largest(got["output"] - exact.tensors["output"])
        yield Measure("output, analytic", error, bound * keep_scale(p))


def read_mask(attend: Function, call: Call) -> Tensor | None:
    return _spell_out(attend, call) if call.kwargs.get("p") else None


def _spell_out(attend: Function, call: Call) -> Tensor:
    options = call.named(attention)
    q, k, v = (options.pop(name) for name in "qkv")
    zeros = filled_like(q, 0), filled_like(k, 0)
    return read_attention_mask(lambda one_hot: attend(*zeros, one_hot, **options), v)


def pieces(arguments: Mapping[str, Any], elements: int) -> Iterator[Piece]:
    """Some samples, or some queries of one sample with the keys that they see, and their mask."""
    q, p, key = arguments["q"], arguments["p"], arguments["dropout_key"]
    (batch, heads, queries, _), keys = q.shape, arguments["k"].shape[2]
    rows = elements // max(heads * keys, 1)
    if queries > keys:  # a piece of the first queries could be left with no key
        rows = max(rows, queries)
    for samples, asking in tiles((batch, queries), rows):
        seen = keys - (queries - asking.stop) * arguments["causal"]
        mine, theirs = (samples, slice(None), asking), (samples, slice(None), slice(0, seen))
        changes = {}
        if p > 0:
            moved, shape = from_sample(key, samples.start), (*q[mine].shape[:3], seen)
            kept = attention_keep_mask(
                shape, p=p, key=moved, device=q.device, first_query=asking.start
            )
            changes["dropout_key"] = ReplayKey.of(moved, kept)
        yield Piece(mine, {"q": mine, "k": theirs, "v": theirs}, changes)


def _call(
    draw: Inputs,
    *,
    shape: tuple[int, ...] = (1, 2, 131, 64),
    kv_heads: int | None = None,
    keys: int | None = None,
    means: tuple[float, ...] = (0, 0, 0),  # of q, k and v
    stds: tuple[float, ...] = (1, 1, 1),
    p: float = 0.0,
    key: DropoutKey | None = None,
    **options: Any,
) -> Call:
    batch, heads, queries, dim = shape
    kv_shape = batch, kv_heads or heads, keys or queries, dim
    q, k, v = (
        draw.activation(*sizes, mean=mean, std=std)
        for sizes, mean, std in zip((shape, kv_shape, kv_shape), means, stds, strict=True)
    )
    return Call(q, k, v, p=p, dropout_key=key or (draw.key() if p else None), **options)


def cases() -> Iterator[Case]:
    """Most have heads of 64, since a GPU kernel is compiled anew for each head size."""
    whole_tiles = {"shape": (2, 4, 128, 64), "kv_heads": 2}  # often a fast path of its own
    small: dict[str, dict[str, Any]] = {
        "grouped": {"shape": (2, 4, 67, 64), "kv_heads": 2},
        "causal": {},
        "not-causal": {"causal": False},
        "one-token": {"shape": (3, 2, 1, 64)},
        "one-query": {"shape": (2, 6, 1, 64), "kv_heads": 1, "keys": 131},
        "fewer-queries": {"shape": (1, 2, 37, 64), "keys": 150},
        "more-queries": {"shape": (1, 2, 150, 64), "keys": 19},
        "unequal-not-causal": {"shape": (1, 2, 150, 64), "keys": 37, "causal": False},
        "grouped-not-causal": {"shape": (2, 4, 35, 64), "kv_heads": 2, "causal": False},
        "whole-tiles": whole_tiles,
        "scale": {"scale": 0.3},
        "tiny-scale": {"scale": 1e-8},
        # Padding that enters a sum scores 0, far above every real key.
        "one-past-a-tile": {"shape": (1, 2, 129, 64), "means": (1, -1, 3), "causal": False},
        "large-values": {"stds": (100, -100, 50)},
        "large-constants": {"means": (100, 100, 100), "stds": (0, 0, 0)},
        "very-negative-scores": {"means": (100, -100, 0), "stds": (0, 0, 1)},
        "head-24": {"shape": (1, 2, 67, 24)},
        "dropout": {"shape": (2, 4, 131, 64), "kv_heads": 2, "p": 0.1},
        "dropout-fewer-queries": {"shape": (2, 2, 37, 64), "keys": 150, "p": 0.5},
        "dropout-more-queries": {"shape": (2, 2, 150, 64), "keys": 37, "p": 0.3},
        "dropout-whole-tiles": whole_tiles | {"p": 0.1, "scale": 0.3},
        "dropout-all": {"shape": (1, 2, 19, 64), "p": 1.0},
    }
    for name, key in AWKWARD_KEYS.items():
        small[name] = {"shape": (2, 2, 35, 64), "p": 0.5, "key": key}
    medium: dict[str, dict[str, Any]] = {
        "many-whole-tiles": {"shape": (2, 2, 256, 64)},
        "many-tiles": {"shape": (1, 1, 1031, 64)},
        "many-keys": {"shape": (1, 2, 5, 64), "keys": 4099},
        "many-heads": {"shape": (9, 33, 7, 64), "kv_heads": 11},
        "zero-scale": {"scale": 0.0},
        "dropout-many-tiles": {"shape": (1, 2, 515, 64), "p": 0.1, "causal": False},
        "dropout-many-whole-tiles": {"shape": (2, 2, 512, 64), "kv_heads": 1, "p": 0.1},
        "dropout-many-heads": {"shape": (9, 33, 7, 64), "kv_heads": 11, "p": 0.5},
        "dropout-head-128": {"shape": (1, 2, 131, 128), "p": 0.1},
    }
    for dim in 16, 32, 80, 96, 128, 256:
        medium[f"head-{dim}"] = {"shape": (1, 2, 131, dim)}
    yield from (Case(name, partial(_call, **how)) for name, how in small.items())
    yield from (Case(name, partial(_call, **how), size="medium") for name, how in medium.items())


def _alignment(attend: Function, draw: Inputs) -> Iterator[Measure]:
    """One zero query takes the mean of the values 1, 2 and 3. Aligned top-left it would take 1."""
    v = torch.arange(1, 4).to(draw.device, draw.dtype).view(1, 1, 3, 1).repeat(1, 1, 1, 64)
    out = attend(v.new_zeros(1, 1, 1, 64), v, v)
    yield Measure("distance from 2", largest(out - 2), 4 * torch.finfo(draw.dtype).eps)


def _causality(attend: Function, draw: Inputs) -> Iterator[Measure]:
    call = _call(draw)
    causal = run_backward(attend, call, draw)
    change = largest(causal[0] - attend(*call.args, causal=False))
    yield Measure("change without the causal mask", change, 0, at_least=True)
    for name, x in zip("qkv", call.args, strict=True):
        yield Measure(f"size of grad {name}", largest(x.grad), 0, at_least=True)


def _sharp(attend: Function, draw: Inputs) -> Iterator[Measure]:
    """Rounding picks the winner here, so any mixture of the values will do."""
    q, k, v = _call(draw).args
    out = attend(q, k, v, scale=1e8).double()
    outside = out - out.clamp(v.amin(2, keepdim=True), v.amax(2, keepdim=True))
    bound = 2 * torch.finfo(draw.dtype).eps * largest(v)
    yield Measure("output outside the range of v", largest(outside), bound)


def _even_call(draw: Inputs, p: float, key: DropoutKey, heads: int = 2) -> Call:
    q, k = (torch.zeros(2, n, 131, 64, device=draw.device, dtype=draw.dtype) for n in (heads, 2))
    return Call(q, k, k.clone().requires_grad_(), causal=False, p=p, dropout_key=key)


def _mask_bits(attend: Function, draw: Inputs) -> Iterator[Measure]:
    """One-hot upstream gradients spell out backward's mask, as one-hot values do forward's."""
    call = _even_call(draw, 0.3, draw.key())
    v = call.args[2]

    def grad_v(upstream: Tensor) -> Tensor:
        out = attend(*call.args, **call.kwargs)
        gradient: Tensor = torch.autograd.grad(out, v, upstream.detach())[0]
        return gradient

    contract = attention_keep_mask((2, 2, 131, 131), p=0.3, key=draw.key(), device=draw.device)
    masks = {"output": _spell_out(attend, call), "grad v": read_attention_mask(grad_v, v).mT}
    for name, mask in masks.items():
        yield Measure(f"{name}, wrong mask bits", (mask != contract).sum().item(), 0)


def _read(attend: Function, draw: Inputs, p: float, key: DropoutKey, heads: int = 2) -> Tensor:
    return _spell_out(GeneratorState(draw.device).rewound(attend), _even_call(draw, p, key, heads))


def _mask_statistics(attend: Function, draw: Inputs) -> Iterator[Measure]:
    read = partial(_read, attend, draw)
    yield keep_rate(read(0.1, draw.key()), 0.1)
    yield from independence(read, draw.key())
    yield reuse(read, draw.key())


def _grouped_masks(attend: Function, draw: Inputs) -> Iterator[Measure]:
    """Query heads that share a kv head still have a mask each."""
    yield reuse(partial(_read, attend, draw, heads=4), draw.key())


def _long(attend: Function, draw: Inputs) -> Iterator[Measure]:
    """The whole is finite, and its last queries, which see every tile, are right."""
    call = _call(draw, shape=(1, 8, 8192, 64))
    (out,) = run_backward(attend, call, draw)
    results = out, *(x.grad for x in call.args)
    yield Measure("values not finite", sum((~x.isfinite()).sum().item() for x in results), 0)
    q, k, v = (x.detach() for x in call.args)
    last = q[:, :, -32:], k, v
    want = attention(*(x.double() for x in last))
    arguments = Call(*last).map(Tensor.double).named(attention)
    floor = floors(Exact(arguments, [None], {"output": want}, draw.dtype))["output"]
    bound = 2 * largest(yardstick(*last) - want) + floor
    yield Measure("output of the last queries", largest(out[:, :, -32:] - want), bound)


def _memory(attend: Function, draw: Inputs) -> Iterator[Measure]:
    ours, composed = (
        peak_memory(
            partial(run_backward, f, _call(draw, shape=(2, 8, 2048, 64)), draw), draw.device
        )
        for f in (attend, attention)
    )
    yield Measure("peak memory in bytes", ours, composed / 2)


def properties() -> Iterator[Property]:
    yield Property("bottom-right", _alignment)
    yield Property("causality", _causality)
    yield Property("huge-scale", _sharp)
    yield Property("mask-bits", _mask_bits, contract_masks=True)
    yield Property("mask-statistics", _mask_statistics, size="medium", judges_masks=True)
    yield Property("grouped-masks", _grouped_masks, size="medium", judges_masks=True)
    for name, measure in ("length-8192", _long), ("memory", _memory):
        yield Property(name, measure, size="large", binds=lambda name, device: name == "flash")
    yield past_32_bits(partial(_call, shape=(16385, 8, 256, 64), p=0.1), baseline="composed")


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (64, 6, 256, 64), (16, 12, 1024, 64), (2, 8, 8192, 64), (4, 16, 4096, 128)
    on_cpu = (12, 4, 64, 32), (4, 4, 256, 32), (1, 4, 1024, 64)
    for p in 0.1, 0.0:
        for shape in on_gpu if device == "cuda" else on_cpu:
            batch, heads, length, dim = shape
            flops = 7 * batch * heads * length**2 * dim  # 7 products, each over half the square
            name = f"{batch}x{heads}x{length}x{dim}-p{p:g}"
            yield Workload(name, partial(_call, shape=shape, p=p), flops=flops)


OP = Op(
    name="attention",
    reference=attention,
    check=check,
    cases=cases,
    properties=properties,
    yardstick=yardstick,
    floors=floors,
    limits=limits,
    read_mask=read_mask,
    pieces=pieces,
    workloads=workloads,
)
