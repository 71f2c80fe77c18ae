"""The product with a weight, which may have a low-rank term added to it.

The term is never added to the weight itself, since in 16 bits that would round a small one away.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from orthotrain.measures import Measure, largest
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
from orthotrain.ops.pieces import by_rows
from orthotrain.ops.properties import Function

Spans = tuple[tuple[int, int], ...]


class LowRankSum(NamedTuple):
    """The matrix base + scale · b a, which ops take in place of a projection's weight.

    A weight that stacks several projections, as q, k and v, has a term for each span of its rows.
    """

    base: Tensor  # (rows, width)
    a: Tensor  # (terms · rank, width): the first term's rows, then the second's
    b: Tensor  # (the spans' rows, rank)
    spans: Spans  # each term's first row in `base` and the row past its last, in rising order
    scale: float

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    def numel(self) -> int:
        return self.base.numel()

    def terms(self) -> list[tuple[Tensor, Tensor]]:
        """Each span's a and b."""
        sizes = [stop - start for start, stop in self.spans]
        return list(zip(self.a.split(self.b.shape[1]), self.b.split_with_sizes(sizes), strict=True))

    def spread(self) -> Tensor:
        """scale · b with each term in its own rows and columns, to multiply the whole of a by."""
        pad, rows = partial(functional.pad, value=0.0), len(self.base)
        each = zip(self.terms(), self.spans, strict=True)
        columns = [pad(b, (0, 0, start, rows - stop)) for (_, b), (start, stop) in each]
        return self.scale * torch.cat(columns, dim=1)

    def term_times(self, x: Tensor) -> Tensor:
        """x (scale · b a)ᵀ, without that matrix."""
        thin = functional.linear(x, self.a.to(x.dtype))
        return functional.linear(thin, self.spread().to(x.dtype))

    def summed(self) -> Tensor:
        """The whole matrix, in fp32 or wider."""
        return widened(self.base) + widened(self.spread()) @ widened(self.a)


def linear(x: Tensor, weight: Tensor | LowRankSum, bias: Tensor | None = None) -> Tensor:
    """x weightᵀ + bias, in x's dtype."""
    bias = None if bias is None else bias.to(x.dtype)
    if isinstance(weight, LowRankSum):
        return functional.linear(x, weight.base.to(x.dtype), bias) + weight.term_times(x)
    return functional.linear(x, weight.to(x.dtype), bias)


def checked_base(op: str, x: Tensor, weight: Tensor | LowRankSum) -> Tensor:
    """The weight without its low-rank term, which must fit it."""
    if not isinstance(weight, LowRankSum):
        return weight
    base, a, b, spans, _ = weight
    expect_floats(op, {"x": x}, a=a, b=b)
    fits = base.ndim == a.ndim == b.ndim == 2 and a.shape[1] == base.shape[1] and b.numel() > 0
    fits = fits and len(a) == len(spans) * b.shape[1]
    fits = fits and len(b) == sum(stop - start for start, stop in spans)
    ends = [0, *(end for span in spans for end in span), len(base) if fits else 0]
    fits = fits and all(ends[i] + i % 2 <= ends[i + 1] for i in range(len(ends) - 1))
    expectation = f"a as (terms · rank, width) and b as (rows, rank), for the rising spans {spans}"
    expect(fits, op, expectation, base=base, a=a, b=b)
    return base


def with_term(draw: Inputs, base: Tensor, rank: int, *spans: tuple[int, int]) -> LowRankSum:
    """For a case: a term of about the base's size, on all its rows unless `spans` are given."""
    spans, width = spans or ((0, len(base)),), base.shape[1]
    a = draw.weight(len(spans) * rank, width, std=width**-0.5)
    b = draw.weight(sum(stop - start for start, stop in spans), rank, std=rank**-0.5)
    return LowRankSum(base, a, b, spans, 0.75)


def check(x: Tensor, weight: Tensor | LowRankSum, bias: Tensor | None = None) -> Request:
    base = checked_base("linear", x, weight)
    expect_floats("linear", {"x": x}, weight=base, bias=bias)
    fits = x.shape[-1:] == base.shape[1:] and (bias is None or bias.shape == base.shape[:1])
    expectation = "weight as (rows, width), and a bias for each row"
    expect(fits and base.ndim == 2, "linear", expectation, x=x, weight=base, bias=bias)
    return Request(x.device, x.dtype, width=x.shape[-1])


