import pytest
import torch

import orthotrain
from orthotrain.bench.llama import build_llama, llama_class, require_llama
from orthotrain.bench.settings import BenchConfig, BenchSettings
from orthotrain.bench.steps import StepResult, measure_step, step_contenders
from orthotrain.registry import default_registry


def test_scaling_keeps_the_tokens_of_a_step():
    model, trainer = (
        orthotrain.ModelConfig(sequence_length=1024),
        orthotrain.TrainerConfig(batch_size=4),
    )
    config = BenchConfig(model=model, trainer=trainer, bench=BenchSettings(suite="scaling"))
    contenders = list(step_contenders(config, default_registry()))
    shapes = [StepResult.of(*pair).shape.removesuffix("-p0.1") for pair in contenders[::3]]
    assert shapes == ["16x256", "8x512", "4x1024", "2x2048", "1x4096", "1x8192"]
    assert [one.ops["recompute"] for _, one in contenders] == ["off", "on", "selective"] * 6


def test_recompute_shows_in_activations_and_not_in_the_rest():
    model = orthotrain.ModelConfig(width=32, mlp_width=128, dropout=0)
    trainer = orthotrain.TrainerConfig(device="cpu")
    off, on = (
        measure_step(
            "ours", orthotrain.Config(model=model, trainer=trainer, ops={"recompute": x}), 0
        )
        for x in ("off", "on")
    )
    assert on.activation_bytes < 0.6 * off.activation_bytes
    parameters = 4 * (32 * (4 * 32 + 3 * 128 + 2)) + 257 * 32
    resident = 12 * parameters + 4 * 26  # AdamW also counts the steps of each of the 26 tensors
    assert {x.peak_memory_bytes - x.activation_bytes for x in (off, on)} == {resident}


@pytest.mark.parametrize("more", [{}, {"qk_norm": True, "head_dim": 16}])
def test_the_llama_has_our_shape_and_drops_out_its_branches(more):
    shape = orthotrain.ModelConfig(
        layers=1, width=32, kv_heads=2, vocab_size=50, dropout=0.5, attention_dropout=0, **more
    )
    llama, ours = (
        build_llama(llama_class("llama", shape), shape),
        orthotrain.Decoder(shape, orthotrain.bind()),
    )
    assert len({sum(p.numel() for p in model.parameters()) for model in (llama, ours)}) == 1
    tokens = torch.arange(8)[None]
    assert not torch.equal(llama(tokens).logits, llama(tokens).logits)
    assert torch.equal(llama.eval()(tokens).logits, llama(tokens).logits)


@pytest.mark.parametrize(
    ("model", "reason"),
    [({"z_loss": 1e-4}, "model.z_loss"), ({"block": "mine.Block"}, "model.block")],
)
def test_a_peer_that_would_do_other_work_is_skipped(model, reason):
    config = orthotrain.Config(model=orthotrain.ModelConfig(**model))
    with pytest.raises(orthotrain.Declined, match=reason):
        require_llama("llama", config, torch.device("cpu"))
