import dataclasses
from unittest import mock

import pytest
import torch
import transformers

from orthotrain import ModelConfig, UsageError, bind, build_model, load_tokenizer
from orthotrain_transformers.huggingface.export import export_model
from tests.data.families import AWKWARD, save_tokenizer
from tests.huggingface.llamas import TOKENS, our_logits, stirred, their_logits

SMALL = ModelConfig(layers=2, width=32, mlp_width=48, vocab_size=640, rope_theta=300, norm_eps=0.01)


def export(out, tokenizer="bytes", **changes):
    config = dataclasses.replace(SMALL, **changes)
    model = stirred(build_model(config, bind(model=config)))
    export_model(config, model.state_dict(), load_tokenizer(tokenizer), out)
    return model


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"qk_norm": True},
        {"kv_heads": 1, "head_dim": 12, "tie_embeddings": False},
        {"qk_norm": True, "heads": 6, "kv_heads": 2, "head_dim": 4, "tie_embeddings": False},
        {"window": 5, "activation": "geglu", "z_loss": 0.1},
        {"window": [5, None]},
        {"window": [None, 7], "qkv_bias": True, "head_dim": 12},
        {"window": 5, "qk_norm": True},
        {
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4,
                "original_max_position_embeddings": 16,
            }
        },
    ],
    ids=lambda changes: ",".join(changes) or "plain",
)
def test_transformers_gives_the_same_logits_and_so_does_importing_again(tmp_path, changes):
    expected = export(tmp_path / "new" / "out", **changes)(TOKENS).detach()
    for logits in their_logits, our_logits:
        torch.testing.assert_close(logits(tmp_path / "new" / "out"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"activation": "relu2"},
        {"logit_cap": 30},
        {"window": [4, 8]},
        {"qkv_bias": True, "qk_norm": True},
    ],
    ids=",".join,
)
def test_a_model_that_transformers_has_no_twin_for_is_refused_by_name(tmp_path, changes):
    with pytest.raises(UsageError, match=f"can't be exported.*model.{next(iter(changes))}"):
        export(tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


def test_an_export_as_qwen2_keeps_its_tokenizer_under_trust_remote_code_too(tmp_path):
    export(tmp_path, qkv_bias=True)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)
    assert theirs(text := AWKWARD + "e\u0301").input_ids == list(text.encode())


def test_an_export_as_qwen2_is_refused_if_its_tokenizer_would_be_replaced(tmp_path):
    qwens = transformers.Qwen2Tokenizer.from_pretrained
    with (
        mock.patch.object(transformers.AutoTokenizer, "from_pretrained", qwens),
        pytest.raises(UsageError, match="replaces the run's tokenizer with Qwen's"),
    ):
        export(tmp_path / "out", qkv_bias=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "changes", [{}, {"qk_norm": True}, {"window": 5}, {"qkv_bias": True}], ids=",".join
)
@pytest.mark.parametrize("family", ["bytes", "prefix_space", "llama2"])
def test_transformers_gives_the_same_tokens(tmp_path, family, changes):
    name = family if family == "bytes" else save_tokenizer(family, tmp_path)
    export(tmp_path / "out", name, **changes)
    ours, theirs = (
        load_tokenizer(name),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    ids = ours.encode_prompt(AWKWARD)
    assert theirs(AWKWARD).input_ids == ids
    assert theirs.decode(ids) == ours.decode(ids)
    assert len(theirs) == ours.vocab_size
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert config.eos_token_id == theirs.eos_token_id == ours.end


def test_nothing_that_exists_is_overwritten(tmp_path):
    export(tmp_path)
    saved = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert len(saved) == 4
    for taken in tmp_path, tmp_path / "config.json":
        with pytest.raises(UsageError, match="already exists"):
            export(taken, layers=1)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == saved


def test_a_full_disk_leaves_no_half_export(tmp_path):
    full = OSError(28, "No space left on device")
    with (
        mock.patch("orthotrain_transformers.huggingface.export.save_tensors", side_effect=full),
        pytest.raises(UsageError, match=r"out can't be written.*No space"),
    ):
        export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_model_with_no_twin_in_transformers_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"model\.width=32 to be a multiple of model\.heads=3"):
        export(tmp_path, heads=3, head_dim=8)
    with pytest.raises(UsageError, match=r"model\._target_=mine\.Model can't be exported"):
        export_model(ModelConfig(_target_="mine.Model"), {}, load_tokenizer("bytes"), tmp_path)


def test_a_tokenizer_whose_class_came_from_another_model_s_config_keeps_its_meaning(tmp_path):
    side_files = {"tokenizer_config.json": {}, "config.json": {"model_type": "gpt2"}}
    folder = save_tokenizer("llama3", tmp_path / "gpt2", side_files).parent
    export(tmp_path / "out", folder)
    source, out = map(transformers.AutoTokenizer.from_pretrained, (folder, tmp_path / "out"))
    assert out(AWKWARD).input_ids == source(AWKWARD).input_ids
    assert out.special_tokens_map == source.special_tokens_map


def test_a_dtype_that_cannot_be_given_is_refused(tmp_path):
    weights, tokenizer = export(tmp_path / "a").state_dict(), load_tokenizer("bytes")
    with pytest.raises(UsageError, match="--dtype source needs a run that started from"):
        export_model(SMALL, weights, tokenizer, tmp_path / "b", dtype="source")
    weights["norm.weight"][0] = 1e5
    with pytest.raises(UsageError, match=r"model\.norm\.weight is too large for torch\.float16"):
        export_model(SMALL, weights, tokenizer, tmp_path / "b", dtype="fp16")
