"""Mask version 1 in PyTorch: which elements a key keeps. docs/masks.md is the specification.

One Philox call decides a *group* of eight elements, with 16 bits for each.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orthotrain.custom_ops import custom_op
from orthotrain.errors import UsageError
from orthotrain.masks.key import DropoutKey, ReplayKey
from orthotrain.masks.philox import LOW_WORD, philox, philox_halves

MASK_VERSION = 1
MAX_HEADS = 1 << 9
MAX_TOKENS = 1 << 21
HEAD_SHIFT, QUERY_SHIFT = 39, 18  # an attention group is head | query | group within the row
ATTENTION = 1 << 15  # a bit above the site's, so attention and plain dropout never share a counter

_CPU_CALLS = 1 << 14  # Philox calls in one chunk, few enough to stay in a core's cache
_GPU_CALLS = 1 << 22


def drop_threshold(p: float) -> int:
    """An element is dropped when its 16 bits are below this."""
    return round(p * 65536)


def keep_scale(p: float) -> float:
    """What a kept element is multiplied by."""
    return 1 / (1 - p) if p < 1 else 0.0


def check_dropout(p: float, key: DropoutKey | None, samples: int, argument: str = "key") -> None:
    """Refuse a probability, or a key for a batch of `samples`, that the contract can't serve."""
    if not isinstance(p, (int, float)):
        raise UsageError(f"The dropout probability p must be a Python float, not {p!r}.")
    if not 0 <= p <= 1:
        raise UsageError(f"The dropout probability p must be between 0 and 1, not {p!r}.")
    if p == 0:
        return
    if not isinstance(key, DropoutKey):
        raise UsageError(f"Dropout with p={p} needs {argument}=DropoutKey(...), not {key!r}.")
    if isinstance(key.first_sample, int) and key.first_sample + samples > 1 << 32:
        raise UsageError(
            f"{samples} samples from first_sample={key.first_sample} pass the limit of 2**32."
        )


def check_attention_size(heads: int, tokens: int) -> None:
    if heads > MAX_HEADS or tokens > MAX_TOKENS:
        raise UsageError(
            f"Attention dropout takes at most {MAX_HEADS} heads and {MAX_TOKENS} tokens, "
            f"not {heads} heads and {tokens} tokens."
        )


