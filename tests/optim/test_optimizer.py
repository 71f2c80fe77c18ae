import copy

import pytest
import torch
from torch import nn

from orthotrain import Config, OptimizerConfig, bind
from orthotrain.optim import INITIAL_LOSS_SCALE, learning_rate
from orthotrain.training.step import TrainStep


def step_for(model, config, dtype):
    return TrainStep(model, bind(dtype=dtype), Config(optimizer=config))


def test_the_rate_rises_in_a_line_and_falls_in_a_cosine():
    config = OptimizerConfig(lr=1.0, warmup_steps=4, final_lr_fraction=0.1)
    rates = [learning_rate(config, step, 14) for step in (1, 2, 4, 9, 14)]
    assert rates == pytest.approx([0.25, 0.5, 1.0, 0.55, 0.1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_steps_equal_clipping_and_then_adamw(dtype):
    torch.manual_seed(0)
    ours, config = nn.Linear(5, 3), OptimizerConfig(lr=0.1, clip_norm=2.0)
    theirs, step = copy.deepcopy(ours), step_for(ours, config, dtype)
    groups = [{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.99), weight_decay=0.1)
    for size in 0.01, 10, 0.1:  # only the second is clipped
        x = torch.randn(4, 5)
        (size * ours(x).square().sum() * step.scaler.scale).backward()
        (size * theirs(x).square().sum()).backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 2.0)
        adamw.step()
        adamw.zero_grad()
        torch.testing.assert_close(step.apply_gradients(), norm)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_an_overflow_skips_the_step_and_halves_the_loss_scale():
    model = nn.Linear(2, 2)
    before, step = copy.deepcopy(model), step_for(model, OptimizerConfig(), torch.float16)
    (model(torch.ones(2)).sum() * torch.inf).backward()
    assert not step.apply_gradients().isfinite()
    assert step.scaler.scale == INITIAL_LOSS_SCALE / 2
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