def _call(
    draw: Inputs,
    *,
    shape: tuple[int, ...],
    rows: int,
    rank: int = 0,
    spans: Spans = (),
    frozen: bool = False,
) -> Call:
    base = draw.weight(rows, shape[-1], std=shape[-1] ** -0.5, narrow=frozen)
    weight = with_term(draw, base.requires_grad_(not frozen), rank, *spans) if rank else base
    return Call(draw.activation(*shape), weight, None if frozen else draw.weight(rows))


def _one_signed(draw: Inputs, *, tokens: int, rows: int) -> Call:
    """No terms cancel, which shows a sum that drops its low bits, as fast FP8 products do."""
    return Call(draw.activation(tokens, 4096, mean=3), draw.weight(rows, 4096, mean=0.03, std=0.01))


def _keeps_a_small_term(run: Function, draw: Inputs) -> Iterator[Measure]:
    """The base's product is exactly 0, and the term would change none of its 16-bit values.

    A case couldn't show this, since its bound allows for one more rounding of the base.
    """
    call = _call(draw, shape=(9, 32), rows=24, rank=8, frozen=True).map(Tensor.detach)
    x, (base, _, b, *_), _ = call.args
    x[:, 16:], base[:, :16], base[:, 16:] = x[:, :16].mul_(4).round_(), 64, -64
    b.mul_(2**-6)
    exact = linear(*call.map(Tensor.double).args)
    bound = 4 * torch.finfo(draw.dtype).eps * largest(exact)  # for its five roundings
    yield Measure("output", largest(run(*call.args) - exact), bound)


def properties() -> Iterator[Property]:
    yield Property("small-term", _keeps_a_small_term, precisions=("bf16", "fp16"))


def cases() -> Iterator[Case]:
    yield Case("plain", partial(_call, shape=(3, 23, 41), rows=67))
    yield Case(
        "odd",
        partial(_call, shape=(3, 23, 41), rows=67, rank=3, spans=((1, 9), (30, 67))),
        varied=True,
    )
    yield Case("frozen-base", partial(_call, shape=(129, 64), rows=264, rank=16, frozen=True))
    large = partial(_call, shape=(4099, 64), rows=1160, rank=72, spans=((0, 520), (600, 1160)))
    yield Case("many-rows-and-ranks", large, size="medium")
    # A kernel may keep its own product for calls that fill a GPU.
    wide = partial(_call, shape=(4099, 1000), rows=1016, rank=8, frozen=True)
    yield Case("wide", partial(wide, shape=(8323, 512), rows=512), size="medium")
    yield Case("plain-one-signed", partial(_one_signed, tokens=9, rows=24), size="medium")
    yield Case("plain-wide-one-signed", partial(_one_signed, tokens=8323, rows=512), size="large")
    others: dict[str, dict[str, Any]] = {
        "wide-two-terms": {"rank": 40, "spans": ((0, 504), (504, 1016))},
        "wide-few-rows-covered": {"spans": ((8, 24),)},
        "wide-and-round": {"shape": (4, 1024, 1024), "rows": 1024, "rank": 64},
        "plain-wide": {"shape": (8323, 1016), "rows": 504, "rank": 0, "frozen": False},
        "plain-wide-768": {"shape": (10955, 768), "rows": 760, "rank": 0, "frozen": False},
        "wide-plain": {"rank": 0},
        "wide-many-tokens": {"shape": (16387, 1000)},
    }
    for name, changes in others.items():
        yield Case(name, partial(wide, **changes), size="large")


def workloads(device: str) -> Iterator[Workload]:
    tokens, width, rows = (8192, 2048, 1024) if device == "cuda" else (768, 256, 128)
    make = partial(_call, shape=(tokens, width), rows=rows, rank=16, frozen=True)
    yield Workload(f"{tokens}x{width}x{rows}", make, flops=4 * tokens * width * rows)


OP = Op(
    name="linear",
    reference=linear,
    check=check,
    cases=cases,
    properties=properties,
    pieces=by_rows("x", weight="weight"),
    workloads=workloads,
)