def keep_mask(
    shape: Sequence[int], *, p: float, key: DropoutKey, device: torch.device | str = "cpu"
) -> Tensor:
    """True where dropout keeps an element of a tensor whose first axis counts samples."""
    samples, size = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
    check_dropout(p, key, samples)
    if isinstance(key, ReplayKey):
        return key.rows(samples).reshape(shape).to(device)
    groups = torch.arange((size + 7) // 8, device=device)
    kept = _decide(key.tensor(groups.device), key.site, samples, groups, drop_threshold(p))
    mask: Tensor = kept.flatten(1)[:, :size].reshape(shape)
    return mask


def attention_keep_mask(
    shape: Sequence[int],
    *,
    p: float,
    key: DropoutKey,
    device: torch.device | str = "cpu",
    first_query: int = 0,
    first_key: int = 0,
) -> Tensor:
    """True where dropout keeps a probability, for `shape` = (batch, heads, queries, keys).

    `first_query` and `first_key` place a tile within the whole matrix.
    """
    batch, heads, queries, keys = shape
    check_dropout(p, key, batch)
    check_attention_size(heads, max(first_query + queries, first_key + keys))
    if isinstance(key, ReplayKey):
        return key.rows(batch).narrow(2, first_query, queries).narrow(3, first_key, keys).to(device)
    first_span, skipped = first_key // 32, first_key % 32  # four groups share a span of 32 keys
    spans = (skipped + keys + 31) // 32
    head = torch.arange(heads, device=device)[:, None, None]
    query = torch.arange(first_query, first_query + queries, device=device)[:, None]
    in_row = torch.arange(4 * first_span, 4 * (first_span + spans), device=device)
    groups = ((head << HEAD_SHIFT) | (query << QUERY_SHIFT) | in_row).flatten()
    tag = ATTENTION | key.site
    kept = _decide(key.tensor(groups.device), tag, batch, groups, drop_threshold(p))
    # Half h of word w of a span's group g decides the span's key 8w + 2g + h.
    in_key_order = kept.view(batch * heads * queries * spans, 4, 4, 2).transpose(1, 2)
    mask: Tensor = in_key_order.reshape(batch, heads, queries, 32 * spans)
    return mask[..., skipped : skipped + keys]


def pack_mask(mask: Tensor) -> Tensor:
    """A boolean mask as flat uint8: element i is bit i % 8 of byte i // 8. Spare bits are zero."""
    bits = torch.nn.functional.pad(mask.flatten().to(torch.uint8), (0, -mask.numel() % 8))
    return (bits.view(-1, 8) << _places(mask)).sum(1, dtype=torch.uint8)


def unpack_mask(packed: Tensor, shape: Sequence[int]) -> Tensor:
    """Unpack a boolean mask of `shape`. Any further bits in `packed` are ignored."""
    bits = (packed[:, None] >> _places(packed)) & 1
    return bits.flatten()[: math.prod(shape)].reshape(shape).bool()


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


@custom_op("orthotrain::decide")
def _decide(key: Tensor, tag: int, samples: int, groups: Tensor, threshold: int) -> Tensor:
    """Which elements are kept, as (samples, groups, 8).

    It is a custom op so that torch.compile leaves its integer arithmetic alone.
    """
    if key.device.type == "cpu":
        return _decide_in_numpy(key, tag, samples, groups, threshold)
    kept = groups.new_empty((samples, len(groups), 8), dtype=torch.bool)
    sample = key[2] + torch.arange(samples, device=key.device)[:, None]
    for rows, columns in _chunks(samples, len(groups), _GPU_CALLS):
        counter = _counter(key[1], tag, sample[rows], groups[columns])
        words = torch.stack(philox(counter, _seed_words(key[0])), -1)
        halves = torch.stack((words & 0xFFFF, words >> 16), -1)
        kept[rows, columns] = halves.flatten(2) >= threshold
    return kept


def _decide_in_numpy(key: Tensor, tag: int, samples: int, groups: Tensor, threshold: int) -> Tensor:
    """`_decide` for a CPU, where NumPy's integer loops are several times as fast as PyTorch's."""
    kept = torch.zeros((samples, len(groups), 8), dtype=torch.bool)
    if threshold > 0xFFFF:
        return kept
    seed, step, first_sample = key.tolist()
    sample, group, out = first_sample + np.arange(samples)[:, None], groups.numpy(), kept.numpy()
    scratch = np.empty((4, min(_CPU_CALLS, samples * len(groups))), np.uint64)
    for rows, columns in _chunks(samples, len(groups), _CPU_CALLS):
        part = out[rows, columns]
        counters = scratch[:, : part.size // 8]
        for word, value in zip(
            counters, _counter(step, tag, sample[rows], group[columns]), strict=True
        ):
            word.reshape(part.shape[:2])[:] = value
        halves = philox_halves(counters, _seed_words(seed))
        np.greater_equal(halves.reshape(part.shape), threshold, out=part)
    return kept


@_decide.register_fake
def _(key: Tensor, tag: int, samples: int, groups: Tensor, threshold: int) -> Tensor:
    return groups.new_empty((samples, groups.shape[0], 8), dtype=torch.bool)


def _counter(step: Any, tag: int, sample: Any, group: Any) -> tuple[Any, ...]:
    return group & LOW_WORD, (group >> 32) | (tag << 16), sample & LOW_WORD, step & LOW_WORD


def _seed_words(seed: Any) -> tuple[Any, Any]:
    return seed & LOW_WORD, (seed >> 32) & LOW_WORD


def _chunks(rows: int, columns: int, size: int) -> Iterator[tuple[slice, slice]]:
    """Cover a grid with rectangles of at most `size` cells."""
    height = max(1, size // max(1, columns))
    for row in range(0, rows, height):
        for column in range(0, columns, size):
            yield slice(row, row + height), slice(column, column + size)
