"""The settings under `model`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from orthotrain.config.fields import (
    Section,
    choice,
    import_path,
    require,
    require_at_least,
    require_at_most,
    require_declared_types,
)

MOST_LAYERS = 10_000
ORIGINAL_CONTEXT = "original_max_position_embeddings"
# The keys of each kind of `rope_scaling`: those that it needs, and those that it may have.
ROPE_SCALINGS = {
    "linear": (["factor"], []),
    "llama3": (["factor", "low_freq_factor", "high_freq_factor", ORIGINAL_CONTEXT], []),
    "yarn": (["factor", ORIGINAL_CONTEXT], ["beta_fast", "beta_slow", "attention_factor"]),
}


@dataclass(kw_only=True)
class ModelConfig(Section):
    """The decoder's shape. The defaults are those of `model=tiny`."""

    _target_: str = choice("orthotrain.Decoder")  # a module class, called as cls(config, ops)
    block: str = choice("orthotrain.Block")  # the class of the decoder's layers
    layers: int = choice(4)
    heads: int = choice(4)  # query heads
    kv_heads: int | None = choice(None)  # key and value heads; `heads` when unset
    head_dim: int | None = choice(None)  # width / heads when unset
    width: int = choice(128)  # of the residual stream
    mlp_width: int = choice(352)  # of the MLP's hidden layer
    mlp_ratio: float | None = choice(None)  # sets mlp_width to this × width, up to a multiple of 8
    sequence_length: int = choice(64)  # tokens in a sample
    vocab_size: int | None = choice(None)  # the tokenizer's when unset
    dropout: float = choice(0.1)  # on the embeddings, and on each attention and MLP output
    # The dropout on attention probabilities; `dropout` when unset.
    attention_dropout: float | None = choice(None)
    # How many keys a query sees, its own included. A list repeats over the layers, and None is all.
    # The type is Any because Hydra's schemas have no union of a number and a list.
    window: Any = choice(None)
    activation: str = choice("swiglu")  # swiglu, geglu or relu2
    qkv_bias: bool = choice(False)  # a bias on the projection to q, k and v
    qk_norm: bool = choice(False)  # RMSNorm over each head of q and k, before RoPE
    attention_scale: float | None = choice(None)  # of the scores; 1 / sqrt(head_dim) when unset
    init_std: float = choice(0.02)  # of the normal distribution that every matrix is drawn from
    tie_embeddings: bool = choice(True)  # the output projection is the embedding matrix
    rope_theta: float = choice(10000.0)
    # A mapping as a Hugging Face config has it. Hydra can't override an optional dict, hence Any.
    rope_scaling: Any = choice(None)
    norm_eps: float = choice(1e-5)
    rms_final_norm: bool = choice(False)  # the last norm is RMSNorm, whatever the block's are
    logit_cap: float | None = choice(None)  # the logits become cap · tanh(logits / cap)
    z_loss: float = choice(0.0)  # the weight of logsumexp(logits)² in the training loss
    options: dict[str, Any] = choice(factory=dict)  # for a `_target_` or a `block` of your own

    def __post_init__(self) -> None:
        for name in "_target_", "block":
            vars(self)[name] = import_path(f"model.{name}", getattr(self, name))
        require_declared_types("model.", self)
        require(isinstance(self.options, Mapping), "model.options", self.options, "a mapping")
        for name in "mlp_ratio", "attention_scale", "init_std":
            value = getattr(self, name)
            require(value is None or 0 < value <= 1e4, f"model.{name}", value, "above 0, up to 1e4")
        if self.mlp_ratio:
            vars(self)["mlp_width"] = 8 * math.ceil(round(self.mlp_ratio * self.width, 6) / 8)
        sizes = "layers", "heads", "kv_heads", "head_dim", "width", "mlp_width", "sequence_length"
        require_at_least(1, "model", self, *sizes, "vocab_size", "rope_theta")
        require_at_most(MOST_LAYERS, "model", self, "layers")
        require_at_most(2**31 - 1, "model", self, *sizes, "vocab_size")
        require_at_least(0, "model", self, "norm_eps", "z_loss")
        cap = self.logit_cap
        require(cap is None or 0 < cap < math.inf, "model.logit_cap", cap, "above 0, or null")
        known = self.activation in ("swiglu", "geglu", "relu2")
        require(known, "model.activation", self.activation, "swiglu, geglu or relu2")
        self._check_window()
        if self.rope_scaling is not None:
            vars(self)["rope_scaling"] = _checked_rope_scaling(self.rope_scaling)
            require(self.rope_theta > 1, "model.rope_theta", self.rope_theta, "above 1, to scale")
        for name in "dropout", "attention_dropout":
            p = getattr(self, name)
            require(p is None or 0 <= p <= 1, f"model.{name}", p, "between 0 and 1")
        divides = self.heads % self.key_value_heads == 0
        require(divides, "model.kv_heads", self.kv_heads, f"a divisor of model.heads={self.heads}")
        if self.head_dim is None:
            splits = self.width % (2 * self.heads) == 0
            expected = f"a multiple of 2 × model.heads={self.heads}, since RoPE rotates pairs"
            require(splits, "model.width", self.width, expected)
        require(self.head_size % 2 == 0, "model.head_dim", self.head_dim, "even, for RoPE")

    def _check_window(self) -> None:
        if is_list := isinstance(self.window, list | tuple):
            vars(self)["window"] = list(self.window)
        sizes = self.window if is_list else [self.window]
        fits = all(size is None or (type(size) is int and size >= 1) for size in sizes)
        require(
            fits, "model.window", self.window, "null, a whole number from 1, or a list of those"
        )
        expected = f"a list of 1 to model.layers={self.layers} windows"
        require(1 <= len(sizes) <= self.layers, "model.window", self.window, expected)

    @property
    def windows(self) -> list[int | None]:
        """The window of each layer."""
        sizes = self.window if isinstance(self.window, list) else [self.window]
        return [sizes[layer % len(sizes)] for layer in range(self.layers)]

    def window_of(self, layer: int) -> int | None:
        """The window of the layer with this index, or None if it hides no key of a sample."""
        sizes = self.window if isinstance(self.window, list) else [self.window]
        size = sizes[layer % self.layers % len(sizes)]
        return size if size is not None and size < self.sequence_length else None

    @property
    def own_classes(self) -> dict[str, str]:
        """The settings that name a class of the user's. With none, the model is our decoder."""
        paths = {name: getattr(self, name) for name in ("_target_", "block")}
        return {f"model.{k}": path for k, path in paths.items() if path != getattr(ModelConfig, k)}

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def attention_p(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout


def _checked_rope_scaling(scaling: Any) -> dict[str, Any]:
    example = "null, or a mapping such as {rope_type:linear,factor:4}"
    require(isinstance(scaling, Mapping), "model.rope_scaling", scaling, example)
    values = dict(scaling)
    kind = values.pop("rope_type", values.pop("type", None))  # older configs call it `type`
    known = isinstance(kind, str) and kind in ROPE_SCALINGS
    require(known, "model.rope_scaling.rope_type", kind, "linear, llama3 or yarn")
    needed, optional = ROPE_SCALINGS[kind]
    for name in {**dict.fromkeys(needed), **values}:
        key = f"model.rope_scaling.{name}"
        value: Any = values.get(name)
        takes = f"left out, since {kind} takes only {', '.join(needed + optional)}"
        require(name in needed + optional, key, value, takes)
        require(type(value) in (int, float) and 0 < value < math.inf, key, value, "above 0")
    if kind == "llama3":
        low, high = values["low_freq_factor"], values["high_freq_factor"]
        require(high > low, "model.rope_scaling.high_freq_factor", high, "above low_freq_factor")
    return {"rope_type": kind} | values
