"""How the Hopper kernels apply a kept mask. Its bits are laid out as flash/dropout.py says."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from orthotrain_triton.flash.dropout import wrap_of
from orthotrain_triton.flash.sight import Sight
from orthotrain_triton.flash.tiles import padded
from orthotrain_triton.hopper.attention.pipeline import ROWS, product_layout

_WHERE_SET = gl.constexpr(
    "{.reg .b32 t; .reg .pred p; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; selp.f32 $0, $1, 0.0, p;}"
)


@gluon.jit
def mask_words(
    bits: gl.tensor,
    spans: gl.tensor,
    sight: Sight,
    index: gl.tensor,
    start: gl.tensor,
    first_key: gl.tensor,
    KEYS: gl.constexpr,
) -> gl.tensor:
    """A tile's (queries, spans) words. `index` counts the heads of the whole batch.

    Without a mask it gives a scalar, since a function in a kernel can't return None.
    """
    if bits is None:
        words = index
    else:
        tile = gl.zeros([ROWS, KEYS], gl.int32, product_layout(KEYS))
        layout: gl.constexpr = gl.SliceLayout(2, tile.reshape([ROWS, KEYS // 32, 32]).type.layout)
        query = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        which = gl.arange(0, KEYS // 32, gl.SliceLayout(0, layout))[None, :]
        row = index * spans + (first_key // 32 & wrap_of(spans, sight.keys))
        words = gl.load(
            bits + row * padded(sight.queries) + start + (which * padded(sight.queries) + query)
        )
    return words


@gluon.jit
def dropped(x: gl.tensor, words: gl.tensor) -> gl.tensor:
    """A (queries, keys) tile with zeros where the mask drops."""
    if len(words.shape) == 2:
        words = words[:, :, None]
        by_key: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, words.type.layout))
        key = gl.arange(0, 32, by_key)[None, :][:, None, :]
        x = _where_set(x, words >> (8 * (key // 2 % 4)), 1 << (4 * (key % 2) + key // 8))
    return x


@gluon.jit
def dropped_transposed(x: gl.tensor, words: gl.shared_memory_descriptor) -> gl.tensor:
    """A (keys, queries) tile with zeros where the (spans, queries) words drop."""
    layout: gl.constexpr = x.reshape([2, 32, x.shape[1]]).type.layout
    key = gl.arange(0, 32, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    place = 8 * (key // 2 % 4) + 4 * (key % 2) + key // 8
    return _where_set(x, words.load(gl.SliceLayout(1, layout))[:, None, :], 1 << place)


@gluon.jit
def _where_set(x: gl.tensor, words: gl.tensor, bit: gl.tensor) -> gl.tensor:
    """`x` where `words & bit` is set, and else zero. Those two broadcast to as many elements.

    In assembly, since the compiler turns the same selection into twice the instructions.
    """
    words, bit = gl.broadcast(words, bit)
    words = gl.convert_layout(words.reshape(x.shape), x.type.layout, True)
    bit = gl.convert_layout(bit.reshape(x.shape), x.type.layout, True)
    return gl.inline_asm_elementwise(_WHERE_SET, "=f,f,r,r", [x, words, bit], gl.float32, True, 1)
