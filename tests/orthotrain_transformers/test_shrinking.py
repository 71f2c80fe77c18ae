"""A small model keeps the architecture of the config that it was made from."""

import json

import peft
import pytest
import torch
import transformers

from orthotrain_transformers import inputs, subjects
from orthotrain_transformers.shrinking import shrunken


@pytest.fixture
def small(tmp_path):
    def build(model_type, **fields):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | fields))
        model = subjects.named(str(tmp_path), seed=0).model
        assert model.num_parameters() < 1_000_000
        return model

    return build


def test_shared_layers_windows_caps_and_each_kind_of_attention_stay(small):
    model = small("gemma4_text", num_kv_shared_layers=12, final_logit_softcapping=30.0)
    config = model.config
    kinds = set(zip(config.layer_types, config.kv_sharing_modes, strict=True))
    assert len(kinds) == config.num_hidden_layers == 6
    assert len({layer.self_attn.head_dim for layer in model.model.layers}) == 2
    assert config.sliding_window < min(inputs.LENGTHS)
    assert 0 < config.final_logit_softcapping < 30


def test_dense_layers_experts_and_latent_attention_stay(small):
    dense, sparse = small("deepseek_v3").model.layers
    assert not hasattr(dense.mlp, "experts")
    config = sparse.mlp.config
    assert 1 < config.num_experts_per_tok < config.n_routed_experts
    assert config.n_shared_experts == 1
    assert 0 < config.kv_lora_rank < config.hidden_size


def test_a_block_that_layers_share_is_still_shared(small):
    layers = small("zamba").model.layers
    first, second = (x.shared_transf for x in layers if hasattr(x, "shared_transf"))
    assert first.self_attn.q_proj.weight is second.self_attn.q_proj.weight


@pytest.mark.parametrize(("key_heads", "kept"), [(32, 4), (8, 2), (1, 1)])
def test_heads_stay_grouped_as_they_were(small, key_heads, kept):
    config = small("llama", num_key_value_heads=key_heads).config
    assert (config.num_attention_heads, config.num_key_value_heads) == (4, kept)


def test_a_list_for_each_rope_frequency_shrinks_with_the_head(small):
    rope = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = small("phi3", rope_scaling=rope, max_position_embeddings=131072).config
    assert config.rope_parameters["long_factor"] == [2.0] * 8


def test_a_config_that_is_small_already_keeps_its_sizes(small):
    sizes = {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3}
    sizes |= {"intermediate_size": 40, "sliding_window": 4, "vocab_size": 50}
    assert sizes.items() <= small("mistral", **sizes).config.to_dict().items()


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_vl"])
def test_a_composite_keeps_its_own_class(small, model_type):
    assert type(small(model_type)).__name__.endswith("ForConditionalGeneration")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("bert", "BertForMaskedLM"),
        ("bert:causal", "BertLMHeadModel"),
        ("llama:classifier", "LlamaForSequenceClassification"),
    ],
)
def test_the_name_chooses_the_head(name, kind):
    assert type(subjects.named(name, seed=0).model) is getattr(transformers, kind)


@pytest.mark.parametrize(("same_inputs", "vocabulary"), [(False, 256), (True, 1000)])
def test_a_model_keeps_what_was_done_to_it(same_inputs, vocabulary):
    with torch.device("meta"):
        large = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000)).bfloat16()
        large = peft.get_peft_model(large, peft.LoraConfig(task_type="CAUSAL_LM"))
    large.gradient_checkpointing_enable()
    small = shrunken(large, same_inputs=same_inputs)
    assert (small.config.num_hidden_layers, small.config.vocab_size) == (2, vocabulary)
    assert (small.config._attn_implementation, small.is_gradient_checkpointing) == ("sdpa", True)
    for name, weight in small.named_parameters():
        old = large.get_parameter(name)
        assert (weight.dtype, weight.requires_grad) == (old.dtype, old.requires_grad)


@pytest.mark.parametrize(
    "name", ["focalnet:image", "swin:masked_image", "tipsv2_dpt:segmentation", "wav2vec2-bert:ctc"]
)
def test_stages_backbones_and_unset_vocabularies_shrink(name):
    subject = subjects.named(name, seed=0)
    assert subject.model(**subject.batch).loss.isfinite()


def test_a_decoder_is_not_started_with_the_padding_token(small):
    config = small("encoder-decoder").config
    assert config.decoder_start_token_id != config.pad_token_id


def test_the_seed_alone_decides_the_weights_and_the_batch():
    state = torch.get_rng_state()
    first, again, other = (subjects.named("llama", seed) for seed in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    for part in (lambda x: x.model.lm_head.weight, lambda x: x.batch["input_ids"]):
        assert torch.equal(part(first), part(again))
        assert not torch.equal(part(first), part(other))


def test_a_repositorys_own_code_is_never_run(small, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    model = small("llama", _attn_implementation="someone/kernel", **own)
    assert type(model) is transformers.LlamaForCausalLM
    assert model.config._attn_implementation == "eager"
    with pytest.raises(ValueError, match="never runs a repository's own code"):
        small("homemade", **own)
