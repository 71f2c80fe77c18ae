"""Dropout under the mask contract."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from orthotrain.errors import UsageError
from orthotrain.masks import (
    DropoutKey,
    check_dropout,
    keep_mask,
    keep_scale,
    pack_mask,
    unpack_mask,
)
from orthotrain.masks.own_masks import filled_like
from orthotrain.measures import FP32_EPSILON, Measure, largest, located, rms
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
from orthotrain.ops.pieces import Piece, by_samples, one_piece
from orthotrain.ops.properties import (
    AWKWARD_KEYS,
    Z_LIMIT,
    Function,
    independence,
    keep_rate,
    past_32_bits,
    reuse,
)

FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_ODD = 3, 5, 67


def dropout(
    x: Tensor,
    *,
    p: float,
    key: DropoutKey | None = None,
    mask: Tensor | None = None,
    return_mask: bool = False,
    inverse_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Zero the elements that `key` drops, and scale the others by 1 / (1 - p).

    A `mask`, boolean or packed, is used in place of the key, and keeps the elements where it is
    True. `return_mask` also returns the packed mask, which backward then reads in place of drawing
    it again. FP8 input is multiplied by its `inverse_scale`, comes out as `out_dtype`, and takes no
    gradient.
    """
    if mask is not None:
        keep = mask if mask.dtype == torch.bool else unpack_mask(mask, x.shape)
    elif p > 0 and key is not None:
        keep = keep_mask(x.shape, p=p, key=key, device=x.device)
    else:
        keep = torch.ones(x.shape, dtype=torch.bool, device=x.device)
    values = widened(x) if inverse_scale is None else x.float() * inverse_scale.reshape(())
    y = torch.where(keep & (p < 1), values * keep_scale(p), 0).to(out_dtype or x.dtype)
    return (y, pack_mask(keep)) if return_mask else y


