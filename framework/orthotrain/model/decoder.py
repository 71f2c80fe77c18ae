"""A Llama-style decoder, written in ops. It never asks which implementations it has."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from orthotrain.config import ModelConfig
from orthotrain.errors import UsageError
from orthotrain.masks import DropoutKey, Sites, check_attention_size
from orthotrain.model.cache import KeyValueCache
from orthotrain.ops.qkv_rope import project_heads
from orthotrain.ops.rope import rope_tables
from orthotrain.registry import Ops


def matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).normal_(std=0.02))


class AddNorm(nn.Module):
    """Drops out a branch, adds it to the residual stream, and normalises the sum."""

    def __init__(self, config: ModelConfig, ops: Ops, sites: Sites) -> None:
        super().__init__()
        self.config, self.ops, self.site = config, ops, sites.next()
        self.weight = nn.Parameter(torch.ones(config.width))

    def forward(
        self, branch: Tensor, stream: Tensor, key: DropoutKey | None
    ) -> tuple[Tensor, Tensor]:
        p, eps = self.config.dropout if self.training else 0.0, self.config.norm_eps
        key = key.at(self.site) if key and p else None
        stream, normed = self.ops.add_norm(branch, stream, self.weight, eps=eps, p=p, key=key)
        return stream, normed


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, ops: Ops, sites: Sites) -> None:
        super().__init__()
        self.config, self.ops, self.site = config, ops, sites.next()
        all_heads = config.heads + 2 * config.key_value_heads
        self.qkv = matrix(all_heads * config.head_size, config.width)
        self.out = matrix(config.width, config.heads * config.head_size)
        if config.qk_norm:
            self.q_norm = nn.Parameter(torch.ones(config.head_size))
            self.k_norm = nn.Parameter(torch.ones(config.head_size))

    def forward(
        self,
        x: Tensor,  # (batch, tokens, width)
        cos: Tensor,
        sin: Tensor,
        key: DropoutKey | None,
        cache: KeyValueCache | None,
    ) -> Tensor:
        config, ops = self.config, self.ops
        heads, kv_heads = config.heads, config.key_value_heads
        if config.qk_norm:
            q, k, v = project_heads(x, self.qkv, heads, kv_heads)
            q = ops.rmsnorm(q, self.q_norm, eps=config.norm_eps)
            k = ops.rmsnorm(k, self.k_norm, eps=config.norm_eps)
            q, k = ops.rope(q, k, cos, sin)
        else:
            q, k, v = ops.qkv_rope(x, self.qkv, cos, sin, heads=heads, kv_heads=kv_heads)
        if cache is not None:
            k, v = cache.extend(self, k, v)
        p = config.attention_p if self.training else 0.0
        key = key.at(self.site) if key and p else None
        mixed = ops.attention(q, k, v, p=p, dropout_key=key)  # (batch, heads, tokens, dim)
        return linear(mixed.transpose(1, 2).flatten(2), self.out.to(x.dtype))


class Block(nn.Module):
    """Takes the stream and the branch that is yet to join it, and returns the same.

    Leaving the add to the next norm is what lets the two be one kernel.
    """

    def __init__(self, config: ModelConfig, ops: Ops, sites: Sites) -> None:
        super().__init__()
        self.ops = ops
        self.attention_norm = AddNorm(config, ops, sites)
        self.attention = Attention(config, ops, sites)
        self.mlp_norm = AddNorm(config, ops, sites)
        self.gate_up = matrix(2 * config.mlp_width, config.width)
        self.down = matrix(config.width, config.mlp_width)

    def forward(
        self,
        branch: Tensor,  # (batch, tokens, width)
        stream: Tensor,  # like branch
        cos: Tensor,
        sin: Tensor,
        key: DropoutKey | None,
        cache: KeyValueCache | None,
    ) -> tuple[Tensor, Tensor]:
        stream, x = self.attention_norm(branch, stream, key)
        stream, x = self.mlp_norm(self.attention(x, cos, sin, key, cache), stream, key)
        return self.ops.mlp(x, self.gate_up, self.down), stream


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
        sites = Sites()  # the order of construction numbers them, so it is part of the mask version
        self.embedding = matrix(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(Block(config, ops, sites) for _ in range(config.layers))
        self.norm = AddNorm(config, ops, sites)
        self.head = None if config.tie_embeddings else matrix(config.vocab_size, config.width)
        cos, sin = rope_tables(config.sequence_length, config.head_size, config.rope_theta)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    def forward(
        self,
        tokens: Tensor,  # (batch, tokens)
        targets: Tensor | None = None,  # like tokens
        *,
        key: DropoutKey | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """The summed loss given `targets`, and else logits as (batch, tokens, vocabulary)."""
        start = 0 if cache is None else cache.length
        stop = start + tokens.shape[1]
        if stop > len(self.cos):
            raise UsageError(f"{stop} tokens are more than model.sequence_length={len(self.cos)}.")
        cos, sin = self.cos[start:stop], self.sin[start:stop]
        key = key and key.snapshot(tokens.device)

        branch = self.ops.embedding(tokens, self.embedding, dtype=self.ops.dtype)
        stream = torch.zeros_like(branch)
        for block in self.blocks:
            branch, stream = self.ops.recompute(block, branch, stream, cos, sin, key, cache)
        _, hidden = self.norm(branch, stream, key)

        head = self.embedding if self.head is None else self.head
        if targets is None:
            return linear(hidden, head.to(hidden.dtype))
        loss: Tensor = self.ops.loss(hidden, head, targets)
        return loss
