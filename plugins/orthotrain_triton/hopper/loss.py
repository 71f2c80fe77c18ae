"""The loss's first product, for Hopper. It stores exp(logit - the target's logit), not the logit.

A row of those is the logits' gradient, but for its target's entry and for one factor, which the
two later products can apply instead. So no kernel has to read the logits again. The stored values
need fp32's range, which bf16 has and fp16 lacks.

The kernels here are in plain Triton. logits.py has a faster product in Gluon.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from orthotrain_triton.hopper import LOG2_E, LOGITS_BAND, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS
from orthotrain_triton.hopper.compilers import suits_gluon
from orthotrain_triton.launching import capability, launch, multiprocessors, suits_tma
from orthotrain_triton.products import place

WARPS, STAGES = 8, 4  # with half a tile on its way out, they take 224 KiB of shared memory
# A row with a larger sum, which means a loss above 55, is computed again from its largest logit.
LARGEST_TOTAL = tl.constexpr(2.0**80)


def suits(hidden: Tensor, weight: Tensor) -> bool:
    """Whether these kernels can take the call, and are the faster way to do it."""
    # The interpreter stands in for the card, and fp32 for bf16, so that CI checks these kernels.
    usable = (capability(hidden), hidden.dtype) in ((90, torch.bfloat16), (None, torch.float32))
    # With few classes, the extra passes over `hidden` cost more than those over the logits.
    pays = len(weight) >= 4 * weight.shape[1]
    return usable and pays and all(x.is_contiguous() and suits_tma(x) for x in (hidden, weight))


@triton.jit
def _logits(
    x: tl.tensor,
    weight: tl.tensor,
    classes: tl.tensor,
    real: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """One token's logits for some classes, without the tensor cores."""
    sums = tl.zeros((classes.shape[0], BLOCK), tl.float32)
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        at = classes.to(tl.int64)[:, None] * width + column
        w = tl.load(weight + at, real[:, None] & (column < width), 0.0).to(tl.float32)
        sums += w * tl.load(x + column, column < width, 0.0).to(tl.float32)
    return tl.sum(sums, 1)


@triton.jit
def _targets_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    chosen: tl.tensor,  # each target's logit; inf where it is ignored, which makes the row zeros
    vocabulary: tl.tensor,
    width: tl.tensor,
) -> None:
    token = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    target = tl.load(targets + token)
    known = (target >= 0) & (target < vocabulary)
    logit = _logits(hidden + token[:, None] * width, weight, target, known, width, 1024)
    otherwise = tl.where(target == -100, float("inf"), float("nan"))
    tl.store(chosen + token, tl.where(known, logit, otherwise))


