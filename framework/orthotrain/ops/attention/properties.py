"""What must hold of an attention, and no single comparison with the reference shows."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from orthotrain.masks import DropoutKey, attention_keep_mask
from orthotrain.masks.own_masks import filled_like, read_attention_mask
from orthotrain.measures import Measure, largest
from orthotrain.ops.attention.bounds import floors, yardstick
from orthotrain.ops.attention.cases import make_call
from orthotrain.ops.attention.reference import attention
from orthotrain.ops.contract import Exact, Property
from orthotrain.ops.inputs import Call, Inputs
from orthotrain.ops.properties import (
    Function,
    mask_statistics,
    past_32_bits,
    peak_allocation,
    reuse,
    run_backward,
)
from orthotrain.system.generators import GeneratorState


def read_mask(attend: Function, call: Call) -> Tensor | None:
    return _spell_out_mask(attend, call) if call.kwargs.get("p") else None


def _spell_out_mask(attend: Function, call: Call) -> Tensor:
    options = call.named(attention)
    q, k, v = (options.pop(name) for name in "qkv")
    zeros = filled_like(q, 0), filled_like(k, 0)
    return read_attention_mask(lambda one_hot: attend(*zeros, one_hot, **options), v)


def _alignment(attend: Function, draw: Inputs) -> Iterator[Measure]:
    """One zero query takes the mean of the values 1, 2 and 3. Aligned top-left it would take 1."""
    v = torch.arange(1, 4).to(draw.device, draw.dtype).view(1, 1, 3, 1).repeat(1, 1, 1, 64)
    out = attend(v.new_zeros(1, 1, 1, 64), v, v)
    yield Measure("distance from 2", largest(out - 2), 4 * torch.finfo(draw.dtype).eps)


def _causality(attend: Function, draw: Inputs) -> Iterator[Measure]:
    call = make_call(draw)
    causal = run_backward(attend, call, draw)
    change = largest(causal[0] - attend(*call.args, causal=False))
    yield Measure("change without the causal mask", change, 0, at_least=True)
    for name, x in zip("qkv", call.args, strict=True):
        yield Measure(f"size of grad {name}", largest(x.grad), 0, at_least=True)


def _sharp(attend: Function, draw: Inputs) -> Iterator[Measure]:
    """Rounding picks the winner here, so any mixture of the values will do."""
    q, k, v = make_call(draw).args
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
    masks = {"output": _spell_out_mask(attend, call), "grad v": read_attention_mask(grad_v, v).mT}
    for name, mask in masks.items():
        yield Measure(f"{name}, wrong mask bits", (mask != contract).sum().item(), 0)


def _read(attend: Function, draw: Inputs, p: float, key: DropoutKey, heads: int = 2) -> Tensor:
    return _spell_out_mask(
        GeneratorState(draw.device).rewound(attend), _even_call(draw, p, key, heads)
    )


def _mask_statistics(attend: Function, draw: Inputs) -> Iterator[Measure]:
    return mask_statistics(partial(_read, attend, draw), draw.key())


def _grouped_masks(attend: Function, draw: Inputs) -> Iterator[Measure]:
    """Query heads that share a kv head still have a mask each."""
    yield reuse(partial(_read, attend, draw, heads=4), draw.key())


def _long(attend: Function, draw: Inputs) -> Iterator[Measure]:
    """The whole is finite, and its last queries, which see every tile, are right."""
    call = make_call(draw, shape=(1, 8, 8192, 64))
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
        peak_allocation(
            partial(run_backward, f, make_call(draw, shape=(2, 8, 2048, 64)), draw), draw.device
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
    yield past_32_bits(partial(make_call, shape=(16385, 8, 256, 64), p=0.1), baseline="composed")
