"""The output projection and its cross-entropy. As one op, it needn't hold all logits at once."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from orthotrain.batch import IGNORED_TARGET
from orthotrain.errors import UsageError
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
from orthotrain.ops.properties import past_32_bits


def loss(
    hidden: Tensor,  # (..., width)
    weight: Tensor,  # (vocabulary, width)
    targets: Tensor,  # (...), int64
    *,
    cap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Cross-entropy in nats, summed over the targets that aren't -100. At least fp32.

    `cap` first turns the logits into cap · tanh(logits / cap). `z_loss` adds z_loss · logsumexp²
    of those logits for each target that counts.
    """
    logits = widened(linear(hidden, weight.to(hidden.dtype))).reshape(-1, len(weight))
    logits, targets = capped(logits, cap), targets.flatten()
    total = summed_loss(logits, targets)
    if z_loss:
        squares = logits.logsumexp(-1).square()
        total = total + z_loss * squares.where(targets != IGNORED_TARGET, 0).sum()
    return total


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The same cross-entropy, for a model that has computed its logits: (..., vocabulary)."""
    rows = widened(logits).flatten(0, -2)
    return cross_entropy(rows, targets.flatten(), ignore_index=IGNORED_TARGET, reduction="sum")


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """cap · tanh(logits / cap) in the logits' dtype, or the logits themselves without a cap."""
    return logits if cap is None else (cap * torch.tanh(widened(logits) / cap)).to(logits.dtype)


def check(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    cap: float | None = None,
    z_loss: float = 0.0,
) -> Request:
    if cap is not None and not 0 < cap < math.inf:
        raise UsageError(f"loss expects a finite cap above 0, or None, but got {cap}.")
    if not 0 <= z_loss < math.inf:
        raise UsageError(f"loss expects a finite z_loss of at least 0, but got {z_loss}.")
    expect_floats("loss", {"hidden": hidden}, weight=weight)
    fits = weight.ndim == 2 and weight.shape[1:] == hidden.shape[-1:] and weight.numel() > 0
    expect(fits, "loss", "weight as (vocabulary, width)", hidden=hidden, weight=weight)
    fits = targets.shape == hidden.shape[:-1] and targets.dtype == torch.int64
    fits = fits and targets.device == hidden.device
    expect(
        fits, "loss", "an int64 target for each row, on its device", hidden=hidden, targets=targets
    )
    return Request(hidden.device, hidden.dtype, width=hidden.shape[-1])


def _call(
    draw: Inputs,
    *,
    tokens: int,
    width: int,
    vocabulary: int,
    std: float | None = None,
    count_every: int = 1,
    **options: Any,
) -> Call:
    hidden = draw.activation(tokens, width)
    weight = draw.weight(vocabulary, width, std=std or width**-0.5)
    targets = draw.integers(tokens, below=vocabulary)
    targets[torch.arange(tokens, device=draw.device) % count_every > 0] = IGNORED_TARGET
    return Call(hidden, weight, targets, **options)


def _awkward(
    draw: Inputs,
    *,
    shape: tuple[int, ...] = (67, 32),
    vocabulary: int = 131,
    ignore_every: int | None = None,
    ignore_first: int = 0,
    std: float = 1.0,
    logit_shift: float = 0.0,
    narrow: bool = False,
    **options: Any,
) -> Call:
    hidden = draw.activation(*shape, std=std)
    weight = draw.weight(vocabulary, shape[-1], std=shape[-1] ** -0.5, narrow=narrow)
    if logit_shift:
        hidden.detach()[..., 0], weight.detach()[:, 0] = logit_shift, 1
    targets = draw.integers(*shape[:-1], below=vocabulary)
    targets.view(-1)[0], targets.view(-1)[-1] = 0, vocabulary - 1
    if ignore_every:
        targets.view(-1)[ignore_every - 1 :: ignore_every] = IGNORED_TARGET
    targets.view(-1)[:ignore_first] = IGNORED_TARGET
    return Call(hidden, weight, targets, **options)


def _late_peak(draw: Inputs) -> Call:
    """The last logit is so high that exp() overflows if an earlier block's maximum is used."""
    call = _awkward(draw, shape=(9, 8), vocabulary=33_001, logit_shift=1)
    call.args[1].detach()[-1, 0] = 128
    return call


def _unlikely_targets(draw: Inputs) -> Call:
    """Each target's logit is 40 below the rest, so the other logits are far from it."""
    call = _awkward(draw, logit_shift=1)
    call.args[1].detach()[0, 0], call.args[2][:] = -39, 0
    return call