@triton.jit(do_not_specialize=["tokens"])
def _product_kernel(
    hidden: tl.tensor_descriptor,  # (tokens, width)
    weight: tl.tensor_descriptor,  # (padded, width)
    out: tl.tensor_descriptor,  # (tokens, padded); zero at the targets and in the padding
    targets: tl.tensor,
    chosen: tl.tensor,
    sums: tl.tensor,  # (tiles across, tokens), without the targets' own entries
    tokens: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
) -> None:
    """Each program takes many tiles, and loads the next one's inputs while it stores the last."""
    ROWS: tl.constexpr = hidden.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(vocabulary, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        tile_row, tile_column = place(tile, down, across, LOGITS_BAND.value)
        row, column = tile_row * ROWS, tile_column * COLUMNS
        logits = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, width, hidden.block_shape[1]):
            logits = tl.dot(hidden.load([row, k]), weight.load([column, k]).T, logits)
        token = row + tl.arange(0, ROWS)
        shift = tl.load(chosen + token, token < tokens, 0.0) * LOG2_E
        target = tl.load(targets + token, token < tokens, 0).to(tl.int32) - column
        within = tl.arange(0, COLUMNS)[None, :]
        is_other = (within < vocabulary - column) & (within != target[:, None])
        powers = tl.where(is_other, tl.exp2(logits * LOG2_E - shift[:, None]), 0.0)
        tl.store(sums + tile_column * tokens + token, tl.sum(powers, 1), token < tokens)
        halves = powers.to(out.dtype).reshape(ROWS, 2, COLUMNS // 2)
        left, right = tl.split(halves.permute(0, 2, 1))
        out.store([row, column], left)
        out.store([row, column + COLUMNS // 2], right)


@triton.jit
def _redo_row(
    row: tl.tensor, x: tl.tensor, weight: tl.tensor, vocabulary: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """Write a row anew, as exp(logit - the largest logit). Returns that logit and the row's sum."""
    CLASSES: tl.constexpr = 32
    tops, totals = tl.full((CLASSES,), -3e38, tl.float32), tl.zeros((CLASSES,), tl.float32)
    for first in range(0, vocabulary, CLASSES):
        classes = first + tl.arange(0, CLASSES)
        logits = _logits(x, weight, classes, classes < vocabulary, width, 64)
        tops = tl.where(classes < vocabulary, tl.maximum(tops, logits), tops)
    top = tl.max(tops)
    for first in range(0, vocabulary, CLASSES):
        classes = first + tl.arange(0, CLASSES)
        logits = _logits(x, weight, classes, classes < vocabulary, width, 64)
        powers = tl.where(classes < vocabulary, tl.exp(logits - top), 0.0)
        tl.store(row + classes, powers, classes < vocabulary)
        totals += powers
    tl.debug_barrier()  # one thread is about to overwrite the target's entry
    return top, tl.sum(totals)


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _finish_kernel(
    powers: tl.tensor,  # (tokens, padded)
    sums: tl.tensor,  # (tiles, tokens)
    chosen: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    factors: tl.tensor,  # what turns each row of `powers` into a gradient
    scaled: tl.tensor,  # `hidden` times those
    tokens: tl.tensor,
    tiles: tl.tensor,
    vocabulary: tl.tensor,
    padded: tl.tensor,
    width: tl.tensor,
    z_loss: tl.tensor,
    gain: tl.tensor,
) -> None:
    """One token's loss, its target's entry in `powers`, and the factor of its row."""
    token = tl.program_id(0).to(tl.int64)
    row, x, target = powers + token * padded, hidden + token * width, tl.load(targets + token)
    totals = tl.zeros((256,), tl.float32)
    for first in range(0, tiles, 256):
        tile = first + tl.arange(0, 256)
        totals += tl.load(sums + tile * tokens + token, tile < tiles, 0.0)
    logit = tl.load(chosen + token)
    top, others = logit, tl.sum(totals)
    if others > LARGEST_TOTAL:  # the target's own entry is then too small to count
        top, others = _redo_row(row, x, weight, vocabulary, width)
    own = tl.exp(logit - top)
    total = own + others

    counts, logsumexp = target != -100, top + tl.log(total)
    loss = top - logit + tl.log(total) + z_loss * logsumexp * logsumexp
    tl.store(losses + token, tl.where(counts, loss, 0.0))
    # The gradient is multiple · softmax - one_hot. The next lines divide by `multiple`, so it is
    # kept away from 0.
    multiple = 1 + 2 * z_loss * logsumexp
    multiple = tl.where(tl.abs(multiple) < 2.0**-24, 2.0**-24, multiple)
    known = (target >= 0) & (target < vocabulary)
    tl.store(row + target, (own * (multiple - 1) - others) / multiple, known)
    factor = tl.where(counts, gain * multiple / total, 0.0)
    tl.store(factors + token, factor)
    for first in range(0, width, 1024):
        column = first + tl.arange(0, 1024)
        values = tl.load(x + column, column < width).to(tl.float32)
        tl.store(scaled + token * width + column, values * factor, column < width)


def gradient_of_logits(
    out: Tensor,  # (tokens, padded)
    losses: Tensor,
    hidden: Tensor,
    weight: Tensor,  # (padded, width)
    targets: Tensor,
    vocabulary: int,
    z_loss: float,
    gain: float,
) -> tuple[Tensor, Tensor]:
    """Fill `losses`, and fill `out` with the gradient but for a factor on each row.

    Returns those factors, and `hidden` with its rows multiplied by them.
    """
    tokens, width = hidden.shape
    chosen, factors, scaled = map(torch.empty_like, (losses, losses, hidden))
    sums = losses.new_empty((triton.cdiv(vocabulary, TILE_COLUMNS), tokens))
    launch(_targets_kernel, (tokens,), out, hidden, weight, targets, chosen, vocabulary, width)
    if suits_gluon("loss", hidden, weight, out):
        from orthotrain_triton.hopper.logits import fill_powers

        fill_powers(out, sums, hidden, weight, targets, chosen, vocabulary)
    else:
        launch(
            _product_kernel,
            (min(triton.cdiv(tokens, TILE_ROWS) * len(sums), multiprocessors(out.device)),),
            out,
            TensorDescriptor.from_tensor(hidden, [TILE_ROWS, TILE_DEPTH]),
            TensorDescriptor.from_tensor(weight, [TILE_COLUMNS, TILE_DEPTH]),
            TensorDescriptor.from_tensor(out, [TILE_ROWS, TILE_COLUMNS // 2]),
            *(targets, chosen, sums, tokens, vocabulary, width),
            num_warps=WARPS,
            num_stages=STAGES,
        )
    launch(
        _finish_kernel,
        (tokens,),
        out,
        *(out, sums, chosen, hidden, weight, targets, losses, factors, scaled),
        *(tokens, len(sums), vocabulary, len(weight), width, z_loss, gain),
    )
    return factors, scaled
