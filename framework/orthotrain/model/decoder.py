"""A Llama-style decoder, written in ops. It never asks which implementations it has."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from orthotrain.batch import Output, as_output
from orthotrain.config import ModelConfig
from orthotrain.config.model import ORIGINAL_CONTEXT
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey, Sites, check_attention_size
from orthotrain.model.block import AddNorm, matrix
from orthotrain.model.cache import FixedCache, KeyValueCache
from orthotrain.model.contract import build_module, own_attribute, takes
from orthotrain.ops.contract import widened
from orthotrain.ops.loss import capped
from orthotrain.ops.rope import rope_frequencies
from orthotrain.ops.weight_copies import cast_weight
from orthotrain.registry import Ops


class Decoder(nn.Module):
    """Weights stay in fp32, and activations take `ops.dtype`."""

    keeps_contract = True
    cos: Tensor
    sin: Tensor

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__()
        if config.vocab_size is None:
            raise UsageError("model.vocab_size must be set to build a model without a corpus.")
        if config.attention_p > 0:
            check_attention_size(config.heads, config.sequence_length)
        self.config, self.ops = config, ops
        sites = Sites()  # sites go by the order of construction, so changing it changes the masks
        self.embedding = matrix(config.vocab_size, config.width, config)
        self.blocks = nn.ModuleList(
            build_module("block", config.block, config=config, ops=ops, sites=sites, layer=layer)
            for layer in range(config.layers)
        )
        for block in self.blocks:
            parts = block, getattr(block, "attention", block)
            vars(block)["takes_tokens"] = any(takes(part, "tokens") for part in parts)
        norm_class = getattr(self.blocks[-1], "norm_class", AddNorm)
        self.norm = (AddNorm if config.rms_final_norm else norm_class)(config, ops, sites)
        self.head = (
            None if config.tie_embeddings else matrix(config.vocab_size, config.width, config)
        )
        cos, sin = position_tables(config)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    @staticmethod
    def parameter_count(config: ModelConfig) -> int:
        tables = (config.vocab_size or 0) * (1 if config.tie_embeddings else 2)
        block = own_attribute(config.block, "parameters_in_layer") or (lambda config: 0)
        return config.layers * int(block(config)) + (tables + 1) * config.width

    def forward(
        self,
        tokens: Tensor,  # (batch, tokens)
        targets: Tensor | None = None,  # like tokens
        *,
        key: DropoutKey | None = None,
        cache: KeyValueCache | None = None,
        documents: Tensor | None = None,  # each token's document, cached tokens included
        logits_at: Tensor | None = None,  # (batch,): the only token of each sample to get logits
    ) -> Tensor | Output:
        """Returns the summed loss, or without `targets` the logits, (batch, tokens, vocabulary).

        If the blocks report losses or metrics, the loss comes in an `Output` with those.
        """
        with self._in_own_precision():
            hidden, losses, metrics = self.hidden(tokens, key=key, cache=cache, documents=documents)
            if targets is None:
                if logits_at is not None:
                    samples = torch.arange(len(hidden), device=hidden.device)
                    hidden = hidden[samples, logits_at, None]
                return self.logits(hidden)
            output = as_output(self.loss(hidden, targets))
        losses, metrics = losses | output.losses, metrics | output.metrics
        return Output(output.value, losses, metrics) if losses or metrics else output.value

    def hidden(
        self,
        tokens: Tensor,
        *,
        key: DropoutKey | None = None,
        cache: KeyValueCache | None = None,
        documents: Tensor | None = None,
    ) -> Output:
        """The final hidden state, (batch, tokens, width), with the blocks' losses and metrics."""
        key = key and key.snapshot(tokens.device)
        shared = [*self._angles(tokens, cache), key, cache]
        if documents is not None:
            shared.append(documents)

        branch = self.ops.embedding(tokens, self.embedding, dtype=self.ops.dtype)
        stream = torch.zeros_like(branch)
        layer_losses, layer_metrics = [], []
        for block in self.blocks:
            takes_tokens = getattr(block, "takes_tokens", False)
            layer = partial(block, tokens=tokens) if takes_tokens else block
            output = as_output(self.ops.recompute(layer, branch, stream, *shared))
            branch, stream = output.value
            layer_losses.append(output.losses)
            layer_metrics.append(output.metrics)
        _, hidden = self.norm(branch, stream, key)
        losses = {name: sum(x[1:], x[0]) for name, x in _by_name(layer_losses).items()}
        metrics = {name: torch.stack(x).mean(0) for name, x in _by_name(layer_metrics).items()}
        return Output(hidden, losses, metrics)

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.embedding if self.head is None else self.head
        return capped(linear(hidden, cast_weight(head, hidden.dtype)), self.config.logit_cap)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor | Output:
        """The summed loss, which a fused kernel computes without holding the logits."""
        head, config = self.embedding if self.head is None else self.head, self.config
        z_loss = config.z_loss if self.training else 0.0
        loss: Tensor = self.ops.loss(hidden, head, targets, cap=config.logit_cap, z_loss=z_loss)
        return loss

    def _angles(self, tokens: Tensor, cache: KeyValueCache | None) -> tuple[Tensor, Tensor]:
        """The cosines and sines at the tokens' positions."""
        if isinstance(cache, FixedCache):
            return self.cos[cache.positions], self.sin[cache.positions]
        start = 0 if cache is None else cache.length
        stop = start + tokens.shape[1]
        if stop > len(self.cos):
            raise UsageError(f"{stop} tokens are more than model.sequence_length={len(self.cos)}.")
        return self.cos[start:stop], self.sin[start:stop]

    def _in_own_precision(self) -> AbstractContextManager[object]:
        """Turns off a caller's autocast if the ops were bound for another precision."""
        device = self.embedding.device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != self.ops.dtype:
            return torch.autocast(device, enabled=False)
        return nullcontext()


def _by_name(layers: Iterable[dict[str, Tensor]]) -> dict[str, list[Tensor]]:
    """For each name, the values of the layers that report it, in fp32 or wider."""
    by_name: dict[str, list[Tensor]] = {}
    for layer in layers:
        for name, value in layer.items():
            by_name.setdefault(name, []).append(widened(value))
    return by_name


def position_tables(config: ModelConfig) -> tuple[Tensor, Tensor]:
    """The cosines and sines of each position, as (sequence_length, head_size / 2) in fp32.

    `model.rope_scaling` lowers the lowest frequencies.
    """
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
