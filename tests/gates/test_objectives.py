"""`objective.name` under the gates, and models that ask little of orthotrain."""

import copy
import dataclasses
import random
import shlex

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div, logsigmoid

import orthotrain
from orthotrain import GateConfig, Objective, ObjectiveConfig, run_gates
from orthotrain.cli import main
from tests.gates.faulty import recomputing
from tests.gates.support import BASELINES, on_cpu, registry_with


class Smoothed(Objective):
    def __init__(self, reduction="sum"):
        self.reduction = reduction

    def loss(self, model, batch, key):
        logits = model(batch.tokens, key=key, **batch.keywords()).float().flatten(0, 1)
        targets = batch.targets.flatten()
        return cross_entropy(logits, targets, label_smoothing=0.1, reduction=self.reduction)


class CountsTheLongest(Smoothed):
    def count(self, batch):
        return (batch.targets != -100).sum(1).max() * len(batch)


class Preference(Objective):
    """As DPO: a pair in each sample, a frozen copy, and a loss that turns on one sum a sample."""

    def __init__(self, beta=0.1):
        self.beta = beta

    def setup(self, model, ops):
        self.start = copy.deepcopy(model)

    def prepare(self, batch, step):
        return batch.replace(rejected=batch.tokens[:, torch.randperm(batch.tokens.shape[1])])

    def loss(self, model, batch, key):
        def score(one, tokens, key):
            logits = one(tokens, key=key, **batch.keywords()).float()
            return -cross_entropy(logits.mT, tokens.roll(-1, 1), reduction="none").sum(1)

        chosen, rejected = (
            score(model, x, key) - score(self.start, x, None)
            for x in (batch.tokens, batch.rejected)
        )
        return -logsigmoid(self.beta * (chosen - rejected)).sum()

    def count(self, batch):
        return len(batch)


class Distilled(Objective):
    """Its teacher is drawn as it is built, and has the real vocabulary."""

    def __init__(self):
        self.teacher = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100))

    def loss(self, model, batch, key):
        taught = self.teacher(batch.tokens).softmax(-1)
        logits = model(batch.tokens, key=key, **batch.keywords())
        return kl_div(logits.log_softmax(-1), taught, reduction="sum")


class WarmsUp(Smoothed):
    def prepare(self, batch, step):
        return batch.map(lambda x: x[:, :16]) if step == 1 else batch


class Masked(Smoothed):
    causal = False


def gate(name, options=None, ops=None, *, config=None, **settings):
    config = config or on_cpu(BASELINES | (ops or {}), model={"vocab_size": 100})
    objective = ObjectiveConfig(name=f"{__name__}.{name}", options=options or {})
    return run_gates(dataclasses.replace(config, objective=objective), GateConfig(**settings))


def passed(report):
    assert not report.failed, report.explain()
    return {key for x in report.results if x.status == "passed" for key in x.check.settings}


@pytest.mark.parametrize("name", ["Smoothed", "Preference", "Distilled", "WarmsUp"])
def test_a_sound_objective_passes_under_the_switches(name):
    ops = {"recompute": "on", "attention": "flash"}
    report = gate(name, ops=ops, layer="orthogonality", level="brief")
    assert passed(report) >= {"trainer.micro_batch_size", "ops.recompute", "model.dropout"}
    assert gate(name, layer="invariants", case="counts-add-up").passed == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_preference_loss_passes_in_every_precision(seed):
    config = on_cpu(BASELINES | {"attention": "auto"}, seed=seed, precision="auto")
    assert passed(gate("Preference", config=config, layer="orthogonality", level="brief"))


def test_fp16s_loss_scale_suits_a_loss_whose_gradients_swing_from_step_to_step():
    config = on_cpu(BASELINES, seed=1, precision="fp16")
    one = {"layer": "orthogonality", "vary": False, "vary_dropout": False}
    assert passed(gate("Preference", {"beta": 1.0}, config=config, **one))


def test_a_mean_fails_and_its_command_shows_it_again(tmp_path):
    report = gate("Smoothed", {"reduction": "mean"}, layer="orthogonality", level="brief")
    culprit = {"objective.name": f"{__name__}.Smoothed", "trainer.micro_batch_size": 1}
    assert report.culprits == [culprit]
    with pytest.raises(SystemExit, match="1"):
        main([*shlex.split(report.findings[0].command)[1:], f"hydra.run.dir={tmp_path}"])


def test_two_processes_tell_a_sum_from_a_mean():
    config = on_cpu(BASELINES, processes=2)
    one = {"config": config, "layer": "orthogonality", "vary": False, "vary_dropout": False}
    assert passed(gate("Preference", **one)) >= {"trainer.processes"}
    (culprit,) = gate("Smoothed", {"reduction": "mean"}, **one).culprits
    assert culprit["trainer.processes"] == 2


def test_a_count_that_depends_on_the_split_fails():
    report = gate("CountsTheLongest", layer="invariants", case="counts-add-up")
    assert report.culprits == [{"objective.name": f"{__name__}.CountsTheLongest"}]


def test_a_kernels_small_fault_shows_under_an_objective():
    def off(gate, up):
        return nn.functional.silu(gate) * up * (1.001 if recomputing() else 1)

    registry = registry_with(orthotrain.Implementation("swiglu", "mine", off))
    config = on_cpu({"swiglu": "mine", "recompute": "on"})
    config = dataclasses.replace(config, objective=ObjectiveConfig(name=f"{__name__}.Preference"))
    report = run_gates(config, GateConfig(layer="orthogonality", vary=False), registry=registry)
    assert report.culprits == [{"ops.swiglu": "mine", "ops.recompute": "on"}]


def test_an_objective_may_let_the_model_see_ahead():
    model = {"block": "tests.gates.test_causality.Leaky", "options": {"leak": "next"}}
    causality = {"config": on_cpu(model=model), "layer": "invariants", "case": "causality"}
    assert gate("Smoothed", **causality).failed
    with pytest.raises(orthotrain.Declined, match="causal = False"):
        gate("Masked", **causality)


class Bigram(nn.Module):
    def __init__(self, config, ops):
        super().__init__()
        self.table = nn.Embedding(config.vocab_size, config.vocab_size)

    def forward(self, tokens):
        return self.table(tokens)


def test_a_model_that_gives_only_logits():
    config = on_cpu(model={"_target_": f"{__name__}.Bigram"})
    assert "trainer.micro_batch_size" in passed(
        run_gates(config, GateConfig(layer="orthogonality"))
    )
    assert run_gates(config, GateConfig(layer="invariants")).passed >= 3


class Jittered(orthotrain.Block):
    def forward(self, branch, *args):
        if self.training and self.config.options["from"] == "python":
            branch = branch * (1 + random.random())
        elif self.training:
            branch = branch * torch.from_numpy(1 + np.random.rand(*branch.shape)).to(branch)
        return super().forward(branch, *args)


@pytest.mark.parametrize("source", ["python", "numpy"])
def test_a_block_that_draws_on_the_host_is_gated_under_one_seed(source):
    model = {"block": f"{__name__}.Jittered", "options": {"from": source}}
    config = on_cpu(BASELINES | {"recompute": "on"}, model=model)
    assert passed(run_gates(config, GateConfig(layer="invariants")))
    report = run_gates(config, GateConfig(layer="orthogonality", vary_dropout=False))
    assert "ops.recompute" in passed(report)
    assert "Python's or NumPy's generator" in report.explain()
    (split,) = (x for x in report.results if "trainer.micro_batch_size" in x.check.settings)
    assert split.status == "skipped"
