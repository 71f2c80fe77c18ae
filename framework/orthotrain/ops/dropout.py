"""Dropout under the mask contract."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from orthotrain.errors import UsageError
from orthotrain.masks import (
    DropoutKey,
    check_dropout,
    keep_mask,
    keep_scale,
    pack_mask,
    unpack_mask,
)
from orthotrain.ops.contract import Case, Op, Request, Workload, expect, expect_floats, widened
from orthotrain.ops.inputs import Call, Inputs

FP8 = torch.float8_e4m3fn, torch.float8_e5m2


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

    `mask` (True keeps; boolean, or packed) takes the key's place. `return_mask` also returns the
    packed mask, which backward then reads in place of drawing it again. FP8 input is multiplied
    by its `inverse_scale`, comes out as `out_dtype`, and takes no gradient.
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
    expect(mask.device == x.device, "dropout", "a mask on x's device", x=x, mask=mask)
    known = mask.dtype in (torch.bool, torch.uint8)
    expect(known, "dropout", "a mask of dtype bool, or uint8 if packed", mask=mask)
    if mask.dtype == torch.bool:
        expect(mask.shape == x.shape, "dropout", "a boolean mask of x's shape", x=x, mask=mask)
    else:
        expect(mask.ndim == 1, "dropout", "a packed mask of a flat shape", mask=mask)
        expectation = "a packed mask that isn't too short (1 bit an element)"
        expect(8 * mask.numel() >= x.numel(), "dropout", expectation, x=x, mask=mask)


def _call(draw: Inputs, *, shape: tuple[int, ...], p: float = 0.1) -> Call:
    return Call(draw.activation(*shape), p=p, key=draw.key())


def cases() -> Iterator[Case]:
    yield Case("odd", partial(_call, shape=(3, 5, 67)))


def workloads(device: str) -> Iterator[Workload]:
    for rows in (2048, 8192, 32768) if device == "cuda" else (64, 256, 1024):
        make = partial(_call, shape=(rows, 4096))
        yield Workload(f"{rows}x4096", make, elements_moved=4 * rows * 4096)


OP = Op(
    name="dropout",
    reference=dropout,
    check=check,
    cases=cases,
    later_arguments=("mask", "return_mask", "inverse_scale", "out_dtype"),
    baseline="eager",
    workloads=workloads,
)
