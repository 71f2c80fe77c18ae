"""A fusion: dropout on a branch, its add to the residual stream, and the next RMSNorm."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.masks import DropoutKey, check_dropout
from orthotrain.masks.own_masks import filled_like
from orthotrain.measures import Measure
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
from orthotrain.ops.pieces import by_samples
from orthotrain.ops.properties import AWKWARD_KEYS, Function, mask_statistics, past_32_bits


def add_norm(
    branch: Tensor,  # (batch, ..., width)
    residual: Tensor,  # like branch
    weight: Tensor,  # (width,)
    *,
    eps: float = 1e-5,
    p: float = 0.0,
    key: DropoutKey | None = None,
    ops: Parts,
) -> tuple[Tensor, Tensor]:
    """Returns the new stream, which is residual + dropout(branch), and its RMSNorm."""
    stream = residual + (ops.dropout(branch, p=p, key=key) if p > 0 else branch)
    return stream, ops.rmsnorm(stream, weight, eps=eps)


def check(
    branch: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-5,
    p: float = 0.0,
    key: DropoutKey | None = None,
) -> Request:
    expect_floats("add_norm", {"branch": branch, "residual": residual}, weight=weight)
    fits = branch.ndim >= 2 and branch.shape == residual.shape
    fits = fits and weight.shape == branch.shape[-1:] and weight.numel() > 0
    expectation = "branch and residual as (batch, ..., width), and weight as (width,)"
    expect(fits, "add_norm", expectation, branch=branch, residual=residual, weight=weight)
    check_dropout(p, key, branch.shape[0])
    return Request(branch.device, branch.dtype, p=p, width=branch.shape[-1])


def read_mask(function: Function, call: Call) -> Tensor | None:
    options = call.named(add_norm)
    if not options["p"]:
        return None
    branch, residual, weight = (options.pop(name) for name in ("branch", "residual", "weight"))
    stream, _ = function(filled_like(branch, 1), filled_like(residual, 0), weight, **options)
    kept: Tensor = stream != 0
    return kept


def _call(
    draw: Inputs,
    *,
    shape: tuple[int, ...] = (3, 5, 64),
    p: float = 0.1,
    key: DropoutKey | None = None,
    mean: float = 0.0,
    std: float = 1.0,
    narrow: bool = False,
    **options: Any,
) -> Call:
    branch, residual = (draw.activation(*shape, mean=mean, std=std) for _ in range(2))
    weight = draw.weight(shape[-1], mean=1, std=0.2, narrow=narrow)
    return Call(branch, residual, weight, p=p, key=key or (draw.key() if p else None), **options)


def cases() -> Iterator[Case]:
    yield Case("round", _call)
    yield Case("odd", partial(_call, shape=(3, 5, 67)))  # rows start inside a group of the mask
    yield Case("two-axes", partial(_call, shape=(7, 24)))
    for p in 0.0, 1.0:
        yield Case(f"p-{p:g}", partial(_call, p=p))
    for name, key in AWKWARD_KEYS.items():
        yield Case(name, partial(_call, p=0.5, key=key))
    yield Case("one-past-a-tile", partial(_call, shape=(3, 11, 129), mean=5))
    yield Case("eps", partial(_call, eps=0.5))
    yield Case("small-values", partial(_call, std=2e-3))
    yield Case("large-values", partial(_call, std=300))
    yield Case("narrow-weights", partial(_call, narrow=True), precisions=("bf16", "fp16"))
    for width in 768, 4097:
        yield Case(f"width-{width}", partial(_call, shape=(2, 3, width), mean=2), size="medium")
    yield Case("many-rows", partial(_call, shape=(3, 2731, 64)), size="medium")


def _mask_statistics(function: Function, draw: Inputs) -> Iterator[Measure]:
    def read(p: float, key: DropoutKey) -> Tensor:
        ones = torch.ones(4, 1024, 64, device=draw.device, dtype=draw.dtype)
        stream, _ = function(ones, torch.zeros_like(ones), ones[0, 0].float(), p=p, key=key)
        kept: Tensor = stream.unflatten(1, (4, -1)) != 0
        return kept

    return mask_statistics(read, draw.key())


def properties() -> Iterator[Property]:
    yield Property("mask-statistics", _mask_statistics, size="medium", judges_masks=True)
    yield past_32_bits(partial(_call, shape=(524_289, 4096)), baseline="composed")


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (64, 256, 384), (16, 1024, 768), (8, 4096, 4096)
    for batch, tokens, width in on_gpu if device == "cuda" else ((12, 64, 128), (4, 256, 768)):
        make = partial(_call, shape=(batch, tokens, width))
        yield Workload(f"{batch}x{tokens}x{width}", make, elements_moved=9 * batch * tokens * width)


OP = Op(
    name="add_norm",
    reference=add_norm,
    check=check,
    cases=cases,
    properties=properties,
    read_mask=read_mask,
    parts=("dropout", "rmsnorm"),
    pieces=by_samples("branch", "residual"),
    workloads=workloads,
)