def check(
    x: Tensor,
    *,
    p: float,
    key: DropoutKey | None = None,
    mask: Tensor | None = None,
    return_mask: bool = False,
    inverse_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Request:
    if x.dtype in FP8:
        _check_fp8(x, inverse_scale, out_dtype)
    else:
        expect_floats("dropout", {"x": x})
        plain = inverse_scale is None and out_dtype is None
        expect(plain, "dropout", "FP8 input with inverse_scale and out_dtype", x=x)
    if mask is None:
        check_dropout(p, key, x.shape[0] if x.ndim else 1)
    else:
        check_dropout(p, DropoutKey(0), samples=0)  # a supplied mask needs no key
        _check_mask(x, mask)
    return Request(x.device, out_dtype or x.dtype, p=p)


def _check_fp8(x: Tensor, scale: Tensor | None, out_dtype: torch.dtype | None) -> None:
    if not isinstance(scale, Tensor):
        raise UsageError("dropout on FP8 input needs inverse_scale, a one-element fp32 tensor.")
    fits = scale.numel() == 1 and scale.dtype == torch.float32 and scale.device == x.device
    expect(fits, "dropout", "one fp32 inverse_scale on x's device", x=x, inverse_scale=scale)
    if out_dtype not in (torch.float16, torch.bfloat16):
        raise UsageError(f"dropout on FP8 input needs out_dtype fp16 or bf16, not {out_dtype}.")
    if x.requires_grad or scale.requires_grad:
        raise UsageError("dropout gives FP8 input and its scale no gradient. Detach them.")


def _check_mask(x: Tensor, mask: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise UsageError(f"dropout expects a tensor as its mask, not a {type(mask).__name__}.")
    expect(mask.device == x.device, "dropout", "a mask on x's device", x=x, mask=mask)
    known = mask.dtype in (torch.bool, torch.uint8)
    expect(known, "dropout", "a mask of dtype bool, or uint8 if packed", mask=mask)
    if mask.dtype == torch.bool:
        expect(mask.shape == x.shape, "dropout", "a boolean mask of x's shape", x=x, mask=mask)
    else:
        expect(mask.ndim == 1, "dropout", "a packed mask of a flat shape", mask=mask)
        expectation = "a packed mask that isn't too short (1 bit an element)"
        expect(8 * mask.numel() >= x.numel(), "dropout", expectation, x=x, mask=mask)


def limits(exact: Exact, got: Mapping[str, Tensor]) -> Iterator[Measure]:
    """Require the same mask, each value within one rounding, and MIOpen's bound on RMS error."""
    subnormal = torch.finfo(exact.dtype).tiny * exact.epsilon
    # 1 / (1 - p) may itself be worked out in fp32.
    rounding = exact.epsilon + FP32_EPSILON * keep_scale(exact.arguments["p"])
    for name, values in got.items():
        want = exact.tensors[name]
        if not want.is_floating_point():
            continue
        wrong = torch.where(want == 0, values != 0, (values == 0) & (want.abs() > subnormal))
        yield located(f"{name}, wrong mask bits", wrong.sum().item(), 0, wrong.float())
        error, want = (values - want).where(values != want, 0), want.nan_to_num(0, 0, 0)
        roundings = error / (rounding * want.abs() + subnormal)
        yield located(f"{name}, roundings", largest(roundings), 1, roundings)
        yield Measure(f"{name}, RMS", rms(error), 80 * exact.epsilon * largest(want))


def read_mask(drop: Function, call: Call) -> Tensor | None:
    options = call.named(dropout)
    x = options.pop("x")
    if not options["p"] or options["mask"] is not None:
        return None
    returned = drop(filled_like(x, 1), **options)
    kept: Tensor = (returned[0] if options["return_mask"] else returned) != 0
    return kept


def pieces(arguments: Mapping[str, Any], elements: int) -> Iterable[Piece]:
    """Split by samples, unless the call has a mask: a packed mask doesn't split at samples."""
    has_mask = arguments["mask"] is not None or arguments["return_mask"]
    return (one_piece if has_mask else by_samples("x"))(arguments, elements)


def _call(
    draw: Inputs,
    *,
    shape: tuple[int, ...] = _ODD,
    p: float = 0.1,
    key: DropoutKey | None = None,
    **options: Any,
) -> Call:
    return Call(draw.activation(*shape), p=p, key=key or draw.key(), **options)


def _infinite(draw: Inputs, *, p: float) -> Call:
    x = draw.activation(3, 67).detach()
    x[:, ::3] *= torch.inf
    return Call(x.requires_grad_(), p=p, key=draw.key())


def _supplied(
    draw: Inputs,
    *,
    shape: tuple[int, ...] = _ODD,
    p: float = 0.3,
    packed: bool = False,
    key: DropoutKey | None = None,
) -> Call:
    mask = draw.normal(*shape) > 0
    return Call(draw.activation(*shape), p=p, key=key, mask=pack_mask(mask) if packed else mask)


def _fp8(
    draw: Inputs, *, shape: tuple[int, ...] = _ODD, p: float = 0.1, dtype: torch.dtype
) -> Call:
    x, scale = draw.normal(*shape, std=20).to(dtype), torch.full((1,), 0.37, device=draw.device)
    return Call(x, p=p, key=draw.key(), inverse_scale=scale, out_dtype=draw.dtype)


def cases() -> Iterator[Case]:
    yield Case("odd", _call)
    for p in 0.0, 0.5, 0.9, 1.0:
        yield Case(f"p-{p:g}", partial(_call, p=p))
    for name, key in AWKWARD_KEYS.items():
        yield Case(name, partial(_call, p=0.5, key=key))
    for shape in (1,), (67,), (4, 256), (2, 4097), (2, 3, 5, 8), (2, 3, 4, 5, 7), (0, 5), (3, 0):
        yield Case("shape-" + "x".join(map(str, shape)), partial(_call, shape=shape, p=0.5))
    yield Case("infinite", partial(_infinite, p=0.5))
    yield Case("infinite-all-dropped", partial(_infinite, p=1.0))
    yield Case("boolean-mask", _supplied, varied=True)
    yield Case("mask-and-key", partial(_supplied, key=DropoutKey(1)))
    yield Case("fp8-e5m2", partial(_fp8, dtype=FP8[1]), precisions=("bf16", "fp16"))
    # Kernels have fast paths for these settings, and a fast path may forget a later argument.
    short_cuts: dict[str, dict[str, Any]] = {
        "": {},
        "-p-0": {"p": 0.0},
        "-p-1": {"p": 1.0},
        "-round": {"shape": (4, 256)},
    }
    for name, how in short_cuts.items():
        yield Case(f"packed-mask{name}", partial(_supplied, packed=True, **how))
        yield Case(f"return-mask{name}", partial(_call, return_mask=True, **how), varied=not how)
        yield Case(
            f"fp8-e4m3{name}", partial(_fp8, dtype=FP8[0], **how), precisions=("bf16", "fp16")
        )
    # Enough elements to show a threshold that is off by one in 65,536.
    yield Case("long-samples", partial(_call, shape=(2, 300_007)), size="medium")
    yield Case("many-samples", partial(_call, shape=(66_001, 3)), size="medium")


def _statistics(drop: Function, draw: Inputs) -> Iterator[Measure]:
    ones = torch.ones(8, 8, 128, 128, device=draw.device, dtype=draw.dtype)
    for p in 0.1, 0.37:  # neither is a multiple of 1/256, so that an 8-bit threshold shows
        out = drop(ones, p=p, key=draw.key())
        yield keep_rate(out != 0, p)
        noise = Z_LIMIT * (p / (1 - p) / ones.numel()) ** 0.5 + torch.finfo(draw.dtype).eps
        yield Measure(f"bias of the mean at p={p}", abs(out.double().mean().item() - 1), noise)

    def read(p: float, key: DropoutKey) -> Tensor:
        kept: Tensor = drop(ones[:4, :4], p=p, key=key) != 0
        return kept

    yield from independence(read, draw.key())
    yield reuse(read, draw.key())


def _gradcheck(drop: Function, draw: Inputs) -> Iterator[Measure]:
    """Run gradcheck. With a fixed key dropout is linear, so large steps in fp32 are enough."""
    fixed, x = partial(drop, p=0.3, key=draw.key()), draw.activation(2, 9)
    with warnings.catch_warnings(action="ignore"):  # gradcheck warns about fp32
        passes = torch.autograd.gradcheck(
            fixed, x, eps=0.5, atol=1e-5, rtol=0, raise_exception=False, check_undefined_grad=False
        )
    yield Measure("gradcheck failures", int(not passes), 0)


def _compiled(drop: Function, draw: Inputs) -> Iterator[Measure]:
    """Check the masks under compile and recompute. On ones, the gradient equals the output."""
    torch.compiler.reset()
    step = torch.zeros((), dtype=torch.int64, device=draw.device)
    key = DropoutKey(2**64 - 1, step)
    recomputed = torch.compile(
        lambda x: checkpoint(lambda y: drop(y, p=0.5, key=key), x, use_reentrant=False)
    )
    for number in 1, 2:
        step.fill_(number)
        x = torch.ones(67, 5, device=draw.device, dtype=draw.dtype).T.requires_grad_()
        out, want = recomputed(x), 2.0 * keep_mask(x.shape, p=0.5, key=key, device=x.device)
        (gradient,) = torch.autograd.grad(out.sum(), x)
        yield Measure(f"output at step {number}", largest(out - want), 0)
        yield Measure(f"grad x at step {number}", largest(gradient - want), 0)


def properties() -> Iterator[Property]:
    yield Property("gradcheck", _gradcheck, precisions=("fp32",), contract_masks=True)
    yield Property("mask-statistics", _statistics, size="medium", judges_masks=True)
    yield Property("compiled", _compiled, size="large", contract_masks=True)
    yield past_32_bits(partial(_call, shape=(524_289, 4096)), baseline="eager")


def workloads(device: str) -> Iterator[Workload]:
    for rows in (2048, 8192, 32768) if device == "cuda" else (64, 256, 1024):
        make = partial(_call, shape=(rows, 4096))
        yield Workload(f"{rows}x4096", make, elements_moved=4 * rows * 4096)


OP = Op(
    name="dropout",
    reference=dropout,
    check=check,
    cases=cases,
    properties=properties,
    limits=limits,
    read_mask=read_mask,
    later_arguments=("mask", "return_mask", "inverse_scale", "out_dtype"),
    baseline="eager",
    pieces=pieces,
    workloads=workloads,
)
