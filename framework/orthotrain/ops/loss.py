"""The output projection and its cross-entropy, as one op so that the logits need never be whole."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from orthotrain.ops.contract import Case, Op, Request, Workload, expect, expect_floats, widened
from orthotrain.ops.inputs import Call, Inputs

IGNORED_TARGET = -100


def loss(
    hidden: Tensor,  # (..., width)
    weight: Tensor,  # (vocabulary, width)
    targets: Tensor,  # (...), int64
) -> Tensor:
    """Cross-entropy in nats, summed over the targets that aren't -100. At least fp32."""
    logits = widened(linear(hidden, weight.to(hidden.dtype))).reshape(-1, len(weight))
    return cross_entropy(logits, targets.flatten(), ignore_index=IGNORED_TARGET, reduction="sum")


def check(hidden: Tensor, weight: Tensor, targets: Tensor) -> Request:
    expect_floats("loss", {"hidden": hidden}, weight=weight)
    fits = weight.ndim == 2 and weight.shape[1:] == hidden.shape[-1:] and weight.numel() > 0
    expect(fits, "loss", "weight as (vocabulary, width)", hidden=hidden, weight=weight)
    fits = targets.shape == hidden.shape[:-1] and targets.dtype == torch.int64
    fits = fits and targets.device == hidden.device
    expect(fits, "loss", "an int64 target beside each row", hidden=hidden, targets=targets)
    return Request(hidden.device, hidden.dtype, width=hidden.shape[-1])


def _call(draw: Inputs, *, tokens: int, width: int, vocabulary: int) -> Call:
    hidden, weight = draw.activation(tokens, width), draw.weight(vocabulary, width, std=width**-0.5)
    return Call(hidden, weight, draw.integers(tokens, below=vocabulary))


def cases() -> Iterator[Case]:
    yield Case("odd", partial(_call, tokens=67, width=24, vocabulary=131))


def workloads(device: str) -> Iterator[Workload]:
    on_gpu = (16384, 384, 256), (4096, 768, 50304), (16384, 768, 50304)
    on_cpu = (768, 128, 256), (512, 256, 8192)
    for tokens, width, vocabulary in on_gpu if device == "cuda" else on_cpu:
        make = partial(_call, tokens=tokens, width=width, vocabulary=vocabulary)
        flops = 6 * tokens * width * vocabulary
        yield Workload(f"{tokens}x{width}x{vocabulary}", make, flops=flops)


OP = Op(name="loss", reference=loss, check=check, cases=cases, workloads=workloads)
