"""Where Transformers keeps each of our decoder's weights. All the families agree on it."""

from orthotrain.config import ModelConfig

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
