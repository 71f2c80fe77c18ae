"""The decoder, and what it takes to build any model."""

from orthotrain.model.block import AddNorm, Attention, Block
from orthotrain.model.contract import (
    build_model,
    described,
    flops_per_token,
    has_hooks,
    keeps_contract,
    parameter_count,
    takes_key,
)
from orthotrain.model.decoder import Decoder

__all__ = [
    "AddNorm",
    "Attention",
    "Block",
    "Decoder",
    "build_model",
    "described",
    "flops_per_token",
    "has_hooks",
    "keeps_contract",
    "parameter_count",
    "takes_key",
]
