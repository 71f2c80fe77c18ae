"""The lookup of each token's row, and its cast to the activations' dtype."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from orthotrain.measures import Measure, largest
from orthotrain.ops.contract import FLOATS, Case, Op, Property, Request, Workload, expect, widened
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.properties import Function, huge

# On a GPU, PyTorch's backward for a lookup of more tokens than this sums in an unpredictable order.
REPEATABLE_TOKENS = 3072


def embedding(
    tokens: Tensor,  # (...), int64 or int32
    weight: Tensor,  # (vocabulary, width)
    *,
    dtype: torch.dtype,
) -> Tensor:
    """weight[tokens], in `dtype`."""
    if tokens.is_cuda and tokens.numel() > REPEATABLE_TOKENS and not torch.compiler.is_compiling():
        table, parts = widened(weight), tokens.flatten().split(REPEATABLE_TOKENS)
        rows = torch.cat([functional.embedding(part, table).to(dtype) for part in parts])
        return rows.view(*tokens.shape, -1)
    # A row's gradient is a sum over the tokens, which a CPU would take in the weight's dtype.
    table = widened(weight) if weight.requires_grad and tokens.is_cpu else weight
    return functional.embedding(tokens, table).to(dtype)


def check(tokens: Tensor, weight: Tensor, *, dtype: torch.dtype) -> Request:
    fits = tokens.dtype in (torch.int64, torch.int32) and tokens.device == weight.device
    expect(
        fits, "embedding", "int64 or int32 tokens on weight's device", tokens=tokens, weight=weight
    )
    fits = weight.ndim == 2 and weight.numel() > 0
    expect(fits, "embedding", "weight as (vocabulary, width)", weight=weight)
    fits = dtype in FLOATS and weight.dtype in (dtype, torch.float32)
    expectation = f"a float dtype, here {dtype}, and weight in that one or fp32"
    expect(fits, "embedding", expectation, weight=weight)
    return Request(weight.device, dtype, width=weight.shape[1])


def _call(
    draw: Inputs,
    *,
    shape: tuple[int, ...],
    vocabulary: int,
    width: int,
    narrow: bool = False,
    token_dtype: torch.dtype = torch.int64,
) -> Call:
    """Token n comes up in proportion to 1 / n, as in text. The first and last ids occur."""
    tokens = (vocabulary ** (draw.integers(*shape, below=1 << 20) / (1 << 20))).to(token_dtype) - 1
    tokens.view(-1)[:1], tokens.view(-1)[-1:] = 0, vocabulary - 1
    return Call(tokens, draw.weight(vocabulary, width, narrow=narrow), dtype=draw.dtype)


def _high_tokens(draw: Inputs) -> Call:
    """Ids that don't fit in 16 bits. It has no backward, so it is quick enough for preflight."""
    call = _call(draw, shape=(69,), vocabulary=66_001, width=1)
    call.args[1].requires_grad_(False)
    return call


def cases() -> Iterator[Case]:
    odd = partial(_call, shape=(3, 23), vocabulary=19, width=41)
    yield Case("odd", odd)
    yield Case("round", partial(_call, shape=(2, 64), vocabulary=32, width=64))
    yield Case("no-tokens", partial(odd, shape=(0,)))
    yield Case("one-token", partial(odd, shape=()))
    yield Case("one-class", partial(odd, shape=(1025,), vocabulary=1))
    yield Case("high-tokens", _high_tokens)
    yield Case("int32", partial(odd, token_dtype=torch.int32))
    yield Case("narrow-weights", partial(odd, narrow=True), precisions=("bf16", "fp16"))
    yield Case("common-classes", partial(odd, shape=(3, 343)), size="medium", varied=True)
    yield Case("width-1025", partial(odd, vocabulary=5, width=1025), size="medium")
    yield Case("many-tokens", partial(odd, shape=(4099,)), size="medium")
    yield Case("many-classes", partial(odd, shape=(257,), vocabulary=66_001), size="medium")


def _last_class(function: Function, draw: Inputs) -> Iterator[Measure]:
    """Check the last row of a table and an output that each have over 2**31 elements.

    Only the last token looks that row up.
    """
    call = _call(draw, shape=(524_289,), vocabulary=524_289, width=4096, narrow=True)
    y, weight = function(*call.args, **call.kwargs), call.args[1]
    upstream = torch.empty_like(y).normal_(generator=draw.generator)
    y.backward(upstream)
    yield Measure("output, last token", largest(y[-1] - weight[-1]), 0)
    yield Measure("grad weight, last class", largest(weight.grad[-1] - upstream[-1]), 0)


def properties() -> Iterator[Property]:
    yield huge("past-32-bits", _last_class, baseline="composed")


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (16384, 384, 256), (16384, 768, 50304)
    for tokens, width, vocabulary in on_gpu if device == "cuda" else ((768, 128, 256),):
        make = partial(_call, shape=(tokens,), vocabulary=vocabulary, width=width)
        yield Workload(f"{tokens}x{width}x{vocabulary}", make)


OP = Op(
    name="embedding",
    reference=embedding,
    check=check,
    cases=cases,
    properties=properties,
    workloads=workloads,
)
