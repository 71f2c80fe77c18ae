"""The settings that a study across widths needs."""

import pytest
import torch
import transformers

import orthotrain
from orthotrain import Config, ModelConfig, Session, UsageError
from tests.training.runs import SHAPE, exit_status, train


def model_of(**settings):
    config = Config(model=ModelConfig(**SHAPE, vocab_size=256, **settings))
    return Session(config).model.eval()


def test_the_initial_scale_scales_every_matrix():
    plain, wide = (model_of(tie_embeddings=False, **x) for x in ({}, {"init_std": 0.08}))
    assert plain.embedding.std().item() == pytest.approx(0.02, rel=0.05)
    for ours, theirs in zip(wide.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours, theirs * (4 if theirs.ndim == 2 else 1))


def test_the_attention_scale_is_that_of_the_scores():
    plain, scaled = model_of(init_std=0.3), model_of(init_std=0.3, attention_scale=2 / 8**0.5)
    tokens = torch.arange(16)[None]
    assert not torch.allclose(scaled(tokens), plain(tokens), atol=1e-2)
    for block in plain.blocks:
        block.attention.qkv.data[:16] *= 2
    torch.testing.assert_close(scaled(tokens), plain(tokens))


@pytest.mark.parametrize("option", ["model.qkv_bias=true", "model.qk_norm=true"])
def test_an_export_keeps_the_attention_scale(option, tmp_path):
    settings = "model.attention_scale=2", "model.init_std=0.2", "optimizer.lr=0.02", option
    run, tokens = train(tmp_path / "run", *settings, "trainer.steps=2"), torch.arange(16)[None]
    assert exit_status("export", run, tmp_path / "out") == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits
    torch.testing.assert_close(theirs, orthotrain.load_model(run)(tokens), atol=1e-4, rtol=0)


def test_the_mlp_can_follow_the_width():
    assert [ModelConfig(width=x, mlp_ratio=8 / 3).mlp_width for x in (96, 128)] == [256, 344]
    assert orthotrain.load_config("model.width=64", "model.mlp_ratio=2.75").model.mlp_width == 176
    with pytest.raises(UsageError, match="can't be given too"):
        orthotrain.load_config("model.mlp_ratio=4", "model.mlp_width=100")
    for name in "mlp_ratio", "init_std", "attention_scale":
        with pytest.raises(UsageError, match="above 0"):
            ModelConfig(**{name: 0})
