"""Mask version 1 as Triton device functions, bit for bit the masks of `orthotrain.keep_mask`.

Launch a kernel with `key.tensor(device)`, `key.site` and `drop_threshold(p)`, and start it with
`stream = load_stream(key, site, threshold)`. Below, `sample` counts from the start of this batch.
"""

import triton
import triton.language as tl

from orthotrain.masks import keep, philox

_ROUNDS = tl.constexpr(philox.ROUNDS)
_M0, _M1 = (tl.constexpr(value) for value in philox.MULTIPLIERS)
_W0, _W1 = (tl.constexpr(value) for value in philox.KEY_STEPS)
_HEAD_SHIFT, _QUERY_SHIFT = tl.constexpr(keep.HEAD_SHIFT), tl.constexpr(keep.QUERY_SHIFT)
_ATTENTION = tl.constexpr(keep.ATTENTION)


@triton.jit
def load_stream(key: tl.tensor, site: tl.tensor, threshold: tl.tensor) -> tl.tuple:
    """Load the key and the threshold for the functions below. Call it outside any loop."""
    seed, step, first_sample = tl.load(key), tl.load(key + 1), tl.load(key + 2)
    return (
        seed.to(tl.uint32),
        (seed >> 32).to(tl.uint32),
        step.to(tl.uint32),
        first_sample.to(tl.uint32),
        tl.cast(site, tl.uint32),
        tl.cast(threshold, tl.uint32),
    )


@triton.jit
def keep_groups(stream: tl.tuple, sample: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Decisions for positions 8·group to 8·group + 7 of a sample, on a new last axis of 8."""
    group = tl.cast(group, tl.int64)
    low, high = group.to(tl.uint32), (group >> 32).to(tl.uint32)
    return _decide(stream, _draw(stream, 0, sample, low, high))


@triton.jit
def keep_elements(stream: tl.tuple, sample: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Decisions for any positions. It takes a Philox call for each, so prefer `keep_groups`."""
    kept = keep_groups(stream, sample, position >> 3)
    mine = tl.expand_dims(position & 7, -1) == tl.arange(0, 8)
    return tl.max((kept & mine).to(tl.int32), -1) != 0


@triton.jit
def keep_attention(
    stream: tl.tuple,
    sample: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    first_key: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """A (queries, KEYS) tile of one head's decisions. `first_key` and KEYS are multiples of 32."""
    ROWS: tl.constexpr = queries.shape[0]
    groups = first_key // 8 + tl.arange(0, KEYS // 8)
    kept = _decide(stream, _draw_attention(stream, sample, head, queries[:, None], groups[None, :]))
    # Put them in key order. A group's keys are those that one thread holds after a matrix
    # instruction.
    kept = tl.reshape(kept, ROWS, KEYS // 32, 4, 4, 2)
    return tl.reshape(tl.permute(kept, 0, 1, 3, 2, 4), ROWS, KEYS)


@triton.jit
def keep_attention_bits(
    stream: tl.tuple, sample: tl.tensor, head: tl.tensor, query: tl.tensor, span: tl.tensor
) -> tl.tensor:
    """A query's decisions for a span of 32 keys, as a word: key 8w + 2g + h is bit 8g + 4h + w."""
    # Both halves of a word are compared at once. A half is kept if adding 65536 - threshold to it
    # carries out. That carry is worked out from the half's top bit and from the carry out of its
    # other fifteen bits.
    addend = ((65536 - stream[5]) & 0xFFFF) * 0x10001
    bits = tl.zeros_like(query).to(tl.uint32)
    for g in tl.static_range(4):
        words = _draw_attention(stream, sample, head, query, 4 * span + g)
        nibbles = tl.zeros_like(bits)
        for w in tl.static_range(4):
            carry = (words[w] & 0x7FFF7FFF) + (addend & 0x7FFF7FFF)
            out = (words[w] & addend) | ((words[w] | addend) & carry)
            nibbles = (nibbles >> 1) | (out & 0x80008000)
        bits = (bits >> 8) | (((nibbles << 12) | nibbles) & 0xFF000000)
    return tl.where(stream[5] == 0, 0xFFFFFFFF, bits)


@triton.jit
def _draw_attention(
    stream: tl.tuple, sample: tl.tensor, head: tl.tensor, query: tl.tensor, group: tl.tensor
) -> tl.tuple:
    head, query = tl.cast(head, tl.uint32), tl.cast(query, tl.uint32)
    low = (query << _QUERY_SHIFT) | tl.cast(group, tl.uint32)
    high = (head << (_HEAD_SHIFT - 32)) | (query >> (32 - _QUERY_SHIFT))
    return _draw(stream, _ATTENTION, sample, low, high)


@triton.jit
def _draw(
    stream: tl.tuple, KIND: tl.constexpr, sample: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tuple:
    """Philox's four words for the group whose number has these halves."""
    k0, k1, step, first_sample, site, _threshold = stream
    c0, c1 = low, high | ((site | KIND) << 16)
    c2, c3 = first_sample + tl.cast(sample, tl.uint32), step
    for _ in tl.static_range(_ROUNDS):
        first, second = c0.to(tl.uint64) * _M0, c2.to(tl.uint64) * _M1
        c0, c1 = (second >> 32).to(tl.uint32) ^ (c1 ^ k0), second.to(tl.uint32)
        c2, c3 = (first >> 32).to(tl.uint32) ^ (c3 ^ k1), first.to(tl.uint32)
        k0, k1 = tl.add(k0, _W0, sanitize_overflow=False), tl.add(k1, _W1, sanitize_overflow=False)
    return c0, c1, c2, c3


@triton.jit
def _decide(stream: tl.tuple, drawn: tl.tuple) -> tl.tensor:
    words, threshold = tl.join(tl.join(drawn[0], drawn[2]), tl.join(drawn[1], drawn[3])), stream[5]
    # Comparing a whole word compares its upper half, which saves a shift.
    least = threshold << 16
    kept = tl.join((words << 16) >= least, words >= least) & (threshold < 65536)
    return tl.reshape(kept, drawn[0].shape + (8,))  # noqa: RUF005 (Triton can't unpack into a tuple)
