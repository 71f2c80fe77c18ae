"""Analytic bounds on the rounding error of a forward pass.

Each takes the dtype in which the input arrives, the one in which sums are made, and the one that
the result is stored in. Each raises `OverflowError` where that arithmetic is too coarse for a bound
to mean anything.
"""

import math

import torch
from torch import Tensor

__all__ = ["attention_forward", "gamma", "matmul", "rmsnorm_forward"]

Range = tuple[float, float]


def gamma(terms: int, dtype: torch.dtype) -> float:
    """The relative error of a sum of `terms` products.

    This is the worst-case bound while that is below 1%, and a statistical bound from there on. So
    it drops once, where the two meet.
    """
    u = _epsilon(dtype)
    worst = 2 * terms * u
    return worst / (1 - worst) if worst < 0.01 else 6 * math.sqrt(2 * terms) * u


def rmsnorm_forward(
    x_range: Range,
    scale_range: Range,
    channels: int,
    bias_range: Range = (0, 0),
    *,
    input_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    output_dtype: torch.dtype,
) -> float:
    """The error of RMSNorm over `channels`. It assumes |x / rms| ≤ 1: use it as atol and rtol."""
    u, narrowing, storing = _roundings(input_dtype, compute_dtype, output_dtype)
    summing = _summing("channels", channels, compute_dtype)
    scale = _largest(scale_range) if _largest(x_range) > 0 else 0.0
    bias = _largest(bias_range)
    bound = scale * ((summing + narrowing) / 2 + 5 * u) + bias * u + (scale + bias) * storing
    return _representable(bound, output_dtype)


def attention_forward(
    q_range: Range,
    k_range: Range,
    v_range: Range,
    head_dim: int,
    keys: int,
    scale: float | None = None,
    *,
    input_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    output_dtype: torch.dtype,
) -> float:
    """The absolute error of attention without dropout. `scale` defaults to 1 / √head_dim."""
    u, narrowing, storing = _roundings(input_dtype, compute_dtype, output_dtype)
    over_head = _summing("head_dim", head_dim, compute_dtype)
    over_keys = _summing("keys", keys, compute_dtype)
    scale = head_dim**-0.5 if scale is None else abs(scale)
    score = head_dim * _largest(q_range) * _largest(k_range) * scale
    scoring = score * (over_head + u + 2 * narrowing)
    mixing = 2 * over_keys + (keys + 1) * u + narrowing + storing
    return _representable(_largest(v_range) * (scoring + mixing), output_dtype)


def matmul(
    a: Tensor,  # (..., rows, K)
    b: Tensor,  # (..., K, columns)
    *,
    input_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    output_dtype: torch.dtype,
) -> float:
    """The absolute error of `a @ b`."""
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"Shapes {tuple(a.shape)} and {tuple(b.shape)} have no matrix product.")
    _, narrowing, storing = _roundings(input_dtype, compute_dtype, output_dtype)
    summing = _summing("K", a.shape[-1], compute_dtype)
    norms = math.prod(x.double().abs().sum(-1).max().item() for x in (a, b))
    return _representable(norms * (summing + 2 * narrowing + storing), output_dtype)


def _epsilon(dtype: torch.dtype) -> float:
    if dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"The bounds are defined for fp64, fp32, fp16 and bf16, not {dtype}.")
    return torch.finfo(dtype).eps


def _roundings(*dtypes: torch.dtype) -> tuple[float, float, float]:
    """The relative errors of one operation, of narrowing an input, and of storing an output."""
    given, u, stored = map(_epsilon, dtypes)
    return u, u if given < u else 0.0, stored if stored > u else 0.0


def _summing(name: str, terms: int, dtype: torch.dtype) -> float:
    if terms < 1:
        raise ValueError(f"{name} must be at least 1, not {terms}.")
    error = gamma(terms, dtype)
    if error >= 0.5:
        raise OverflowError(
            f"A sum over {name}={terms} in {dtype} may be {error:.0%} off. Compute in a finer type."
        )
    return error


def _largest(values: Range) -> float:
    low, high = values
    if math.isnan(low) or math.isnan(high):
        raise ValueError(f"A range must be two numbers, not {values}.")
    return max(abs(low), abs(high))


def _representable(bound: float, dtype: torch.dtype) -> float:
    if not bound <= torch.finfo(dtype).max:
        raise OverflowError(f"The bound, {bound:.3g}, is past the largest value of {dtype}.")
    return bound
