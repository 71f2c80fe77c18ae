"""The loss on Hopper, where the products are our own. That saves work in two ways.

The tokens that count are moved to the front, and each product reads from the device how many
there are. So it skips the others, and the host needn't know, as in a CUDA graph it can't.

The first product stores exp(logit - the target's logit), not the logit. A row of those is the
logits' gradient, but for its target's entry and for one factor, which the two later products can
apply instead. So no kernel has to read the logits again. The stored values need fp32's range, which
bf16 has and fp16 lacks. In fp16, and past that range, it stores the logits themselves. Under a cap,
the powers are those of the capped logits, and each is stored times the cap's slope.

The kernels here are in plain Triton. logits.py has a faster first product in Gluon, and
loss_gradients.py has the other two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from orthotrain_triton.cross_entropy import capped, cross_entropy
from orthotrain_triton.hopper import LOG2_E, LOGITS_BAND, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS
from orthotrain_triton.hopper.compilers import suits_gluon
from orthotrain_triton.hopper.loss_gradients import add_to_weight_gradient, fill_hidden_gradient
from orthotrain_triton.launching import capability, launch, multiprocessors, suits_tma
from orthotrain_triton.products import place

WARPS, STAGES = 8, 4  # with half a tile on its way out, they take 224 KiB of shared memory
LARGEST_TOTAL = tl.constexpr(2.0**80)  # of a row's powers; it means a loss of 55
LARGEST_CAP = 256  # logits.py holds logit / cap in fp16, which would lose a far smaller one

Settings = tuple[int, float | None, float, float]  # the vocabulary, the cap, the z-loss, the gain


def suits(hidden: Tensor, weight: Tensor) -> bool:
    """Whether these kernels can take the call, and are the faster way to do it."""
    # The interpreter stands in for the card, and fp32 for bf16, so that CI checks these kernels.
    usable = capability(hidden) is None or (capability(hidden), hidden.itemsize) == (90, 2)
    # With few classes, the extra passes over `hidden` cost more than those over the logits.
    pays = len(weight) >= 4 * weight.shape[1]
    return usable and pays and len(hidden) > 0 and weight.is_contiguous() and suits_tma(weight)


@triton.jit(do_not_specialize=["tokens", "size"])
def _sort_kernel(
    targets: tl.tensor,
    order: tl.tensor,  # the tokens that count, and then the others
    ordered_targets: tl.tensor,
    counts: tl.tensor,  # (chunks, 2): the rows to compute, in whole tiles, and 0 rows to redo
    tokens: tl.tensor,
    size: tl.tensor,  # of a chunk
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    total = 0
    for first in range(0, tokens, BLOCK):
        token = first + tl.arange(0, BLOCK)
        target = tl.load(targets + token, token < tokens, -100)
        counted = (target != -100).to(tl.int32)
        before = total + tl.cumsum(counted) - counted
        at = tl.where(counted == 1, before, tokens - 1 - (token - before))
        tl.store(order + at, token, token < tokens)
        tl.store(ordered_targets + at, target, token < tokens)
        total += tl.sum(counted)
    total = tl.maximum(total, 1)  # the first chunk must write the gradients
    for chunk in range(tl.cdiv(tokens, size)):
        rows = tl.minimum(tl.maximum(total - chunk * size, 0), size)
        tl.store(counts + 2 * chunk, tl.cdiv(rows, ROWS) * ROWS)
        tl.store(counts + 2 * chunk + 1, 0)


@triton.jit
def _targets_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    chosen: tl.tensor,  # each target's logit; inf where it is ignored, which makes the row zeros
    cap: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + token)
    known, sums = (target >= 0) & (target < vocabulary), tl.zeros((1024,), tl.float32)
    for first in range(0, width, 1024):
        column = first + tl.arange(0, 1024)
        inside = column < tl.where(known, width, 0)
        w = tl.load(weight + target * width + column, inside, 0.0).to(tl.float32)
        sums += w * tl.load(hidden + token * width + column, inside, 0.0).to(tl.float32)
    otherwise = tl.where(target == -100, float("inf"), float("nan"))
    tl.store(chosen + token, tl.where(known, capped(tl.sum(sums), cap, True)[0], otherwise))


@triton.jit(do_not_specialize=["tokens", "count"])
def _product_kernel(
    hidden: tl.tensor_descriptor,  # (tokens, width)
    weight: tl.tensor_descriptor,  # (padded, width)
    out: tl.tensor_descriptor,  # (tokens, padded); zero at the targets and in the padding
    count: tl.tensor,  # where to read how many rows to compute
    targets: tl.tensor,
    chosen: tl.tensor,  # None to store the logits, with -inf in the padding
    sums: tl.tensor,  # (tiles across, tokens), without the targets' own entries
    cap: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
) -> None:
    """Each program takes many tiles, and loads the next one's inputs while it stores the last."""
    ROWS: tl.constexpr = hidden.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    down, across = tl.load(count) // ROWS, tl.cdiv(vocabulary, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        tile_row, tile_column = place(tile, down, across, LOGITS_BAND.value)
        row, column = tile_row * ROWS, tile_column * COLUMNS
        logits = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, width, hidden.block_shape[1]):
            logits = tl.dot(hidden.load([row, k]), weight.load([column, k]).T, logits)
        token, within = row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        if chosen is None:
            values = tl.where(within < vocabulary - column, logits, float("-inf"))
        else:
            shift = tl.load(chosen + token, token < tokens, 0.0) * LOG2_E
            target = tl.load(targets + token, token < tokens, 0).to(tl.int32) - column
            is_other = (within < vocabulary - column) & (within != target[:, None])
            under_cap, slope = capped(logits, cap, True)
            values = tl.where(is_other, tl.exp2(under_cap * LOG2_E - shift[:, None]), 0.0)
            tl.store(sums + tile_column * tokens + token, tl.sum(values, 1), token < tokens)
            values *= slope
        halves = values.to(out.dtype).reshape(ROWS, 2, COLUMNS // 2)
        left, right = tl.split(halves.permute(0, 2, 1))
        out.store([row, column], left)
        out.store([row, column + COLUMNS // 2], right)


@triton.jit(do_not_specialize=["redo", "tokens", "tiles"])
def _finish_kernel(
    powers: tl.tensor,  # (tokens, padded)
    sums: tl.tensor,  # (tiles, tokens)
    targets: tl.tensor,
    chosen: tl.tensor,
    losses: tl.tensor,
    factors: tl.tensor,  # what turns each row of `powers` into a gradient
    redo: tl.tensor,  # raised to the end of the last tile whose powers are out of range
    tokens: tl.tensor,
    tiles: tl.tensor,
    vocabulary: tl.tensor,
    padded: tl.tensor,
    cap: tl.tensor,
    z_loss: tl.tensor,
    gain: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One token's loss, its target's entry in `powers`, and the factor of its row."""
    token = tl.program_id(0).to(tl.int64)
    target, totals = tl.load(targets + token), tl.zeros((256,), tl.float32)
    counts = target != -100
    for first in range(0, tiles, 256):
        tile = first + tl.arange(0, 256)
        totals += tl.load(sums + tile * tokens + token, tile < tl.where(counts, tiles, 0), 0.0)
    others = tl.sum(totals)
    if others > LARGEST_TOTAL:
        tl.atomic_max(redo, (tl.program_id(0) // ROWS + 1) * ROWS)
    total = 1 + others
    logit = tl.load(chosen + token)
    logsumexp = logit + tl.log(total)
    tl.store(losses + token, tl.log(total) + z_loss * logsumexp * logsumexp, counts)
    # The gradient is multiple · softmax - one_hot. The next lines divide by `multiple`, so it is
    # kept away from 0.
    multiple = 1 + 2 * z_loss * logsumexp
    multiple = tl.where(tl.abs(multiple) < 2.0**-24, 2.0**-24, multiple)
    known = (target >= 0) & (target < vocabulary)
    entry = (multiple - 1 - others) / multiple
    if cap is not None:
        entry *= 1 - (logit / cap) * (logit / cap)
    tl.store(powers + token * padded + target, entry, known)
    tl.store(factors + token, tl.where(counts, gain * multiple / total, 0.0))


def fill(
    losses: Tensor,  # zeros
    d_hidden: Tensor | None,
    d_weight: Tensor | None,
    buffer: Tensor,  # for a chunk's logits
    hidden: Tensor,
    weight: Tensor,  # (padded, width)
    targets: Tensor,
    settings: Settings,
) -> None:
    """Write the tokens' losses, in another order than theirs, and the gradients."""
    (tokens, size), (vocabulary, cap, *_) = (len(hidden), len(buffer)), settings
    order, ordered = targets.new_zeros(tokens), torch.empty_like(targets)
    counts = targets.new_empty((triton.cdiv(tokens, size), 2), dtype=torch.int32)
    sizes = tokens, size, TILE_ROWS, 4096
    launch(_sort_kernel, (1,), hidden, targets, order, ordered, counts, *sizes, num_warps=16)
    for chunk, (count, redo) in enumerate(counts):
        rows = slice(chunk * size, (chunk + 1) * size)
        x = hidden.index_select(0, order[rows]).contiguous()
        out, labels, factors = buffer[: len(x)], ordered[rows], None
        if (cap or 0) <= LARGEST_CAP and x.dtype != torch.float16:
            factors = _fill_powers(out, losses[rows], x, weight, labels, count, redo, settings)
        with_logits = count if factors is None else redo
        _multiply(out, x, weight, with_logits, vocabulary)
        cross_entropy(out, labels, losses[rows], *settings, count=with_logits, factors=factors)
        if d_hidden is not None:
            fill_hidden_gradient(d_hidden, order[rows], out, weight, factors, count)
        if d_weight is not None:
            add_to_weight_gradient(d_weight, out, x, factors, count, is_first=chunk == 0)


def _fill_powers(
    out: Tensor,
    losses: Tensor,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    count: Tensor,
    redo: Tensor,
    settings: Settings,
) -> Tensor:
    """Fill `losses`, and `out` with the gradient but for a factor on each row. Returns those."""
    (tokens, width), (vocabulary, cap, z_loss, gain) = hidden.shape, settings
    chosen, factors = torch.empty_like(losses), torch.empty_like(losses)
    sums = losses.new_empty((triton.cdiv(vocabulary, TILE_COLUMNS), tokens))
    launch(_targets_kernel, (tokens,), out, hidden, weight, targets, chosen, cap, vocabulary, width)
    _multiply(out, hidden, weight, count, vocabulary, (targets, chosen, sums, cap))
    launch(
        _finish_kernel,
        (tokens,),
        out,
        *(out, sums, targets, chosen, losses, factors, redo),
        *(tokens, len(sums), vocabulary, len(weight), cap, z_loss, gain, TILE_ROWS),
    )
    return factors


def _multiply(
    out: Tensor,
    hidden: Tensor,
    weight: Tensor,
    count: Tensor,
    vocabulary: int,
    for_powers: tuple[Tensor | float | None, ...] = (None,) * 4,  # targets, chosen, sums and cap
) -> None:
    if suits_gluon("loss", hidden, weight, out):
        from orthotrain_triton.hopper.logits import multiply

        multiply(out, hidden, weight, count, vocabulary, *for_powers)
        return
    tiles = triton.cdiv(len(hidden), TILE_ROWS) * triton.cdiv(vocabulary, TILE_COLUMNS)
    launch(
        _product_kernel,
        (min(tiles, multiprocessors(out.device)),),
        out,
        TensorDescriptor.from_tensor(hidden, [TILE_ROWS, TILE_DEPTH]),
        TensorDescriptor.from_tensor(weight, [TILE_COLUMNS, TILE_DEPTH]),
        TensorDescriptor.from_tensor(out, [TILE_ROWS, TILE_COLUMNS // 2]),
        *(count, *for_powers, len(hidden), vocabulary, hidden.shape[1]),
        num_warps=WARPS,
        num_stages=STAGES,
    )
