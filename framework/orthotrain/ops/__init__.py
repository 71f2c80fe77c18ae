"""The built-in ops, one contract to a file."""

from orthotrain.ops import (
    add_norm,
    attention,
    dropout,
    loss,
    mlp,
    qkv_rope,
    recompute,
    rmsnorm,
    rope,
    swiglu,
)

_MODULES = attention, dropout, rmsnorm, rope, swiglu, loss, recompute, add_norm, qkv_rope, mlp
BUILT_IN_OPS = {module.OP.name: module.OP for module in _MODULES}
