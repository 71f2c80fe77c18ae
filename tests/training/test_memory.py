import re

import pytest
import torch

from orthotrain import ModelConfig, bind, build_model
from tests.training.runs import SHAPE, result
from tests.training.scripted import train


@pytest.mark.parametrize(
    "shape", [{}, {"kv_heads": 1, "head_dim": 6, "qk_norm": True, "tie_embeddings": False}]
)
def test_the_count_of_parameters_is_the_models(shape):
    config = ModelConfig(**SHAPE, **shape, vocab_size=37)
    model = build_model(config, bind(model=config))
    assert model.parameter_count(config) == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.width=4000000", "model.width"),
        ("trainer.batch_size=4000000000", "trainer.batch_size=4000000000"),
        ("trainer.batch_size=1000000", "trainer.micro_batch_size"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_estimate(
    override, named, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("orthotrain.training.memory.capacity", lambda device: 2**30)
    train(tmp_path, override, status=2)
    printed = capsys.readouterr().err
    assert re.search(r"needs an estimated [\d,.]+ GiB .* has 1.0 GiB", printed)
    assert named in printed


def test_the_remedies_that_a_refusal_names_work(tmp_path, monkeypatch):
    monkeypatch.setattr("orthotrain.training.memory.capacity", lambda device: 2 * 2**20)
    large = "trainer.batch_size=64", "trainer.steps=1", "model.layers=4"
    train(tmp_path / "refused", *large, status=2)
    train(tmp_path / "split", *large, "trainer.micro_batch_size=8")
    train(tmp_path / "recomputed", *large, "ops.recompute=on")
    selective = "trainer.micro_batch_size=16", "ops.recompute=selective"
    train(tmp_path / "selective", *large, *selective)


def test_the_estimate_grows_with_the_square_of_the_length_if_scores_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("orthotrain.training.memory.capacity", lambda device: 2**24)
    monkeypatch.setattr("orthotrain.training.memory.PROBE_LENGTH", 32)
    long = "model.sequence_length=1024", "trainer.batch_size=1", "trainer.steps=1"
    train(tmp_path / "refused", *long, "ops.attention=composed", status=2)
    train(tmp_path / "tiled", *long, "ops.attention=flash")


def test_running_out_names_the_switches_that_help(saboteur, tmp_path, capsys):
    train(tmp_path, "ops.rmsnorm=greedy", "trainer.preflight=false", status=1)
    printed = capsys.readouterr().err
    for help in "3.00 GiB", "trainer.micro_batch_size", "ops.recompute=on", "trainer.strategy=fsdp":
        assert help in printed
    assert result(tmp_path)["status"] == "failed"


@pytest.mark.gpu
def test_a_gpu_that_runs_out_names_them_too(tmp_path, capsys):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
    try:
        train(tmp_path, "trainer.device=cuda", "trainer.batch_size=200000", status=1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "trainer.micro_batch_size" in capsys.readouterr().err
