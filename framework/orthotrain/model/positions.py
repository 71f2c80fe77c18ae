"""RoPE's tables for a model. `model.rope_scaling` lowers the lowest frequencies."""

import math
from typing import Any

import torch
from torch import Tensor

from orthotrain.config import ModelConfig
from orthotrain.config.model import ORIGINAL_CONTEXT
from orthotrain.ops.rope import rope_frequencies


def position_tables(config: ModelConfig) -> tuple[Tensor, Tensor]:
    """The cosines and sines of each position, as (sequence_length, head_size / 2) in fp32."""
    frequencies, gain = rope_frequencies(config.head_size, config.rope_theta), 1.0
    if (scaling := config.rope_scaling) is not None:
        slowed = _share_slowed(frequencies, scaling, config.rope_theta)
        frequencies = slowed * frequencies / scaling["factor"] + (1 - slowed) * frequencies
        if scaling["rope_type"] == "yarn":  # YaRN also sharpens attention
            gain = scaling.get("attention_factor", 1 + 0.1 * math.log(max(scaling["factor"], 1)))
    angles = torch.arange(config.sequence_length, dtype=torch.float32)[:, None] * frequencies
    return gain * angles.cos(), gain * angles.sin()


def _share_slowed(frequencies: Tensor, scaling: dict[str, Any], theta: float) -> Tensor:
    """How far each pair of channels is slowed, from 0 (not at all) to 1 (by the whole factor).

    Pairs that turn many times over the original context keep their frequency.
    """
    if scaling["rope_type"] == "linear":
        return torch.ones_like(frequencies)
    context, pairs = scaling[ORIGINAL_CONTEXT], len(frequencies)
    if scaling["rope_type"] == "llama3":  # it ramps over the number of turns
        turns = context / (2 * math.pi / frequencies)
        few, many = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept: Tensor = ((turns - few) / (many - few)).clamp(0, 1)
        return 1 - kept

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(context / (2 * math.pi * times)) / math.log(theta)

    # YaRN ramps over the pair's index.
    first = max(math.floor(pair_that_turns(scaling.get("beta_fast", 32))), 0)
    last = min(math.ceil(pair_that_turns(scaling.get("beta_slow", 1))), 2 * pairs - 1)
    return ((torch.arange(pairs) - first) / (last - first or 1)).clamp(0, 1)
