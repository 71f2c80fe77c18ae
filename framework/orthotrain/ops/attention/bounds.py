"""How far from the reference an attention may be, and the pieces in which it is compared."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from orthotrain import tolerances
from orthotrain.masks import DropoutKey, ReplayKey, attention_keep_mask, keep_scale
from orthotrain.measures import FP32_EPSILON, Measure, largest, value_range
from orthotrain.ops.attention.reference import (
    by_query_head,
    dropped,
    scaled_scores,
    visible_softmax,
)
from orthotrain.ops.contract import Exact
from orthotrain.ops.pieces import Piece, from_sample, tiles


def yardstick(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    p: float = 0.0,
    dropout_key: DropoutKey | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """The reference with its scores rounded to the working dtype's digits, but not to its range."""
    scores = scaled_scores(q, k, scale)
    digits, exponent = torch.frexp(scores.detach())
    scores = scores + torch.ldexp(digits.to(q.dtype) - digits, exponent)
    weights = visible_softmax(scores, causal, window, documents)
    return dropped(weights, p, dropout_key).to(v.dtype) @ by_query_head(v, q)


def floors(exact: Exact) -> dict[str, float]:
    """Roundings of each formula on absolute values, where nothing cancels.

    The exponential turns a score's absolute error into a relative one, hence the term in scores.
    """
    q, k, v, causal, scale, p, key, window, documents = exact.arguments.values()
    scores = scaled_scores(q, k, scale)
    weights = visible_softmax(scores, causal, window, documents)
    kept = dropped(weights, p, key)
    q, k, v = q.abs(), by_query_head(k, q).abs(), by_query_head(v, q).abs()
    sizes = {"output": kept @ v}
    if (upstream := exact.upstream[0]) is not None:
        through = kept * (upstream.abs() @ v.mT)
        d_scores = through + weights * through.sum(-1, keepdim=True)
        d_scores *= q.shape[3] ** -0.5 if scale is None else abs(scale)
        groups = exact.arguments["k"].shape[1], -1
        sizes["grad q"] = d_scores @ k
        sizes["grad k"] = (d_scores.mT @ q).unflatten(1, groups).sum(2)
        sizes["grad v"] = (kept.mT @ upstream.abs()).unflatten(1, groups).sum(2)
    roundings = exact.epsilon + (3 + 4 * largest(scores)) * FP32_EPSILON
    return {name: roundings * largest(size) for name, size in sizes.items()}


def limits(exact: Exact, got: Mapping[str, Tensor]) -> Iterator[Measure]:
    q, k, v, _, scale, p, *_ = exact.arguments.values()
    dtypes = dict.fromkeys(("input_dtype", "compute_dtype", "output_dtype"), exact.dtype)
    with suppress(OverflowError):  # the bound isn't defined
        bound = tolerances.attention_forward(
            value_range(q), value_range(k), value_range(v), k.shape[3], k.shape[2], scale, **dtypes
        )
        error = largest(got["output"] - exact.tensors["output"])
        yield Measure("output, analytic", error, bound * keep_scale(p))


def pieces(arguments: Mapping[str, Any], elements: int) -> Iterator[Piece]:
    """Some samples, or some queries of one sample with the keys that they see, and their mask."""
    q, p, key = arguments["q"], arguments["p"], arguments["dropout_key"]
    (batch, heads, queries, _), keys = q.shape, arguments["k"].shape[2]
    rows = elements // max(heads * keys, 1)
    # A piece's queries have to stand at its last keys. They can't if they come before every key,
    # or if they see later keys, and then their positions would name the wrong documents.
    if queries > keys or (arguments["documents"] is not None and not arguments["causal"]):
        rows = max(rows, queries)
    for samples, asking in tiles((batch, queries), rows):
        seen = keys - (queries - asking.stop) * arguments["causal"]
        mine, theirs = (samples, slice(None), asking), (samples, slice(None), slice(0, seen))
        changes = {}
        if p > 0:
            moved, shape = from_sample(key, samples.start), (*q[mine].shape[:3], seen)
            kept = attention_keep_mask(
                shape, p=p, key=moved, device=q.device, first_query=asking.start
            )
            changes["dropout_key"] = ReplayKey.of(moved, kept)
        regions = {"q": mine, "k": theirs, "v": theirs, "documents": (samples, slice(0, seen))}
        yield Piece(mine, regions, changes)
