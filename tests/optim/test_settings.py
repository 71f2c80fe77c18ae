"""Schedules, groups and options: each does what it says, or is refused."""

import re

import pytest
from torch import nn

from orthotrain import Config, OptimizerConfig, UsageError, bind
from orthotrain.optim import learning_rate
from orthotrain.training.step import TrainStep
from tests.optim.test_optimizer import layers, step_for

SGD, OWN = "torch.optim.SGD", "tests.optim.own"


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [0.25, 0.5, 1, 0.55, 0.1 + 0.45 * (1 - 0.809017), 0.1]),
        ({"schedule": "linear"}, [0.25, 0.5, 1, 0.55, 0.28, 0.1]),
        ({"schedule": "constant"}, [0.25, 0.5, 1, 1, 1, 1]),
        ({"schedule": "wsd"}, [0.25, 0.5, 1, 1, 0.7, 0.1]),
        ({"schedule": "wsd", "decay_fraction": 1}, [0.25, 0.5, 1, 0.55, 0.28, 0.1]),
        (
            {"schedule": f"{OWN}.halving"},
            [7 / 4, 3.5 / 2, 14 / 2**4, 14 / 2**9, 14 / 2**12, 14 / 2**14],
        ),
    ],
)
def test_the_rate_of_each_schedule(settings, rates):
    config = OptimizerConfig(lr=2.0, warmup_steps=4, **settings)
    got = [learning_rate(config, step, 14) / 2 for step in (1, 2, 4, 9, 12, 14)]
    assert got == pytest.approx(rates)


def test_a_users_schedule_gets_no_warm_up_that_it_did_not_ask_for():
    assert learning_rate(OptimizerConfig(lr=1, schedule=f"{OWN}:halving"), 1, 1000) == 500


def test_a_warm_up_longer_than_the_run_is_said(caplog):
    step_for(layers(), warmup_steps=150)
    assert not caplog.text
    step_for(layers(), warmup_steps=600)
    assert "warmup_steps=600 is longer than the run" in caplog.text
    assert "25% of optimizer.lr" in caplog.text


