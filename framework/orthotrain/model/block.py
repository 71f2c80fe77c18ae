"""One layer of the decoder and its parts, written in ops. A subclass of `Block` can swap any part.

The parts never ask which implementations they have. Each is built as `cls(config, ops, sites)`,
and attention is also given the index of its layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from orthotrain.batch import Output, as_output, keywords_in_use
from orthotrain.config import ModelConfig
from orthotrain.errors import Declined, UsageError
from orthotrain.masks import DropoutKey, Sites
from orthotrain.model.cache import FixedCache, KeyValueCache
from orthotrain.ops.low_rank import LowRankSum
from orthotrain.ops.mlp import PROJECTIONS
from orthotrain.registry import Ops


def matrix(rows: int, columns: int, config: ModelConfig) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).normal_(std=config.init_std))


def adapted(module: nn.Module, name: str) -> Tensor | LowRankSum:
    """A projection's weight as ops take it: through its adapter, if a plugin has given it one."""
    weight, adapter = getattr(module, name), module._modules.get(f"{name}_adapter")
    result: Tensor | LowRankSum = weight if adapter is None else adapter(weight)
    return result


class AddNorm(nn.Module):
    """Drops out a branch, adds it to the residual stream, and normalises the sum."""

    keeps_contract = True

    def __init__(self, config: ModelConfig, ops: Ops, sites: Sites) -> None:
        super().__init__()
        self.config, self.ops, self.site = config, ops, sites.next()
        self.weight = nn.Parameter(torch.ones(config.width))

    def forward(
        self, branch: Tensor, stream: Tensor, key: DropoutKey | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the new residual stream, and its normalised copy."""
        p, eps = self.config.dropout if self.training else 0.0, self.config.norm_eps
        key = key.at(self.site) if key and p else None
        stream, normed = self.ops.add_norm(branch, stream, self.weight, eps=eps, p=p, key=key)
        return stream, normed


class Attention(nn.Module):
    """Causal self-attention with RoPE, including its input and output projections."""

    keeps_contract = True

    def __init__(self, config: ModelConfig, ops: Ops, sites: Sites, layer: int = 0) -> None:
        super().__init__()
        self.config, self.ops, self.site = config, ops, sites.next()
        self.window = config.window_of(layer)
        rows = (config.heads + 2 * config.key_value_heads) * config.head_size
        self.qkv = matrix(rows, config.width, config)
        self.out = matrix(config.width, config.heads * config.head_size, config)
        self.qkv_bias = nn.Parameter(torch.zeros(rows)) if config.qkv_bias else None
        self.q_norm = nn.Parameter(torch.ones(config.head_size)) if config.qk_norm else None
        self.k_norm = nn.Parameter(torch.ones(config.head_size)) if config.qk_norm else None

    def forward(
        self,
        x: Tensor,  # (batch, tokens, width)
        cos: Tensor,
        sin: Tensor,
        key: DropoutKey | None,
        cache: KeyValueCache | None,
        documents: Tensor | None = None,  # (batch, keys)
    ) -> Tensor:
        return self.attend(*self.project(x, cos, sin), key, cache, documents)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key: DropoutKey | None,
        cache: KeyValueCache | None,
        documents: Tensor | None = None,
    ) -> Tensor:
        """All that follows `project`, including the output projection."""
        scale = self.config.attention_scale
        if isinstance(cache, FixedCache):
            if documents is not None:
                raise Declined("A fixed cache doesn't know its keys' documents.")
            mixed = cache.attend(self, q, k, v, scale, self.window)
        else:
            if cache is not None:
                k, v = cache.extend(self, k, v)
            p = self.config.attention_p if self.training else 0.0
            key = key.at(self.site) if key and p else None
            extras = keywords_in_use(scale=scale, window=self.window, documents=documents)
            mixed = self.ops.attention(q, k, v, p=p, dropout_key=key, **extras)
        projected: Tensor = self.ops.linear(mixed.transpose(1, 2).flatten(2), adapted(self, "out"))
        return projected

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each as (batch, its heads, tokens, dim)."""
        config = self.config
        eps = config.norm_eps if config.qk_norm else None
        extras = keywords_in_use(
            bias=self.qkv_bias, q_norm=self.q_norm, k_norm=self.k_norm, eps=eps
        )
        weight = adapted(self, "qkv")
        q, k, v = self.ops.qkv_rope(
            x, weight, cos, sin, heads=config.heads, kv_heads=config.key_value_heads, **extras
        )
        return q, k, v


class Block(nn.Module):
    """One layer. It takes and returns the residual stream and a branch not yet added to it.

    The next norm does that add, which lets the add and the norm be one kernel.
    """

    keeps_contract = True
    norm_class: type[nn.Module] = AddNorm
    attention_class: type[nn.Module] = Attention
    # With None, the block holds the two matrices of `ops.mlp` itself.
    mlp_class: type[nn.Module] | None = None

    def __init__(self, config: ModelConfig, ops: Ops, sites: Sites, layer: int = 0) -> None:
        super().__init__()
        self.config, self.ops, self.layer = config, ops, layer
        self.attention_norm = self.norm_class(config, ops, sites)
        self.attention = self.attention_class(config, ops, sites, layer)
        self.mlp_norm = self.norm_class(config, ops, sites)
        if self.mlp_class is None:
            self.gate_up = matrix(
                PROJECTIONS[config.activation] * config.mlp_width, config.width, config
            )
            self.down = matrix(config.width, config.mlp_width, config)
        else:
            self.mlp = self.mlp_class(config, ops, sites)

    @staticmethod
    def parameters_in_layer(config: ModelConfig) -> int:
        heads = 2 * (config.heads + config.key_value_heads) * config.head_size
        mlp = (PROJECTIONS[config.activation] + 1) * config.mlp_width
        bias = (config.heads + 2 * config.key_value_heads) * config.qkv_bias
        return config.width * (heads + mlp + 2) + (2 * config.qk_norm + bias) * config.head_size

    def forward(
        self,
        branch: Tensor,  # (batch, tokens, width)
        stream: Tensor,  # like branch
        cos: Tensor,
        sin: Tensor,
        key: DropoutKey | None,
        cache: KeyValueCache | None,
        documents: Tensor | None = None,  # (batch, keys)
        **for_attention: Tensor,  # `tokens`, if its forward has that parameter
    ) -> tuple[Tensor, Tensor] | Output:
        stream, x = self.attention_norm(branch, stream, key)
        for_attention |= keywords_in_use(documents=documents)
        attended = self.attention(x, cos, sin, key, cache, **for_attention)
        attended = _part_output(self.attention, attended)
        stream, x = self.mlp_norm(attended.value, stream, key)
        if hasattr(self, "mlp"):
            mlp = _part_output(self.mlp, self.mlp(x))
        else:
            weights = adapted(self, "gate_up"), adapted(self, "down")
            mlp = Output(self.ops.mlp(x, *weights, activation=self.config.activation))
        losses, metrics = (
            _joined(attended.losses, mlp.losses),
            _joined(attended.metrics, mlp.metrics),
        )
        if losses or metrics:
            return Output((mlp.value, stream), losses, metrics)
        return mlp.value, stream


def _part_output(part: nn.Module, returned: Any) -> Output:
    output = as_output(returned)
    if not isinstance(output.value, Tensor):
        raise UsageError(
            f"{type(part).__name__} must return a tensor, but gave {type(output.value).__name__}.\n"
            "To return more, use orthotrain.Output(tensor, losses, metrics)."
        )
    return output


def _joined(of_attention: dict[str, Tensor], of_mlp: dict[str, Tensor]) -> dict[str, Tensor]:
    for name in of_attention:
        if name in of_mlp:
            raise UsageError(f"A block's attention and its MLP both report {name!r}. Rename one.")
    return {**of_attention, **of_mlp}
