from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from orthotrain import (
    BUILT_IN_OPS,
    Listener,
    ModelConfig,
    Trainer,
    bind,
    build_model,
    flops_per_token,
)
from orthotrain.training.speed import peak_flops
from orthotrain.training.step import TrainStep
from tests.training.runs import SHAPE, small_config


@pytest.mark.parametrize("tied", [True, False])
def test_flops_are_those_that_pytorch_counts_less_the_masked_scores(tied):
    config = ModelConfig(**SHAPE, vocab_size=37, dropout=0, tie_embeddings=tied)
    baselines = {name: op.baseline for name, op in BUILT_IN_OPS.items()}  # PyTorch can count these
    model = build_model(config, bind(baselines, model=config))
    tokens = torch.zeros(1, 16, dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        model(tokens, tokens).backward()
    masked = 6 * config.layers * config.width * 16
    assert flops_per_token(model, config) == counter.get_total_flops() / 16 - masked


def test_flops_leave_out_the_scores_that_a_window_hides():
    full = ModelConfig(layers=2, vocab_size=37, sequence_length=1024)
    windowed = replace(full, window=[128, None])
    model = build_model(full, bind(model=full))
    hidden = int(torch.ones(1024, 1024).tril(-128).sum()) / 1024  # for a mean query
    saved = flops_per_token(model, full) - flops_per_token(model, windowed)
    assert saved == pytest.approx(12 * full.width * hidden, rel=0.002)


@pytest.mark.parametrize(
    ("card", "peak"),
    [
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA L4", 121e12),
        ("NVIDIA L40", 181e12),
        ("NVIDIA H100X", None),
    ],
)
def test_an_unknown_card_has_no_peak(card, peak, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: card)
    assert peak_flops(torch.device("cuda"), torch.bfloat16) == peak


def test_speed_leaves_out_warm_up_validation_and_saves(tmp_path, monkeypatch):
    """On a clock by which a step takes 1 s, and each of the other things 100 s."""
    clock, take_step = [], TrainStep.__call__

    def timed(self, step, *batch):
        clock.append(100 if step <= 3 else 1)
        return take_step(self, step, *batch)

    class Slow(Listener):
        def on_validation(self, run, _):
            clock.append(100)

        on_checkpoint = on_validation

    monkeypatch.setattr(TrainStep, "__call__", timed)
    monkeypatch.setattr("orthotrain.training.speed.perf_counter", lambda: sum(clock))
    monkeypatch.setattr("orthotrain.training.speed.peak_flops", lambda device, dtype: 1e9)
    config = small_config(steps=14, log_every=5, eval_every=6, checkpoint_every=8)
    result = Trainer(config, tmp_path, listeners=[Slow()]).fit()
    assert result.tokens_per_second == 4 * 16
    assert result.utilisation == pytest.approx(64 * 6 * (8448 + 512) / 1e9)