def group(match="*", **settings):
    return {"match": match, **settings}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "lion"}, "optimizer.name=lion is not installed. Choose from adamw, muon"),
        ({"name": "torch.optim.Lion"}, "can't be imported"),
        ({"name": "torch.nn.Linear"}, "not a subclass of torch.optim.Optimizer"),
        ({"name": "torch.optim.LBFGS"}, "needs a closure"),
        ({"name": "torch.optim.SparseAdam"}, "only sparse gradients"),
        ({"name": f"{OWN}.Unsaveable"}, "has a builtin_function_or_method at param_groups/0/"),
        ({"options": {"momentum": 0.9}}, "options.momentum is not an option of"),
        ({"options": {"betas": [0, 0]}}, "Use optimizer.beta1 and optimizer.beta2"),
        ({"name": "muon", "options": {"momentun": 0.9}}, "Its options are momentum, nesterov"),
        ({"name": "muon", "options": {"momentum": 1}}, "options.momentum=1 is not valid"),
        ({"name": "muon", "options": {"ns_steps": 2.5}}, "options.ns_steps=2.5 is not valid"),
        ({"name": "muon", "options": {"matrices": "*.bias"}}, "Muon would update nothing"),
        ({"name": "muon", "eps": 1, "groups": [group("*bias", frozen=True)]}, "eps=1.0 would be"),
        ({"name": SGD, "options": {"momentun": 0.9}}, "Its options are momentum"),
        ({"name": SGD, "options": {"lr": 0.9}}, "Use optimizer.lr"),
        ({"name": SGD, "options": {"momentum": -1}}, "Invalid momentum value"),
        ({"name": SGD, "beta1": 0.8}, "optimizer.beta1=0.8 would be ignored"),
        ({"name": "torch.optim.Adafactor", "eps": 1e-6}, "optimizer.eps=1e-06 would be ignored"),
        ({"name": "torch.optim.Adam", "beta2": 0.9, "options": {"betas": [0.0, 0.0]}}, "set too"),
        ({"name": "torch.optim.Rprop", "weight_decay": 0.2}, "has no weight_decay"),
        ({"name": "torch.optim.Rprop", "groups": [group(weight_decay=1)]}, "has no weight_decay"),
        ({"name": "torch.optim.Adam", "options": {"capturable": True}}, "can't take a step"),
        ({"schedule": "cosin"}, "it must be cosine, wsd, linear, constant, or the import path"),
        ({"schedule": "no.such"}, "optimizer.schedule=no.such can't be imported"),
        ({"schedule": "math.sqrt"}, "called as f(1, 150), gave no number: TypeError"),
        ({"schedule": f"{OWN}.negative"}, "called as f(150, 150), gave -1.0"),
        ({"schedule": "constant", "final_lr_fraction": 0.5}, "fraction=0.5 would be ignored"),
        ({"schedule": f"{OWN}.halving", "final_lr_fraction": 0}, "fraction=0.0 would be ignored"),
        ({"decay_fraction": 0.5}, "optimizer.decay_fraction=0.5 would be ignored"),
        ({"groups": [group("head", frozen=True)]}, "matches no parameter.\nThey are *.weight, *.b"),
        ({"groups": [group(lr=0.1)]}, "it must be a mapping with match, and lr_scale"),
        ({"groups": [group()]}, "it must be a mapping with match, and lr_scale"),
        ({"groups": [group(lr_scale=-1)]}, "optimizer.groups[0].lr_scale=-1 is not valid"),
        ({"groups": [group(frozen="no")]}, "optimizer.groups[0].frozen=no is not valid"),
        ({"groups": [group(frozen=True)]}, "Every parameter is frozen"),
        ({"groups": [group("0.*", frozen=True, lr_scale=2)]}, "lr_scale=2 would be ignored"),
        ({"groups": [group("0.*", lr_scale=2), group(lr_scale=3)]}, "put the wider group first"),
    ],
)
def test_what_would_be_ignored_or_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        step_for(layers(), **settings)


def test_a_class_takes_shared_keywords_from_the_settings_or_its_options():
    def first_group(**settings):
        (rule,) = step_for(layers(), name="torch.optim.Adam", **settings).optimizer.rules
        found = rule.optimizer.param_groups[0]
        return tuple(found["betas"]), found["eps"], found["weight_decay"]

    assert first_group(beta1=0.5, eps=0.1, weight_decay=0.3) == ((0.5, 0.99), 0.1, 0.3)
    options = {"betas": [0.1, 0.2], "eps": 0.4, "weight_decay": 0.0}
    assert first_group(options=options) == ((0.1, 0.2), 0.4, 0)


def test_muon_takes_the_layers_matrices_but_no_table_or_head():
    blocks = nn.ModuleList([nn.Linear(4, 4), nn.Embedding(9, 4), nn.Conv1d(4, 4, 3)])

    def matrices(**options):
        model = nn.ModuleDict({"blocks": blocks, "head": nn.Linear(4, 9)})
        state = step_for(model, name="muon", options=options).state()
        return [key.partition("/")[2] for key in state if key.startswith("momentum_buffer")]

    assert matrices() == ["blocks.0.weight"]
    assert matrices(matrices="head.*") == ["head.weight"]


def test_a_tied_parameter_is_matched_by_either_name():
    model = nn.ModuleDict({"table": nn.Embedding(9, 4), "head": nn.Linear(4, 9)})
    model.head.weight = model.table.weight
    TrainStep(
        model, bind(), Config(optimizer=OptimizerConfig(groups=[group("head.w*", frozen=True)]))
    )
    assert (model.table.weight.requires_grad, model.head.bias.requires_grad) == (False, True)
