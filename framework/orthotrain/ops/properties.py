"""Checks that several ops share."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orthotrain.masks import DropoutKey, pack_mask
from orthotrain.measures import Measure, largest
from orthotrain.ops.contract import Property
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.pieces import from_sample

Function = Callable[..., Any]
# Given p and a key, returns a mask as (samples, heads, rows, columns).
ReadMask = Callable[[float, DropoutKey], Tensor]

Z_LIMIT = 5  # standard deviations, which chance exceeds once in 1.7 million tests

AWKWARD_KEYS = {
    "smallest-key": DropoutKey(0),
    "largest-key": DropoutKey(2**64 - 1, 2**32 - 1, 2**15 - 1, first_sample=2**32 - 16),
    "high-bits-key": DropoutKey(0x9E37_79B9_0000_0007, 2**31 + 1, 257, first_sample=2**31 - 1),
}


def keep_rate(kept: Tensor, p: float) -> Measure:
    deviation = (p * (1 - p) / kept.numel()) ** 0.5
    z = abs(kept.sum().item() / kept.numel() - (1 - p)) / deviation
    return Measure(f"keep rate at p={p}, z-score", z, Z_LIMIT)


def mask_statistics(read: ReadMask, key: DropoutKey) -> Iterator[Measure]:
    yield keep_rate(read(0.1, key), 0.1)
    yield from independence(read, key)
    yield reuse(read, key)


def independence(read: ReadMask, key: DropoutKey) -> Iterator[Measure]:
    """Check that neighbouring decisions agree half of the time, as independent ones do."""
    mask = read(0.5, key)
    pairs = {
        "steps": (mask, read(0.5, dataclasses.replace(key, step=key.step + 1))),
        "sites": (mask, read(0.5, key.at(key.site + 1))),
        "micro-batches": (mask, read(0.5, from_sample(key, len(mask)))),
    }
    for axis, name in enumerate(("samples", "heads", "rows", "columns")):
        pairs[name] = mask.movedim(axis, 0)[1:], mask.movedim(axis, 0)[:-1]
    for name, (first, second) in pairs.items():
        z = abs(2 * (first == second).sum().item() - first.numel()) / first.numel() ** 0.5
        yield Measure(f"correlation of neighbouring {name}, z-score", z, Z_LIMIT)


def reuse(read: ReadMask, key: DropoutKey) -> Measure:
    """Check that no two places share their random bits, whether they are neighbours or not.

    Places share bits if each tile counts from 0, or if the seed is step + site. This compares runs
    of 64 fair decisions, which practically never match by chance.
    """
    mask = read(0.5, key)
    others = (
        dataclasses.replace(key, seed=(key.seed + 1) % 2**64),
        dataclasses.replace(key, step=key.step + 1),
        from_sample(key, len(mask)),
        key.at(key.site + 1),
    )
    masks = torch.stack([mask, *(read(0.5, other) for other in others)]).cpu()
    runs = pack_mask(masks[..., : masks.shape[-1] // 64 * 64]).view(torch.int64)
    what = "share of the mask that recurs at another seed, step, site, sample, head or position"
    return Measure(what, 1 - len(runs.unique()) / len(runs), 0.01)


def run_backward(function: Function, call: Call, draw: Inputs) -> list[Tensor]:
    """The outputs, after a backward pass from random gradients has filled each `.grad`."""
    outputs = _listed(function(*call.args, **call.kwargs))
    torch.autograd.backward(outputs, [draw.normal(*y.shape).to(y.dtype) for y in outputs])
    return outputs


def peak_allocation(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `work` has allocated at one time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events), default=0))


def huge(
    name: str, measure: Callable[[Function, Inputs], Iterator[Measure]], *, baseline: str
) -> Property:
    """A property of tensors that only a GPU has room for, in 16 bits.

    The baseline is left out: it has no kernel of its own, and its temporaries wouldn't fit.
    """
    return Property(
        name,
        measure,
        size="large",
        precisions=("bf16", "fp16"),
        binds=lambda implementation, device: device == "cuda" and implementation != baseline,
    )


def past_32_bits(
    make: Callable[[Inputs], Call], *, baseline: str, name: str = "past-32-bits"
) -> Property:
    """Check that in a call of over 2**31 elements, the last sample gives what it does alone."""
    last_sample = huge(name, partial(_last_sample, make), baseline=baseline)
    return dataclasses.replace(last_sample, contract_masks=True)


def _last_sample(
    make: Callable[[Inputs], Call], function: Function, draw: Inputs
) -> Iterator[Measure]:
    together = make(draw)
    samples = len(together.args[0])

    def last(x: Tensor) -> Tensor:
        part = x[-1:] if x.shape[:1] == (samples,) else x
        return part.detach().clone().requires_grad_(x.requires_grad)

    alone = together.map(last).map(lambda key: from_sample(key, samples - 1), DropoutKey)
    outputs, wanted = (_listed(function(*call.args, **call.kwargs)) for call in (together, alone))
    upstream = [torch.empty_like(y).normal_(generator=draw.generator) for y in outputs]
    torch.autograd.backward(wanted, [last(gradient) for gradient in upstream])
    torch.autograd.backward(outputs, upstream)
    pairs = {f"output {i}": pair for i, pair in enumerate(zip(outputs, wanted, strict=True))}
    for i, (big, small) in enumerate(zip(together.tensors(), alone.tensors(), strict=True)):
        if big.grad is not None and small.grad is not None:
            pairs[f"grad of argument {i}"] = big.grad, small.grad
    for what, (got, want) in pairs.items():
        if got.shape[:1] == (samples,):  # either side may be two roundings off
            bound = 4 * torch.finfo(draw.dtype).eps * largest(want)
            yield Measure(f"{what}, last sample", largest(got[-1:].float() - want.float()), bound)


def _listed(outputs: Any) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)
