"""The decoder, and what it takes to build one."""

from orthotrain.model.block import AddNorm, Attention, Block
from orthotrain.model.building import build_model
from orthotrain.model.cache import KeyValueCache
from orthotrain.model.decoder import Decoder

__all__ = ["AddNorm", "Attention", "Block", "Decoder", "KeyValueCache", "build_model"]
