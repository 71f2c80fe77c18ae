"""The mask contract. `orthotrain.masks.triton` has the same masks as Triton device functions."""

from orthotrain.masks.keep import (
    MASK_VERSION,
    attention_keep_mask,
    check_attention_size,
    check_dropout,
    drop_threshold,
    keep_mask,
    keep_scale,
    pack_mask,
    unpack_mask,
)
from orthotrain.masks.key import DropoutKey, ReplayKey, Sites

__all__ = [
    "MASK_VERSION",
    "DropoutKey",
    "ReplayKey",
    "Sites",
    "attention_keep_mask",
    "check_attention_size",
    "check_dropout",
    "drop_threshold",
    "keep_mask",
    "keep_scale",
    "pack_mask",
    "unpack_mask",
]
