"""`ops.loss=fused`: the output projection and cross-entropy, for a chunk of tokens at a time.

A kernel replaces a chunk's logits with their gradient, which is used at once, and the next chunk
reuses the buffer. So forward does all three matrix products, and backward only scales the results.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from orthotrain import UsageError, cast_weight, custom_op, gradient_dtype
from orthotrain_triton.cross_entropy import cross_entropy
from orthotrain_triton.hopper import loss as hopper_loss
from orthotrain_triton.products import as_leaf, as_rows, multiply_into, scaled

CHUNK_BYTES = 272 << 20  # the usual limit on the logits held at once; see `chunk_tokens`
MIN_CHUNK_TOKENS = 1024  # products of fewer rows leave the tensor cores idle
GAIN = 4096.0  # multiplies the logits' gradient, so that small ones don't underflow in fp16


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


@custom_op("orthotrain_triton::loss")
def _loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    wanted: list[bool],  # whether to compute the gradient of `hidden`, and that of `weight`
    cap: float | None,
    z_loss: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, and `_gain` times its gradients in fp32. One that isn't wanted is empty."""
    _, *gradients = _outputs(hidden, weight, targets, wanted)
    d_hidden, d_weight = (x if want else None for x, want in zip(gradients, wanted, strict=True))
    tokens, vocabulary = len(hidden), len(weight)
    weight = cast_weight(weight, hidden.dtype)
    if vocabulary % 16:  # the products are slow unless every row of logits is aligned
        weight = pad(weight, (0, 0, 0, -vocabulary % 16))
    size = chunk_tokens(tokens, len(weight) * hidden.itemsize, 4 * weight.numel())
    buffer = hidden.new_empty((min(size, tokens), len(weight)))
    losses, targets = hidden.new_zeros(tokens, dtype=torch.float32), targets.contiguous()
    fill = hopper_loss.fill if hopper_loss.suits(hidden, weight) else _fill
    settings = vocabulary, cap and float(cap), z_loss, _gain(cap, z_loss) if any(wanted) else 0.0
    fill(losses, d_hidden, d_weight, buffer, hidden, weight, targets, settings)
    return losses.sum(), gradients[0], gradients[1]


def _fill(
    losses: Tensor,
    d_hidden: Tensor | None,
    d_weight: Tensor | None,
    buffer: Tensor,  # for a chunk's logits
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    settings: hopper_loss.Settings,
) -> None:
    tokens, size, vocabulary = len(hidden), max(1, len(buffer)), settings[0]
    for first in range(0, max(1, tokens), size):
        rows, logits = slice(first, first + size), buffer[: tokens - first]
        torch.mm(hidden[rows], weight.T, out=logits)
        if len(weight) > vocabulary:
            logits[:, vocabulary:] = -torch.inf
        cross_entropy(logits, targets[rows], losses[rows], *settings)
        if d_hidden is not None:
            multiply_into(d_hidden[rows], logits, weight)
        if d_weight is not None:
            multiply_into(d_weight, logits[:, :vocabulary].T, hidden[rows], add=first > 0)


@_loss.register_fake
def _outputs(
    hidden: Tensor, weight: Tensor, targets: Tensor, wanted: list[bool], *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shapes = [x.shape if want else (0,) for x, want in zip((hidden, weight), wanted, strict=True)]
    loss, d_hidden, d_weight = (hidden.new_empty(s, dtype=torch.float32) for s in [(), *shapes])
    return loss, d_hidden, d_weight


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    hidden, weight, _, ctx.wanted, cap, z_loss = inputs
    ctx.dtypes, ctx.gain = (hidden.dtype, gradient_dtype(weight)), _gain(cap, z_loss)
    ctx.leaves = None, as_leaf(weight)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would allocate zeros of the weight's size
    ctx.save_for_backward(*output[1:])


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # the saved gradients would count as constants
        raise UsageError("ops.loss=fused has no second derivative. Use ops.loss=composed for one.")
    factor = grad / ctx.gain
    each = zip(ctx.wanted, ctx.saved_tensors, ctx.dtypes, ctx.leaves, strict=True)
    return *(scaled(x, factor, *others) if want else None for want, x, *others in each), *[None] * 4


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
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight)]
    total: Tensor = _loss(as_rows(hidden), weight, targets.flatten(), wanted, cap, z_loss)[0]
    return total
