"""`ops.loss=fused`: the output projection and cross-entropy, for a chunk of tokens at a time.

A kernel replaces a chunk's logits with their gradient, which is used at once, and the next chunk
reuses the buffer. So forward does all three matrix products, and backward only scales the results.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from orthotrain import UsageError, cast_weight, custom_op
from orthotrain_triton.hopper import loss as hopper_loss
from orthotrain_triton.launching import launch
from orthotrain_triton.products import as_rows, multiply_into

BLOCK, WARPS = 16384, 32  # logits that a program reads at a time
CHUNK_BYTES = 272 << 20  # the usual limit on the logits held at once; see `chunk_tokens`
MIN_CHUNK_TOKENS = 1024  # products of fewer rows leave the tensor cores idle
GAIN = 4096.0  # multiplies the logits' gradient, so that small ones don't underflow in fp16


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
def _capped(logits: tl.tensor, cap: tl.tensor, real: tl.tensor) -> tl.tuple:
    """The logits under the cap, if there is one, and its slope. Padding stays at -inf."""
    logits, slope = logits.to(tl.float32), 1.0
    if cap is not None:
        tanh = _tanh(logits * (1 / cap))
        logits, slope = tl.where(real, cap * tanh, float("-inf")), 1 - tanh * tanh
    return logits, slope


@triton.jit
def _cross_entropy_kernel(
    logits: tl.tensor,  # (tokens, padded), with -inf past the vocabulary
    targets: tl.tensor,
    losses: tl.tensor,
    vocabulary: tl.tensor,
    padded: tl.tensor,
    cap: tl.tensor,
    z_loss: tl.tensor,
    gain: tl.tensor,  # 0 if no gradient is wanted
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row, target = logits + token.to(tl.int64) * padded, tl.load(targets + token)
    counts, known = target != -100, (target >= 0) & (target < vocabulary)
    chosen, chosen_slope = _capped(tl.load(row + target, known, float("nan")), cap, True)

    # Each thread keeps a running softmax of its own, so the loop needs no barrier.
    within = 8 * tl.arange(0, BLOCK // 8)[:, None] + tl.arange(0, 8)[None, :]
    tops, totals = tl.full((BLOCK // 8,), -3e38, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    for first in range(0, padded, BLOCK):
        column = first + within
        x = tl.load(row + column, column < padded, float("-inf"))
        x, _ = _capped(x, cap, column < vocabulary)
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
            x, slope = _capped(tl.load(row + column, column < padded), cap, column < vocabulary)
            tl.store(row + column, _exp(x - top) * share * slope, column < padded)
        tl.debug_barrier()
        tl.store(row + target, (_exp(chosen - top) * share - gain) * chosen_slope, known)


def chunk_tokens(tokens: int, row_bytes: int, weight_bytes: int) -> int:
    """The tokens in a chunk: a quarter of all the logits, but from 32 MiB to CHUNK_BYTES.

    Each chunk reads and writes the weight's whole gradient. If that is larger than CHUNK_BYTES, a
    chunk may be as large as it is, so that there are fewer.
    """
    budget = min(max(CHUNK_BYTES, weight_bytes), max(tokens * row_bytes // 4, 32 << 20))
    return max(MIN_CHUNK_TOKENS, budget // row_bytes // 128 * 128)


def _gain(cap: float | None, z_loss: float) -> float:
    """GAIN, halved until a z-loss can't carry any logit's gradient out of fp16's range."""
    largest = torch.finfo(torch.float16).max
    logsumexp = min(cap or largest, largest) + 32  # for any vocabulary below e³²
    return min(GAIN, 2.0 ** math.floor(math.log2(largest / (2 + 2 * z_loss * logsumexp))))


def _cross_entropy(
    logits: Tensor, targets: Tensor, losses: Tensor, vocabulary: int, *settings: float | None
) -> None:
    """Fill `losses`, and turn the logits into their gradient."""
    padded = logits.shape[1]
    block = min(BLOCK, triton.next_power_of_2(padded))
    if padded > vocabulary:
        logits[:, vocabulary:] = -torch.inf
    launch(
        _cross_entropy_kernel,
        (len(logits),),
        logits,
        *(logits, targets, losses, vocabulary, padded, *settings, block),
        num_warps=max(1, WARPS * block // BLOCK),
    )


@custom_op("orthotrain_triton::loss")
def _loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, gain: float, cap: float | None, z_loss: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, and `gain` times its gradients in fp32. A gain of 0 leaves them out."""
    _, d_hidden, d_weight = _outputs(hidden, weight, targets, gain)
    tokens, vocabulary = len(hidden), len(weight)
    weight = cast_weight(weight, hidden.dtype)
    if vocabulary % 16:  # the products are slow unless every row of logits is aligned
        weight = pad(weight, (0, 0, 0, -vocabulary % 16))
    size = chunk_tokens(tokens, len(weight) * hidden.itemsize, 4 * weight.numel())
    buffer = hidden.new_empty((min(size, tokens), len(weight)))
    losses, targets = hidden.new_empty(tokens, dtype=torch.float32), targets.contiguous()
    for first in range(0, max(1, tokens), size):
        rows, d_logits, factors = slice(first, first + size), buffer[: tokens - first], None
        x = hidden[rows]
        if cap is None and hopper_loss.suits(x, weight):
            tensors = d_logits, losses[rows], x, weight, targets[rows]
            factors, x = hopper_loss.gradient_of_logits(*tensors, vocabulary, z_loss, gain)
        else:
            torch.mm(x, weight.T, out=d_logits)
            _cross_entropy(d_logits, targets[rows], losses[rows], vocabulary, cap, z_loss, gain)
        if gain:
            multiply_into(d_hidden[rows], d_logits, weight)
            if factors is not None:
                d_hidden[rows].mul_(factors[:, None])
            multiply_into(d_weight, d_logits[:, :vocabulary].T, x, add=first > 0)
    return losses.sum(), d_hidden, d_weight


@_loss.register_fake
def _outputs(
    hidden: Tensor, weight: Tensor, targets: Tensor, gain: float, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shapes = [x.shape if gain else (0,) for x in (hidden, weight)]
    loss, d_hidden, d_weight = (hidden.new_empty(s, dtype=torch.float32) for s in [(), *shapes])
    return loss, d_hidden, d_weight


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.dtypes, ctx.gain = (inputs[0].dtype, inputs[1].dtype), inputs[3]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would allocate zeros of the weight's size
    ctx.save_for_backward(*output[1:])


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # the saved gradients would count as constants
        raise UsageError("ops.loss=fused has no second derivative. Use ops.loss=composed for one.")
    factor, pairs = grad / ctx.gain, zip(ctx.saved_tensors, ctx.dtypes, strict=True)
    return *((gradient * factor).to(dtype) for gradient, dtype in pairs), *[None] * 4


_loss.register_autograd(_differentiate, setup_context=_save)


def loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    cap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """A target outside the vocabulary gives a NaN loss, since an error would need a GPU sync."""
    with_gradients = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    rows, gain = as_rows(hidden), _gain(cap, z_loss) if with_gradients else 0.0
    total: Tensor = _loss(rows, weight, targets.flatten(), gain, cap, z_loss)[0]
    return total
