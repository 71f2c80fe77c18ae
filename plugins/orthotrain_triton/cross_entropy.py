"""The kernel that gives each row of logits its loss, and replaces the row with its gradient."""

import triton
import triton.language as tl
from torch import Tensor

from orthotrain_triton.launching import launch

BLOCK, WARPS = 16384, 32  # logits that a program reads at a time


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # `tl.exp` spends instructions on subnormal results


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0, where the quotient would cancel, a series keeps fp32's precision."""
    decay, square = _exp(-2 * tl.abs(x)), x * x
    quotient = tl.fdiv(1 - decay, 1 + decay)
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    return tl.where(square < 1 / 16, x + x * square * series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def capped(logits: tl.tensor, cap: tl.tensor, real: tl.tensor) -> tl.tuple:
    """The logits under the cap, if there is one, and its slope. Padding stays at -inf."""
    logits, slope = logits.to(tl.float32), 1.0
    if cap is not None:
        tanh = _tanh(logits * (1 / cap))
        logits, slope = tl.where(real, cap * tanh, float("-inf")), 1 - tanh * tanh
    return logits, slope


@triton.jit(do_not_specialize_on_alignment=["count"])
def _cross_entropy_kernel(
    logits: tl.tensor,  # (tokens, padded), with -inf past the vocabulary
    targets: tl.tensor,
    losses: tl.tensor,
    count: tl.tensor,  # None, or where to read how many of the rows hold logits
    factors: tl.tensor,  # None, or where to note that a row needs no further factor
    vocabulary: tl.tensor,
    padded: tl.tensor,
    cap: tl.tensor,
    z_loss: tl.tensor,
    gain: tl.tensor,  # 0 if no gradient is wanted
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    if count is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if token >= tl.load(count):
            return
    if factors is not None:
        tl.store(factors + token, 1.0)
    row, target = logits + token.to(tl.int64) * padded, tl.load(targets + token)
    counts, known = target != -100, (target >= 0) & (target < vocabulary)
    chosen, chosen_slope = capped(tl.load(row + target, known, float("nan")), cap, True)

    # Each thread keeps a running softmax of its own, so the loop needs no barrier.
    within = 8 * tl.arange(0, BLOCK // 8)[:, None] + tl.arange(0, 8)[None, :]
    tops, totals = tl.full((BLOCK // 8,), -3e38, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    for first in range(0, padded, BLOCK):
        column = first + within
        x = tl.load(row + column, column < padded, float("-inf"))
        x, _ = capped(x, cap, column < vocabulary)
        new_tops = tl.maximum(tops, tl.max(x, 1))
        totals = totals * _exp(tops - new_tops) + tl.sum(_exp(x - new_tops[:, None]), 1)
        tops = new_tops
    top = tl.max(tops)
    total = tl.sum(totals * _exp(tops - top))
    logsumexp = top + tl.log(total)
    loss = top - chosen + tl.log(total) + z_loss * logsumexp * logsumexp
    tl.store(losses + token, tl.where(counts, loss, 0.0))

    if gain != 0:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        share = tl.where(counts, gain * (1 + 2 * z_loss * logsumexp) / total, 0.0)
        blocks = tl.cdiv(padded, BLOCK)
        for done in range(blocks):
            column = (blocks - 1 - done) * BLOCK + within  # the last ones read are still cached
            x, slope = capped(tl.load(row + column, column < padded), cap, column < vocabulary)
            tl.store(row + column, _exp(x - top) * share * slope, column < padded)
        tl.debug_barrier()
        tl.store(row + target, (_exp(chosen - top) * share - gain) * chosen_slope, known)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    losses: Tensor,
    *settings: float | None,  # the vocabulary, the cap, the z-loss and the gain
    count: Tensor | None = None,
    factors: Tensor | None = None,
) -> None:
    (vocabulary, *others), padded = settings, logits.shape[1]
    block = min(BLOCK, triton.next_power_of_2(padded))
    launch(
        _cross_entropy_kernel,
        (len(logits),),
        logits,
        *(logits, targets, losses, count, factors, vocabulary, padded, *others, block),
        num_warps=max(1, WARPS * block // BLOCK),
    )
