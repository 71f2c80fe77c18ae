import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from orthotrain import Config, DataConfig, ModelConfig, Session, UsageError
from orthotrain_transformers.huggingface.pretrained import Pretrained, open_pretrained
from tests.data.corpora import all_ids, load, write
from tests.data.families import AWKWARD, PROSE, trained
from tests.huggingface.llamas import edit_config, our_logits, save_llama, their_logits

ATTENTIONS = "composed", "flash", "sdpa"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def llama(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my llama")


def assert_same_logits(folder, **options):
    torch.testing.assert_close(
        our_logits(folder, **options), their_logits(folder), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_logits_match_transformers(original, attention, device):
    assert_same_logits(original, attention=attention, device=device)


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        {"dtype": torch.bfloat16, "shard": "30KB"},
    ],
    ids=["tied", "bf16 shards"],
)
def test_other_layouts_match_too(tmp_path, settings):
    assert_same_logits(save_llama(tmp_path, **settings))
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == ("shard" in settings)


def test_the_spelling_of_transformers_4_gives_the_same_model(llama):
    expected = their_logits(llama)
    edit_config(llama, rope_parameters=None, rope_theta=500, mlp_bias=None, pretraining_tp=1)
    torch.testing.assert_close(our_logits(llama), expected, atol=1e-4, rtol=0)


def test_it_brings_its_shape_and_tokenizer_and_leaves_the_training_settings(llama):
    pretrained = Pretrained(llama)
    config = pretrained.model_config(ModelConfig(sequence_length=99, dropout=0.3, qk_norm=True))
    assert (config.width, config.vocab_size, config.qk_norm) == (32, 640, False)
    assert (config.sequence_length, config.dropout) == (99, 0.3)
    assert pretrained.tokenizer().encode(AWKWARD) == trained("gpt2").encode(AWKWARD).ids

    (llama / "tokenizer.json").rename(llama / "tokenizer.model")
    with pytest.raises(UsageError, match=r"has no tokenizer\.json"):
        pretrained.tokenizer()
    (llama / "tokenizer.model").unlink()
    assert pretrained.tokenizer() is None


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "gpt2"},
        {"hidden_act": "gelu"},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 0.5}},
        {
            "rope_parameters": {
                "rope_type": "longrope",
                "short_factor": [1] * 8,
                "long_factor": [2] * 8,
            }
        },
        {"partial_rotary_factor": 0.5},
        {"sliding_window": 16},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"is_causal": False},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_feature_that_the_decoder_lacks_is_left_to_transformers(llama, changes):
    edit_config(llama, **changes)
    assert open_pretrained(str(llama)).as_trained()._target_.endswith(".CausalLM")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        ("quantization_config", {"quant_method": "gptq"}),
        ("auto_map", {"AutoModel": "mine.Model"}),
        ("layer_types", 3),
        ("max_position_embeddings", "long"),
        ("hidden_size", None),
        ("num_hidden_layers", "two"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_used_is_refused_by_name(llama, key, value):
    edit_config(llama, **{key: value})
    with pytest.raises(UsageError, match=f"my llama.*({key}|not iterable)"):
        open_pretrained(str(llama))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2."),
        ({"num_hidden_layers": 1}, "doesn't account for, such as model.layers.1."),
        ({"intermediate_size": 64}, r"gate_proj.weight as \(48, 32\).*calls for \(64, 32\)"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(llama, changes, cause):
    edit_config(llama, **changes)
    with pytest.raises(UsageError, match=cause):
        Pretrained(llama).weights()


def test_what_old_checkpoints_store_twice_is_accepted(llama):
    edit_config(llama, tie_word_embeddings=True)
    weights = load_file(llama / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    save_file(weights, llama / "new")
    (llama / "new").replace(llama / "model.safetensors")
    assert torch.equal(Pretrained(llama).weights()["embedding"], weights["lm_head.weight"])


@pytest.mark.parametrize("saved", ["the head alone", "no prefix", "a head that differs"])
def test_tied_weights_load_however_they_were_saved(llama, saved):
    edit_config(llama, tie_word_embeddings=True)
    weights = load_file(llama / "model.safetensors")
    if saved == "the head alone":
        del weights["model.embed_tokens.weight"]
    if saved == "no prefix":
        del weights["lm_head.weight"]
        weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
    save_file(weights, llama / "new", metadata={"format": "pt"})
    (llama / "new").replace(llama / "model.safetensors")
    assert_same_logits(llama)
    is_tied = Pretrained(llama).model_config(ModelConfig()).tie_embeddings
    assert is_tied == (saved != "a head that differs")


@pytest.mark.parametrize("content", ["{", '{"eos_token_id": "</s>"}', "[]"])
def test_a_bad_generation_config_is_refused_before_training(llama, content):
    write(llama / "generation_config.json", content)
    with pytest.raises(UsageError, match=r"generation_config\.json"):
        Session(Config(init_from=str(llama), data=DataConfig(path="unread.txt")))


def test_missing_and_damaged_files_are_named(llama):
    os.truncate(llama / "model.safetensors", 5000)
    with pytest.raises(UsageError, match=r"model\.safetensors is damaged"):
        Pretrained(llama).weights()
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    with pytest.raises(UsageError, match="never unpickles"):
        Pretrained(llama).weights()
    write(llama / "model.safetensors.index.json", '{"weight_map": {"a": "two.safetensors"}}')
    with pytest.raises(UsageError, match=r"lacks two\.safetensors"):
        Pretrained(llama).weights()
    with pytest.raises(UsageError, match=r"has no config\.json"):
        Pretrained(llama.parent)
    with pytest.raises(UsageError, match="elsewhere doesn't exist"):
        Pretrained(llama / "elsewhere")


@pytest.mark.network
def test_smollm2_has_the_tokens_and_logits_of_transformers(tmp_path):
    text = PROSE * 3 + AWKWARD
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text).input_ids
    assert all_ids(load(write(tmp_path / "a.txt", text), tokenizer=SMOLLM)) == ids

    tokens = torch.tensor([ids[:200]])
    expected = their_logits(SMOLLM, tokens)
    errors = {
        attention: (our_logits(SMOLLM, tokens, attention) - expected).abs().max().item()
        for attention in ATTENTIONS
    }
    print(f"largest logit {expected.abs().max():.1f}; largest errors {errors}")
    assert max(errors.values()) < 1e-3
