"""What it takes to repeat a call with the reference: its dropout mask, and pieces that fit."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from orthotrain.masks import ReplayKey, attention_keep_mask
from orthotrain.masks.reading import filled_like, read_attention_mask
from orthotrain.ops.attention.reference import attention
from orthotrain.ops.inputs import Call
from orthotrain.ops.pieces import Piece, from_sample, tiles
from orthotrain.ops.properties import Function


def read_mask(attend: Function, call: Call) -> Tensor | None:
    return spell_out_mask(attend, call) if call.kwargs.get("p") else None


def spell_out_mask(attend: Function, call: Call) -> Tensor:
    options = call.named(attention)
    q, k, v = (options.pop(name) for name in "qkv")
    zeros = filled_like(q, 0), filled_like(k, 0)
    return read_attention_mask(lambda one_hot: attend(*zeros, one_hot, **options), v)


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
