"""How Transformers spells our decoder: as Llama, or as Qwen3 when it has QK-norm."""

import dataclasses
from typing import Any

from orthotrain.config import ModelConfig
from orthotrain.errors import UsageError

# Ours → theirs.
_SIZES = {
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
}
# The one value that we implement, which is also the value when a key is left out.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_ABSENT = "quantization_config", "auto_map", "rope_interleaved"


def weight_layout(model: ModelConfig) -> dict[str, dict[str, tuple[int, ...]]]:
    """For each of our weights, the names and shapes of theirs whose rows it stacks."""
    width, hidden, dim = model.width, model.mlp_width, model.head_size
    q, kv = model.heads * dim, model.key_value_heads * dim
    block: dict[str, dict[str, tuple[int, ...]]] = {
        "attention_norm.weight": {"input_layernorm": (width,)},
        "attention.qkv": {
            "self_attn.q_proj": (q, width),
            "self_attn.k_proj": (kv, width),
            "self_attn.v_proj": (kv, width),
        },
        "attention.out": {"self_attn.o_proj": (width, q)},
        "mlp_norm.weight": {"post_attention_layernorm": (width,)},
        "gate_up": {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width)},
        "down": {"mlp.down_proj": (width, hidden)},
    }
    if model.qk_norm:
        block |= {f"attention.{x}_norm": {f"self_attn.{x}_norm": (dim,)} for x in "qk"}

    table = (model.vocab_size or 0, width)
    layout: dict[str, dict[str, tuple[int, ...]]] = {
        "embedding": {"model.embed_tokens.weight": table},
        "norm.weight": {"model.norm.weight": (width,)},
    }
    if not model.tie_embeddings:
        layout["head"] = {"lm_head.weight": table}
    for layer in range(model.layers):
        for ours, parts in block.items():
            theirs = {f"model.layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
            layout[f"blocks.{layer}.{ours}"] = theirs
    return layout


def to_transformers(model: ModelConfig) -> dict[str, Any]:
    """A config.json that Transformers 4 and 5 both read."""
    family = "Qwen3" if model.qk_norm else "Llama"
    if not model.qk_norm and model.width % model.heads:
        raise UsageError(
            f"Transformers' Llama needs model.width={model.width} to be a multiple of "
            f"model.heads={model.heads}, so this model can't be exported."
        )
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        **{theirs: getattr(model, ours) for ours, theirs in _SIZES.items()},
        "num_key_value_heads": model.key_value_heads,
        "head_dim": model.head_size,
        "max_position_embeddings": model.sequence_length,
        "tie_word_embeddings": model.tie_embeddings,
        "rms_norm_eps": float(model.norm_eps),
        "attention_dropout": float(model.attention_p),
        "rope_theta": float(model.rope_theta),
        "rope_parameters": {"rope_type": "default", "rope_theta": float(model.rope_theta)},
        **_FIXED,
    }


def from_transformers(theirs: dict[str, Any], base: ModelConfig, source: str) -> ModelConfig:
    """`base` in the shape that a config.json gives. Its sequence length and dropout stay."""
    if features := _unsupported(theirs):
        raise UsageError(
            f"{source} uses what orthotrain's decoder doesn't implement: {', '.join(features)}.\n"
            "Start from a plain Llama or Qwen3, such as HuggingFaceTB/SmolLM2-135M."
        )
    qwen = theirs["model_type"] == "qwen3"

    def read(key: str, value: Any, *kinds: type) -> Any:
        if type(value) not in kinds:
            raise UsageError(
                f"{source} has {key}={value} in config.json: expected {kinds[0].__name__}."
            )
        return value

    def optional(key: str, default: Any, *kinds: type) -> Any:
        return default if theirs.get(key) is None else read(key, theirs[key], *kinds)

    theta = _rope(theirs).get("rope_theta") or optional("rope_theta", 10000.0, float, int)
    return dataclasses.replace(
        base,
        **{ours: read(key, theirs.get(key), int) for ours, key in _SIZES.items()},
        kv_heads=optional("num_key_value_heads", None, int),
        head_dim=optional("head_dim", 128 if qwen else None, int),
        qk_norm=qwen,
        tie_embeddings=optional("tie_word_embeddings", False, bool),
        norm_eps=float(optional("rms_norm_eps", 1e-6, float, int)),
        rope_theta=float(read("rope_theta", theta, float, int)),
    )


def _rope_key(theirs: dict[str, Any]) -> str:
    """Transformers 4 has `rope_scaling` beside `rope_theta`, and 5 has both in one."""
    return "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"


def _rope(theirs: dict[str, Any]) -> dict[str, Any]:
    rope = theirs.get(_rope_key(theirs)) or {}
    return rope if isinstance(rope, dict) else {"rope_type": rope}


def _unsupported(theirs: dict[str, Any]) -> list[str]:
    """Each setting that would change the logits and that we would otherwise ignore."""
    if theirs.get("model_type") not in ("llama", "qwen3"):
        return [f"model_type={theirs.get('model_type')}"]
    found = [
        f"{key}={theirs[key]}" for key, ours in _FIXED.items() if theirs.get(key, ours) != ours
    ]
    found += [key for key in _ABSENT if theirs.get(key)]

    rope = _rope(theirs)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        found.append(f"RoPE scaling (rope_scaling or rope_parameters, with rope_type={kind})")
    for place in theirs, rope:
        if place.get("partial_rotary_factor") not in (None, 1):
            found.append(f"partial_rotary_factor={place['partial_rotary_factor']}")

    if theirs.get("sliding_window") and theirs.get("use_sliding_window", True):
        found.append(f"sliding_window={theirs['sliding_window']}")
    kinds = {str(kind) for kind in theirs.get("layer_types") or ()} - {"full_attention"}
    return found + [f"layer_types={kind}" for kind in sorted(kinds)]
