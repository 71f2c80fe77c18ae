"""Each architecture goes in and comes out, on 37 tokens: past its window and its first context."""

import json

import pytest
import torch

from orthotrain import ModelConfig
from orthotrain_transformers.huggingface.export import export_model
from orthotrain_transformers.huggingface.pretrained import Pretrained
from tests.huggingface.llamas import edit_config, our_logits, save_llama, their_logits

CONTEXT = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.2, "high_freq_factor": 2.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 9}
# For each, the settings that it is saved with, and the edits that its config.json then gets.
MODELS = {
    "llama 2": ({"num_key_value_heads": 4}, {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "llama 3.2": ({"tie_word_embeddings": True}, {"rope_scaling": LLAMA3 | CONTEXT}),
    "mistral": ({"family": "mistral", "sliding_window": 9}, {}),
    "mistral, no window": ({"family": "mistral", "sliding_window": None}, {}),
    "qwen2, window off": ({"family": "qwen2"}, {"sliding_window": 9, "layer_types": None}),
    "qwen2, stated bias": ({"family": "qwen2"}, {"attention_bias": True}),
    "qwen2, later layers": (
        {"family": "qwen2"},
        WINDOWED | {"max_window_layers": 1, "layer_types": None},
    ),
    "qwen2.5, yarn": (
        {"family": "qwen2", "max_position_embeddings": 16},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 1, "beta_slow": 0.1}},
    ),
    "qwen3": ({"family": "qwen3"}, {}),
    "qwen3, layer types": (
        {"family": "qwen3"},
        WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_transformers_logits_under_each_attention_and_once_exported(name, tmp_path):
    saved, edits = MODELS[name]
    source = save_llama(tmp_path / "source", **saved)
    edit_config(source, **edits)
    expected = their_logits(source)
    for attention in "composed", "flash", "sdpa", "auto":
        got = our_logits(source, attention=attention)
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)

    model, out = Pretrained(source), tmp_path / "out"
    shape = model.model_config(ModelConfig(sequence_length=37))
    export_model(shape, model.weights(), model.tokenizer(), out, source=model.model_files())
    torch.testing.assert_close(their_logits(out), expected, atol=1e-5, rtol=0)
    before, after = (json.loads((x / "config.json").read_text()) for x in (source, out))
    assert after["architectures"] == before["architectures"]


def test_a_mistral_that_states_no_window_has_the_usual_one(tmp_path):
    edit_config(save_llama(tmp_path, family="mistral"), sliding_window=None)
    assert Pretrained(tmp_path).model_config(ModelConfig()).window == 4096
