"""The built-in ops, one contract to a file."""

from orthotrain.ops import (
    add_norm,
    attention,
    dropout,
    embedding,
    loss,
    mlp,
    qkv_rope,
    recompute,
    rmsnorm,
    rope,
    swiglu,
)

_BASIC = attention, dropout, embedding, rmsnorm, rope, swiglu, loss, recompute
_FUSIONS = add_norm, qkv_rope, mlp
BUILT_IN_OPS = {module.OP.name: module.OP for module in (*_BASIC, *_FUSIONS)}
