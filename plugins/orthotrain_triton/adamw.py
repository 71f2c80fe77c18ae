"""`ops.adamw=fused`: one pass clips, updates and writes the 16-bit weights of the next step."""

import math
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from orthotrain_triton.launching import launch
from orthotrain_triton.tensor_lists import (
    Tensors,
    addresses,
    copy_kind,
    dense,
    pointer_at,
    store_copy,
    table_of,
    written_densely,
)

BLOCK, WARPS = 1024, 4  # elements that a program updates
SLOTS = 32  # the most tensors that one launch updates


@triton.jit
def _correction(log_beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 - beta ** step. Near 0 that difference would cancel, so it is taken from its series."""
    x = step * log_beta
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.2, series, 1 - tl.exp(x))


@triton.jit
def _update(
    column: tl.tensor,
    count: tl.tensor,
    kind: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    numbers: tl.tuple,
) -> None:
    """Update the elements `at` of the tensor whose addresses are in this column of the table."""
    inverse, rate1, rate2, size, inverse_root, eps, decay = numbers
    weights = pointer_at(column + 2 * count, tl.float32) + at
    means = pointer_at(column + 3 * count, tl.float32) + at
    squares = pointer_at(column + 4 * count, tl.float32) + at
    gradient = tl.load(pointer_at(column + 5 * count, tl.float32) + at, inside) * inverse
    weight, mean, square = (
        tl.load(weights, inside),
        tl.load(means, inside),
        tl.load(squares, inside),
    )
    mean = (1 - rate1) * mean + rate1 * gradient
    square = (1 - rate2) * square + rate2 * gradient * gradient
    weight -= decay * weight + size * mean / (tl.sqrt(square) * inverse_root + eps)
    tl.store(weights, weight, inside)
    tl.store(means, mean, inside)
    tl.store(squares, square, inside)
    store_copy(column + 6 * count, kind, at, weight, inside)


@triton.jit(do_not_specialize=["count", "kind"])
def _adamw_kernel(
    table: tl.tensor,  # (8, count)
    count: tl.tensor,  # of tensors
    kind: tl.tensor,  # of the copies, as `copy_kind` gives it
    lr: tl.tensor,
    divisor: tl.tensor,
    skip: tl.tensor,
    rate1: tl.tensor,  # 1 - beta1
    rate2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The table has a column for each tensor.

    Its rows are the tensor's first program, its size, and the addresses of its weights, means,
    squares, gradient, copy and step count.
    """
    if tl.load(skip):
        return
    program, slot = tl.program_id(0), tl.arange(0, SLOTS)
    firsts = tl.load(table + slot, slot < count, 2**31)
    column = table + tl.sum((firsts <= program).to(tl.int32)) - 1
    start, elements = (program - tl.load(column)) * BLOCK, tl.load(column + count)
    step = tl.load(tl.load(column + 7 * count).to(tl.pointer_type(tl.float32)))
    rate = tl.load(lr)
    size, root = rate / _correction(log_beta1, step), tl.sqrt(_correction(log_beta2, step))
    numbers = 1 / tl.load(divisor), rate1, rate2, size, 1 / root, eps, rate * weight_decay
    if start + BLOCK <= elements:  # a whole block needs no mask, so it moves 16 bytes at a time
        _update(column, count, kind, start + tl.arange(0, BLOCK), None, numbers)
    else:  # the last block goes in short pieces, since a long masked one compiles slowly
        for first in range(start, elements, 256):
            at = first + tl.arange(0, 256)
            _update(column, count, kind, at, at < elements, numbers)


def adamw(
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    steps: Tensors,
    copies: Tensors = (),
    *,
    lr: Tensor,
    divisor: Tensor,
    skip: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    logs = [math.log(beta) if beta else -1e3 for beta in (beta1, beta2)]
    with written_densely(weights, means, squares, copies) as (weights, means, squares, copies):
        lists = weights, means, squares, dense(gradients), copies, steps
        for first in range(0, len(weights), SLOTS):
            sizes = [weight.numel() for weight in weights[first : first + SLOTS]]
            # These are each tensor's first program, and the total number of programs.
            *firsts, programs = accumulate((triton.cdiv(n, BLOCK) for n in sizes), initial=0)
            places = (addresses(tensors[first : first + SLOTS], len(sizes)) for tensors in lists)
            launch(
                _adamw_kernel,
                (programs,),
                lr,
                *(table_of(firsts, sizes, *places, beside=lr), len(sizes), copy_kind(copies)),
                *(lr, divisor, skip, 1.0 - beta1, 1.0 - beta2, *logs),
                *(float(eps), float(weight_decay), SLOTS, BLOCK),
                num_warps=WARPS,
            )
