"""How a Llama, a Mistral or a Qwen spells our decoder: in its config.json, and in its weights."""

import dataclasses
from typing import Any

from orthotrain import ROPE_SCALINGS, ModelConfig, UsageError

ORIGINAL_CONTEXT = "original_max_position_embeddings"

# Each `model_type`, with what Transformers takes a key to be when a config.json leaves it out.
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,  # a Mistral in which only some layers have the window
    "qwen2": _QWEN,  # with a bias on q, k and v
    "qwen3": _QWEN | {"head_dim": 128},  # with QK-norm
}

# Each `ModelConfig` field, with its key in config.json.
_SIZES = {
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
}
_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu_pytorch_tanh"}
_FULL, _SLIDING = "full_attention", "sliding_attention"
# What we don't implement, so each must be false or left out.
_UNSUPPORTED_FLAGS = (
    "attention_bias",
    "mlp_bias",
    "quantization_config",
    "rope_interleaved",
)


def to_transformers(model: ModelConfig) -> dict[str, Any]:
    """A config.json that Transformers 4 and 5 both read."""
    family = _family(model)
    config = {
        "architectures": architectures(family),
        "model_type": family,
        **{theirs: getattr(model, ours) for ours, theirs in _SIZES.items()},
        "num_key_value_heads": model.key_value_heads,
        "head_dim": model.head_size,
        "max_position_embeddings": model.sequence_length,
        "tie_word_embeddings": model.tie_embeddings,
        "rms_norm_eps": float(model.norm_eps),
        "attention_dropout": float(model.attention_p),
        "hidden_act": _ACTIVATIONS[model.activation],
        "attention_bias": False,
        "mlp_bias": False,
        **rope_settings(model),
    }
    if window := next(filter(None, model.windows), None):
        config["sliding_window"] = window
        if family != "mistral":
            config["use_sliding_window"] = True
            config["layer_types"] = [_SLIDING if size else _FULL for size in model.windows]
    return config


def architectures(family: str) -> list[str]:
    return [f"{family.capitalize()}ForCausalLM"]


def rope_settings(model: ModelConfig) -> dict[str, Any]:
    """Transformers 4 has `rope_scaling` beside `rope_theta`, and 5 has both in one."""
    theta, scaling = {"rope_theta": float(model.rope_theta)}, model.rope_scaling
    both = {"rope_parameters": (scaling or {"rope_type": "default"}) | theta}
    return theta | both | ({"rope_scaling": scaling} if scaling else {})


def _family(model: ModelConfig) -> str:
    """The `model_type` that computes what this decoder does."""
    windows = set(model.windows)
    if model.qk_norm or model.qkv_bias:
        family = "qwen3" if model.qk_norm else "qwen2"
    else:
        family = "llama" if windows == {None} else "ministral" if None in windows else "mistral"
    if family == "llama" and model.width % model.heads:
        raise UsageError(
            f"Transformers' Llama needs model.width={model.width} to be a multiple of "
            f"model.heads={model.heads}, so this model can't be exported."
        )
    obstacles = {
        f"model.activation={model.activation}": model.activation not in _ACTIVATIONS,
        f"model.logit_cap={model.logit_cap}": model.logit_cap is not None,
        "both model.qk_norm and model.qkv_bias": model.qk_norm and model.qkv_bias,
        f"windows of several sizes (model.window={model.window})": len(windows - {None}) > 1,
    }
    if found := [name for name, applies in obstacles.items() if applies]:
        raise UsageError(
            f"This model can't be exported, since Transformers has no Llama, Mistral or Qwen with "
            f"{' or with '.join(found)}.\northotrain.load_model opens the run itself."
        )
    return family


def with_defaults(theirs: dict[str, Any]) -> dict[str, Any]:
    """A config.json, with its family's defaults for the keys that it leaves out."""
    return FAMILIES.get(str(theirs.get("model_type")), {}) | theirs


def from_transformers(theirs: dict[str, Any], base: ModelConfig, source: str) -> ModelConfig:
    """`base` in the shape that a config.json gives. Its sequence length and dropout stay."""
    theirs = with_defaults(theirs)

    def read(key: str, value: Any, *kinds: type) -> Any:
        if type(value) not in kinds:
            raise UsageError(f"{key}={value}, where {kinds[0].__name__} was expected.")
        return value

    def optional(key: str, default: Any, *kinds: type) -> Any:
        return default if theirs.get(key) is None else read(key, theirs[key], *kinds)

    try:
        theta = _rope(theirs).get("rope_theta") or optional("rope_theta", 10000.0, float, int)
        sizes = {ours: read(key, theirs.get(key), int) for ours, key in _SIZES.items()}
        read("max_position_embeddings", theirs["max_position_embeddings"], int)
        return dataclasses.replace(
            base,
            **sizes,
            kv_heads=optional("num_key_value_heads", None, int),
            head_dim=optional("head_dim", None, int),
            window=_windows(theirs, optional("max_window_layers", 0, int)),
            activation="swiglu" if theirs.get("hidden_act", "silu") == "silu" else "geglu",
            qkv_bias=theirs["model_type"] == "qwen2",
            qk_norm=theirs["model_type"] == "qwen3",
            tie_embeddings=optional("tie_word_embeddings", False, bool),
            norm_eps=float(optional("rms_norm_eps", 1e-6, float, int)),
            rope_theta=float(read("rope_theta", theta, float, int)),
            rope_scaling=_rope_scaling(theirs),
            logit_cap=None,
        )
    except UsageError as error:
        raise UsageError(f"{source} has a config.json that can't be used: {error}") from error


