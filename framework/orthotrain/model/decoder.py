"""A Llama-style decoder, written in ops. It never asks which implementations it has."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from orthotrain.batch import Output, as_output
from orthotrain.config import ModelConfig
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey, Sites, check_attention_size
from orthotrain.model.block import AddNorm, matrix
from orthotrain.model.building import build_module
from orthotrain.model.cache import KeyValueCache
from orthotrain.model.positions import position_tables
from orthotrain.ops.contract import widened
from orthotrain.ops.loss import capped
from orthotrain.registry import Ops


class Decoder(nn.Module):
    """Weights stay in fp32, and activations take `ops.dtype`."""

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
        self.embedding = matrix(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(
            build_module("block", config.block, config=config, ops=ops, sites=sites, layer=layer)
            for layer in range(config.layers)
        )
        self.norm = AddNorm(config, ops, sites)
        self.head = None if config.tie_embeddings else matrix(config.vocab_size, config.width)
        cos, sin = position_tables(config)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    def forward(
        self,
        tokens: Tensor,  # (batch, tokens)
        targets: Tensor | None = None,  # like tokens
        *,
        key: DropoutKey | None = None,
        cache: KeyValueCache | None = None,
        documents: Tensor | None = None,  # each token's document, cached tokens included
    ) -> Tensor | Output:
        """Returns the summed loss, or without `targets` the logits, (batch, tokens, vocabulary).

        If the blocks report losses or metrics, the loss comes in an `Output` with those.
        """
        device = tokens.device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != self.ops.dtype:
            with torch.autocast(device, enabled=False):  # the ops were bound for another precision
                return Decoder.forward(
                    self, tokens, targets, key=key, cache=cache, documents=documents
                )
        start = 0 if cache is None else cache.length
        stop = start + tokens.shape[1]
        if stop > len(self.cos):
            raise UsageError(f"{stop} tokens are more than model.sequence_length={len(self.cos)}.")
        key = key and key.snapshot(tokens.device)
        shared = [self.cos[start:stop], self.sin[start:stop], key, cache]
        if documents is not None:
            shared.append(documents)

        branch = self.ops.embedding(tokens, self.embedding, dtype=self.ops.dtype)
        stream = torch.zeros_like(branch)
        layer_losses, layer_metrics = [], []
        for block in self.blocks:
            output = as_output(self.ops.recompute(block, branch, stream, *shared))
            branch, stream = output.value
            layer_losses.append(output.losses)
            layer_metrics.append(output.metrics)
        _, hidden = self.norm(branch, stream, key)

        head, cap = self.embedding if self.head is None else self.head, self.config.logit_cap
        if targets is None:
            return capped(linear(hidden, head.to(hidden.dtype)), cap)
        z_loss = self.config.z_loss if self.training else 0.0
        loss: Tensor = self.ops.loss(hidden, head, targets, cap=cap, z_loss=z_loss)
        losses = {name: sum(x[1:], x[0]) for name, x in _by_name(layer_losses).items()}
        metrics = {name: torch.stack(x).mean(0) for name, x in _by_name(layer_metrics).items()}
        return Output(loss, losses, metrics) if losses or metrics else loss


def _by_name(layers: Iterable[dict[str, Tensor]]) -> dict[str, list[Tensor]]:
    """For each name, the values of the layers that report it, in fp32 or wider."""
    by_name: dict[str, list[Tensor]] = {}
    for layer in layers:
        for name, value in layer.items():
            by_name.setdefault(name, []).append(widened(value))
    return by_name
