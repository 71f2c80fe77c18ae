"""The built-in ops, one contract to a file."""

from orthotrain.ops import (
    adamw,
    add_norm,
    attention,
    dropout,
    embedding,
    loss,
    low_rank,
    mlp,
    muon,
    qkv_rope,
    recompute,
    rmsnorm,
    rope,
    swiglu,
)

_BASIC = attention, dropout, embedding, rmsnorm, rope, swiglu, loss, recompute
_FUSIONS = add_norm, qkv_rope, mlp, low_rank
_UPDATES = adamw, muon
BUILT_IN_OPS = {module.OP.name: module.OP for module in (*_BASIC, *_FUSIONS, *_UPDATES)}