def cases() -> Iterator[Case]:
    """The gates use an upstream gradient of 3 for a scalar, so no case needs to scale the loss."""
    yield Case("odd", partial(_awkward, shape=(3, 23, 24), ignore_every=5))
    yield Case("round", partial(_awkward, shape=(64, 64), vocabulary=256))
    yield Case("one-token", partial(_awkward, shape=(1, 32)))
    yield Case("half-ignored", partial(_awkward, ignore_every=2))
    yield Case("all-ignored", partial(_awkward, ignore_every=1))
    yield Case("large-logits", partial(_awkward, std=40))  # exp() overflows
    # If a kernel lets padding into the sum, its logit of 0 is far above every real one.
    yield Case("one-past-a-tile", partial(_awkward, vocabulary=129, logit_shift=-12))
    aligned = partial(_awkward, shape=(129, 72), vocabulary=385, ignore_every=3)
    yield Case("aligned-past-a-tile", aligned)
    yield Case("narrow-weights", partial(_awkward, narrow=True), precisions=("bf16", "fp16"))
    for tokens in 1025, 4099:
        chunks = partial(_awkward, shape=(tokens, 32), ignore_every=7)
        yield Case(f"tokens-{tokens}", chunks, size="medium")
    for vocabulary in 8193, 66_001:
        blocks = partial(_awkward, shape=(9, 8), vocabulary=vocabulary, logit_shift=-12)
        yield Case(f"vocabulary-{vocabulary}", blocks, size="medium")
    prompt = partial(_awkward, shape=(2300, 32), ignore_first=2200)  # whole chunks are ignored
    yield Case("long-prompt", prompt, size="medium")
    sparse = partial(_awkward, shape=(2700, 32), ignore_first=1500, ignore_every=9)
    yield Case("few-counted-in-many-chunks", sparse, size="medium")
    yield Case("large-logits-in-many-chunks", partial(sparse, std=40), size="medium")
    yield Case("late-peak", _late_peak, size="medium")
    yield Case("width-1025", partial(_awkward, shape=(9, 1025)), size="medium")
    yield Case("unlikely-targets", _unlikely_targets, size="medium")
    wide = partial(_awkward, shape=(9, 840), vocabulary=3361, ignore_every=4)
    yield Case("wide-and-aligned", wide, size="medium")
    both = partial(_awkward, shape=(4099, 64), vocabulary=16385, ignore_every=7)
    yield Case("many-tokens-and-classes", both, size="large")
    yield from _cases_with_options()


def _cases_with_options() -> Iterator[Case]:
    few = partial(_awkward, shape=(2, 9, 24), ignore_every=4, std=3)
    both = partial(few, cap=5.0, z_loss=0.05)
    yield Case("cap", partial(few, cap=5.0))
    yield Case("z-loss", partial(few, z_loss=0.05))
    yield Case("cap-and-z-loss", both, varied=True)
    yield Case("cap-saturated", partial(few, std=200, cap=2.0))  # exp() overflows inside tanh
    yield Case("cap-far-away", partial(few, cap=1e5))  # a tanh made of exp() cancels near 0
    # The cap turns padding at -inf into -cap, which is as high as the real logits here.
    yield Case("cap-one-past-a-tile", partial(both, vocabulary=129, logit_shift=-12))
    # In the first case a logit's gradient is far above 1. In the second, the z-loss's is negative.
    yield Case("z-loss-large-logits", partial(few, std=40, z_loss=0.1))
    yield Case("z-loss-negative-logits", partial(few, logit_shift=-40, z_loss=0.05))
    yield Case("z-loss-all-ignored", partial(both, ignore_every=1))
    yield Case("cap-and-z-loss-tokens-1025", partial(both, shape=(1025, 32)), size="medium")
    blocks = partial(both, shape=(9, 8), vocabulary=33_001, logit_shift=-4)
    yield Case("cap-and-z-loss-vocabulary-33001", blocks, size="medium")
    aligned = partial(both, shape=(129, 72), vocabulary=385)
    yield Case("cap-aligned-past-a-tile", aligned, size="medium")
    # The likeliest logits are far up the cap's curve, where its slope is small.
    yield Case("cap-aligned-steep", partial(aligned, logit_shift=45, cap=15.0), size="medium")
    yield Case("cap-aligned-large-logits", partial(aligned, std=60, cap=50.0), size="medium")
    many = partial(both, shape=(4099, 64), vocabulary=16385, cap=15.0)
    yield Case("cap-many-tokens-and-classes", many, size="large")


def properties() -> Iterator[Property]:
    many_logits = partial(_call, tokens=43_001, width=64, vocabulary=50_304)
    yield past_32_bits(many_logits, baseline="composed", name="logits-past-32-bits")
    yield past_32_bits(
        partial(_call, tokens=524_289, width=4096, vocabulary=64), baseline="composed"
    )


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (16384, 384, 256), (4096, 768, 50304), (16384, 768, 50304)
    on_cpu = (768, 128, 256), (512, 256, 8192)
    for tokens, width, vocabulary in on_gpu if device == "cuda" else on_cpu:
        make = partial(_call, tokens=tokens, width=width, vocabulary=vocabulary)
        flops = 6 * tokens * width * vocabulary
        yield Workload(f"{tokens}x{width}x{vocabulary}", make, flops=flops)
    high = partial(make, std=1.0)  # each token's loss is then about 120
    yield Workload(f"{tokens}x{width}x{vocabulary}-high", high, flops=flops)
    options = partial(make, cap=30.0, z_loss=1e-4)
    yield Workload(f"{tokens}x{width}x{vocabulary}-cap-z", options, flops=flops)
    if device == "cuda":
        make = partial(_call, tokens=8192, width=1024, vocabulary=151_936)
        flops = 6 * 8192 * 1024 * 151_936
        yield Workload("8192x1024x151936", make, flops=flops)
        yield Workload("8192x1024x151936-quarter", partial(make, count_every=4), flops=flops / 4)


OP = Op(
    name="loss",
    reference=loss,
    check=check,
    cases=cases,
    properties=properties,
    later_arguments=("cap", "z_loss"),
    pieces=by_rows("hidden", "targets", weight="weight"),
    workloads=workloads,
)
