"""The update rules against PyTorch's, on the same gradients."""

import copy

import pytest
import torch
from torch import nn

from orthotrain import Config, OptimizerConfig, TrainerConfig, bind
from orthotrain.optim import INITIAL_LOSS_SCALE
from orthotrain.training.step import TrainStep


def step_for(model, dtype=torch.float32, ops=None, log_layers=False, **optimizer):
    trainer = TrainerConfig(log_layers=log_layers)
    config = Config(optimizer=OptimizerConfig(**optimizer), trainer=trainer)
    return TrainStep(model, bind(ops, dtype=dtype), config)


def applied(step):
    return step.apply_gradients(step.scaler.scale)["train/grad_norm"]


def layers():
    """A tall matrix and two wide ones of one shape, each with a bias."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 40), nn.Linear(40, 16), nn.Linear(40, 16))


def change_after_50_steps(ours, step, make_theirs):
    """How far the weights moved under our step, and under clipping and PyTorch's optimizers."""
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    matrices, vectors = ([x for x in theirs.parameters() if x.ndim == n] for n in (2, 1))
    optimizers = make_theirs(matrices, vectors)
    for number in range(50):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other) * (0.01 if number % 3 else 1)  # some are clipped
            mine.grad = other.grad * step.scaler.scale
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(applied(step), norm)
    return (
        [x.detach() - y for x, y in zip(model.parameters(), start.parameters(), strict=True)]
        for model in (ours, theirs)
    )


def assert_same_change(ours, theirs, tolerance):
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).norm() < tolerance * other.norm()


def their_adamw(matrices, vectors):
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    return [torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("implementation", ["composed", "torch"])
def test_adamw_agrees_with_pytorchs(dtype, implementation):
    model = layers()
    step = step_for(model, dtype, {"adamw": implementation}, lr=0.01)
    assert_same_change(*change_after_50_steps(model, step, their_adamw), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "original"}],
    ids=["default", "other"],
)
def test_muon_agrees_with_pytorchs_to_its_bf16_rounding(dtype, options):
    def theirs(matrices, vectors):
        given = {"adjust_lr_fn": "match_rms_adamw"} | options
        return [torch.optim.Muon(matrices, lr=0.01, **given), *their_adamw([], vectors)]

    model = layers()
    step = step_for(model, dtype, name="muon", lr=0.01, options=options)
    assert_same_change(*change_after_50_steps(model, step, theirs), 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_class_gets_its_options_and_groups_and_clipped_gradients(dtype):
    def theirs(matrices, vectors):
        groups = [
            {"params": matrices[:1], "lr": 0.03, "weight_decay": 0.1},
            {"params": matrices[1:], "weight_decay": 0.1},
            {"params": vectors[:2]},
            {"params": vectors[2:], "weight_decay": 0.5},
        ]
        return [torch.optim.SGD(groups, lr=0.01, momentum=0.7)]

    groups = [{"match": "0.weight", "lr_scale": 3}, {"match": "2.bias", "weight_decay": 0.5}]
    model, sgd = layers(), {"name": "torch.optim.SGD", "options": {"momentum": 0.7}}
    step = step_for(model, dtype, lr=0.01, groups=groups, **sgd)
    assert_same_change(*change_after_50_steps(model, step, theirs), 1e-4)


def test_adamws_groups_are_pytorchs():
    def theirs(matrices, vectors):
        groups = [
            {"params": matrices, "lr": 0.005, "weight_decay": 0.1},
            {"params": vectors[:2], "weight_decay": 0.3},
            {"params": vectors[2:], "weight_decay": 0},
        ]
        return [torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99))]

    groups = [
        {"match": "*.bias", "weight_decay": 0.3},
        {"match": "*.weight", "lr_scale": 0.5},
        {"match": "2.bias", "weight_decay": 0},
    ]
    model = layers()
    step = step_for(model, lr=0.01, groups=groups)
    assert_same_change(*change_after_50_steps(model, step, theirs), 1e-5)


@pytest.mark.parametrize("name", ["adamw", "muon", "torch.optim.Adam"])
def test_an_overflow_changes_nothing_but_the_loss_scale(name):
    model = layers()
    step = step_for(model, torch.float16, name=name)

    def everything_after(size):
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight) * size
        assert applied(step).isfinite() == (size == 1)
        return copy.deepcopy(model.state_dict() | step.optimizer.state_dict())

    torch.testing.assert_close(everything_after(1), everything_after(torch.inf), rtol=0, atol=0)
    assert step.scaler.scale == INITIAL_LOSS_SCALE / 2


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_parameter_without_a_gradient_sits_the_step_out(name):
    model = layers()
    before, step = copy.deepcopy(model), step_for(model, name=name)
    model[0](torch.ones(12)).sum().backward()
    applied(step)
    torch.testing.assert_close(model[1].state_dict(), before[1].state_dict(), rtol=0, atol=0)
    assert not torch.equal(model[0].weight, before[0].weight)
    assert (step.state()["step/0.bias"], step.state()["step/1.bias"]) == (1, 0)
