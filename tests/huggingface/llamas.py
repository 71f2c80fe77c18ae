"""Tiny models made by Transformers itself, and our logits for the same weights."""

import json

import torch
import transformers

from orthotrain import ModelConfig, bind, build_model
from orthotrain_transformers.huggingface.pretrained import Pretrained
from tests.data.families import save_tokenizer

TOKENS = torch.randint(256, (2, 37), generator=torch.Generator().manual_seed(0))


def save_llama(folder, *, family="llama", dtype=torch.float32, shard="1GB", **settings):
    """No two norms are alike, so that a weight in the wrong place shows in the logits."""
    shape = {
        "vocab_size": 640,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rms_norm_eps": 1e-3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    }
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    model = stirred(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer("gpt2", folder)
    return folder


def stirred(model):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data.normal_(float(weight.ndim == 1), 0.2, generator=generator)
    return model.eval()


def edit_config(folder, **changes):
    """A value of None removes the key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))


@torch.no_grad()
def their_logits(source, tokens=TOKENS):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model(tokens).logits


@torch.no_grad()
def our_logits(source, tokens=TOKENS, attention="composed", device="cpu"):
    pretrained = Pretrained(source)
    config = pretrained.model_config(ModelConfig(dropout=0, sequence_length=tokens.shape[1]))
    model = build_model(config, bind({"attention": attention}, model=config, device=device))
    model.load_state_dict(pretrained.weights())
    return model(tokens.to(device)).cpu()
