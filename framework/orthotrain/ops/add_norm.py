"""A fusion: dropout on a branch, its add to the residual stream, and the next RMSNorm."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from orthotrain.masks import DropoutKey, check_dropout
from orthotrain.ops.contract import Case, Op, Request, Workload, expect, expect_floats
from orthotrain.ops.inputs import Call, Inputs

if TYPE_CHECKING:
    from orthotrain.registry import Ops


def add_norm(
    branch: Tensor,  # (batch, ..., width)
    residual: Tensor,  # like branch
    weight: Tensor,  # (width,)
    *,
    eps: float = 1e-5,
    p: float = 0.0,
    key: DropoutKey | None = None,
    ops: "Ops",
) -> tuple[Tensor, Tensor]:
    """The stream, residual + dropout(branch), and its RMSNorm."""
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


def _call(draw: Inputs, *, shape: tuple[int, ...], p: float = 0.1) -> Call:
    weight = draw.weight(shape[-1], mean=1, std=0.2)
    return Call(draw.activation(*shape), draw.activation(*shape), weight, p=p, key=draw.key())


def cases() -> Iterator[Case]:
    yield Case("odd", partial(_call, shape=(3, 5, 67)))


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
    parts=("dropout", "rmsnorm"),
    workloads=workloads,
)
