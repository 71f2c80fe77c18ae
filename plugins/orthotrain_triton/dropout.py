"""`ops.dropout=fused`: one pass, with the mask drawn in registers. Backward is the same pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from orthotrain import DropoutKey, custom_op, drop_threshold, keep_scale
from orthotrain.masks.triton import keep_elements, keep_groups, load_stream
from orthotrain_triton.launching import key_arguments, launch

GROUPS, WARPS = 128, 4  # groups of eight elements in a program
_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


@triton.jit
def _decode_fp8(byte: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """By way of fp16's bits, since cards before sm_89 have no FP8 conversions."""
    bits = byte.to(tl.uint16)
    if FORMAT == "e5m2":
        value = (bits << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        moved = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        value = moved.to(tl.float16, bitcast=True).to(tl.float32) * 256  # the biases differ by 8
        value = tl.where((bits & 0x7F) == 0x7F, float("nan"), value)
    return value


@triton.jit(do_not_specialize=["site", "threshold", "sample_size"])
def _dropout_kernel(
    x: tl.tensor,
    y: tl.tensor,
    key: tl.tensor,  # None with a supplied mask, or with nothing to drop
    mask: tl.tensor,  # None, or bytes: one for each element, or for each eight if PACKED
    mask_out: tl.tensor,  # None, or where to pack the mask
    inverse_scale: tl.tensor,  # None unless x is FP8
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    size: tl.tensor,
    sample_size: tl.tensor,
    WHOLE_GROUPS: tl.constexpr,  # a sample is a multiple of eight elements
    PACKED: tl.constexpr,
    FP8: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    lane = tl.arange(0, 8)[None, :]
    at = group[:, None] * 8 + lane
    inside = at < size
    values = tl.load(x + at, inside)
    if inverse_scale is not None:
        values = _decode_fp8(values, FP8) * tl.load(inverse_scale)

    if PACKED:
        keep = (tl.load(mask + group, group * 8 < size)[:, None].to(tl.int32) >> lane) & 1 != 0
    elif mask is not None:
        keep = tl.load(mask + at, inside) != 0
    elif key is None:
        keep = inside
    elif WHOLE_GROUPS:
        per_sample = sample_size // 8
        keep = keep_groups(
            load_stream(key, site, threshold), group // per_sample, group % per_sample
        )
    else:
        keep = keep_elements(load_stream(key, site, threshold), at // sample_size, at % sample_size)

    tl.store(y + at, tl.where(keep & (scale != 0), values.to(tl.float32) * scale, 0.0), inside)
    if mask_out is not None:
        byte = tl.sum((keep & inside).to(tl.int32) << lane, 1)
        tl.store(mask_out + group, byte, group * 8 < size)


@custom_op("orthotrain_triton::dropout")
def _dropout(
    x: Tensor,
    key: Tensor | None,
    mask: Tensor | None,
    inverse_scale: Tensor | None,
    site: int,
    p: float,
    return_mask: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    y, packed = _outputs(x, key, mask, inverse_scale, site, p, return_mask, dtype)
    sample_size = x.shape[1:].numel()
    launch(
        _dropout_kernel,
        (triton.cdiv(x.numel(), 8 * GROUPS),),
        x,
        (x.view(torch.uint8) if x.dtype in _FP8 else x).contiguous(),
        y,
        key,
        None if mask is None else mask.contiguous().view(torch.uint8),
        packed if return_mask else None,
        inverse_scale,
        site,
        drop_threshold(p),
        keep_scale(p),
        x.numel(),
        sample_size,
        WHOLE_GROUPS=sample_size % 8 == 0,
        PACKED=mask is not None and mask.dtype == torch.uint8,
        FP8=_FP8.get(x.dtype),
        GROUPS=GROUPS,
        num_warps=WARPS,
    )
    return y, packed


@_dropout.register_fake
def _outputs(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, return_mask, dtype = arguments
    packed_size = (x.numel() + 7) // 8 if return_mask else 0
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(packed_size, dtype=torch.uint8)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, key, mask, _, ctx.site, ctx.p, return_mask, _ = inputs
    ctx.save_for_backward(*((None, output[1]) if return_mask else (key, mask)))


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dx, _ = _dropout(grad, *ctx.saved_tensors, None, ctx.site, ctx.p, False, grad.dtype)
    return dx, *[None] * 7


_dropout.register_autograd(_differentiate, setup_context=_save)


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
    if p == 0 and mask is None and not return_mask and inverse_scale is None:
        return x
    words, site = key_arguments(key if mask is None else None, p, x)
    y: Tensor
    y, packed = _dropout(x, words, mask, inverse_scale, site, p, return_mask, out_dtype or x.dtype)
    return (y, packed) if return_mask else y