def _windows(theirs: dict[str, Any], full_layers: int) -> int | list[int | None] | None:
    """`model.window`. Qwen needs `use_sliding_window`, and its first layers have no window."""
    size, layers = theirs.get("sliding_window"), theirs["num_hidden_layers"]
    is_qwen = theirs["model_type"].startswith("qwen")
    if not size or (is_qwen and not theirs["use_sliding_window"]):
        return None
    by_default = [_FULL if is_qwen and i < full_layers else _SLIDING for i in range(layers)]
    kinds = theirs.get("layer_types") or by_default
    if len(kinds) != layers:
        raise UsageError(f"layer_types has {len(kinds)} entries for {layers} layers.")
    sizes = [size if kind == _SLIDING else None for kind in kinds]
    return sizes if len(set(kinds)) > 1 else sizes[0]


def _rope(theirs: dict[str, Any]) -> dict[str, Any]:
    """RoPE's settings, in the spelling of Transformers 5."""
    given = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    rope = given if isinstance(given, dict) else {"rope_type": given}
    rope = {"rope_type": rope.get("type", "default")} | rope
    return {key: value for key, value in rope.items() if key != "type" and value is not None}


def _rope_scaling(theirs: dict[str, Any]) -> dict[str, Any] | None:
    rope = _rope(theirs)
    if (kind := rope["rope_type"]) == "default":
        return None
    rope.setdefault(ORIGINAL_CONTEXT, theirs["max_position_embeddings"])
    rope[ORIGINAL_CONTEXT] = theirs.get(ORIGINAL_CONTEXT) or rope[ORIGINAL_CONTEXT]
    needed, optional = ROPE_SCALINGS[kind]
    return {key: rope[key] for key in ("rope_type", *needed, *optional) if key in rope}


def unsupported(theirs: dict[str, Any]) -> bool:
    """Whether a setting would change the logits, and our decoder would ignore it."""
    family, rope = str(theirs.get("model_type")), _rope(theirs)
    # A Qwen2 has the same biases whatever `attention_bias` says.
    flags = [x for x in _UNSUPPORTED_FLAGS if (family, x) != ("qwen2", "attention_bias")]
    layers = theirs.get("layer_types") or []
    kinds = set(map(str, layers if isinstance(layers, list) else [layers]))
    has_window = theirs.get("sliding_window") and theirs.get("use_sliding_window", True)
    return bool(
        family not in FAMILIES
        or any(map(theirs.get, flags))
        or theirs.get("is_causal") is False
        or theirs.get("hidden_act", "silu") not in _ACTIVATIONS.values()
        or str(rope.get("rope_type")) not in ("default", *ROPE_SCALINGS)
        or rope.get("truncate") is False
        or (rope.get("mscale") and rope.get("mscale_all_dim"))
        or any(isinstance(value, dict) for value in rope.values())  # one for each kind of layer
        or any(x.get("partial_rotary_factor") not in (None, 1) for x in (theirs, rope))
        or kinds - {_FULL, _SLIDING}
        or (family == "llama" and (has_window or _SLIDING in kinds))
    )


Shapes = dict[str, tuple[int, ...]]


def weight_layout(model: ModelConfig) -> dict[str, Shapes]:
    """For each of our weights, the names and shapes of the Transformers weights stacked in it."""
    width, hidden, dim = model.width, model.mlp_width, model.head_size
    rows = {"q": model.heads * dim} | dict.fromkeys("kv", model.key_value_heads * dim)
    block: dict[str, Shapes] = {
        "attention_norm.weight": {"input_layernorm.weight": (width,)},
        "attention.qkv": {f"self_attn.{x}_proj.weight": (rows[x], width) for x in "qkv"},
        "attention.out": {"self_attn.o_proj.weight": (width, rows["q"])},
        "mlp_norm.weight": {"post_attention_layernorm.weight": (width,)},
        "gate_up": {f"mlp.{x}_proj.weight": (hidden, width) for x in ("gate", "up")},
        "down": {"mlp.down_proj.weight": (width, hidden)},
    }
    if model.qkv_bias:
        block["attention.qkv_bias"] = {f"self_attn.{x}_proj.bias": (rows[x],) for x in "qkv"}
    if model.qk_norm:
        block |= {f"attention.{x}_norm": {f"self_attn.{x}_norm.weight": (dim,)} for x in "qk"}

    table = (model.vocab_size or 0, width)
    layout: dict[str, Shapes] = {
        "embedding": {"model.embed_tokens.weight": table},
        "norm.weight": {"model.norm.weight": (width,)},
    }
    if not model.tie_embeddings:
        layout["head"] = {"lm_head.weight": table}
    for layer in range(model.layers):
        for ours, parts in block.items():
            theirs = {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
            layout[f"blocks.{layer}.{ours}"] = theirs
    return layout
