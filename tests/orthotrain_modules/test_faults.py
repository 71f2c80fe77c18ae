"""Real and planted faults, and what the report says of each."""

import dataclasses
import os
import re

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from orthotrain import Subject, Switch, gate_model
from tests.orthotrain_modules import models, planted
from tests.orthotrain_modules.models import seeded


def test_a_backward_that_is_one_percent_off_is_placed_in_its_module():
    report = gate_model(seeded(models.tied), switches=["checkpoint", planted.fused(1.01)])
    assert report.culprits == [{"fused": True}]
    at = report.findings[0].departure
    assert (at.module, at.direction, at.shape) == ("blocks.1.mlp.1", "backward", (4, 12, 128))
    assert f"shape (4, 12, 128), worst at index {at.index}" in report.explain()
    assert re.search(
        r"whole gradient is off by 0\.\d+%, and grad .* by 1%", report.findings[0].size
    )
    assert report.advice == "The largest combination that passed: checkpoint=on"


def test_the_worst_index_is_where_the_fault_is():
    def spoil(model):
        bump = torch.zeros(8, 32)
        bump[5, 7] = 0.01
        model[3].register_forward_hook(lambda module, args, y: y + bump)

    (finding,) = gate_model(seeded(models.mlp), switches=[Switch("bump", model=spoil)]).findings
    at = finding.departure
    assert (at.module, at.direction, at.shape, at.index) == ("3", "forward", (8, 32), (5, 7))


def test_a_checkpoint_that_loses_the_generators_state():
    switches = [Switch("mine", model=planted.lose_the_generator)]
    (finding,) = gate_model(seeded(models.tied, layers=1), switches=switches).findings
    assert (finding.culprit, finding.departure.direction) == ({"mine": True}, "recomputed forward")
    assert "preserve_rng_state" in finding.cause
    assert not gate_model(seeded(models.tied, layers=1, p=0.0), switches=switches).failed


def test_reentrant_checkpoints_over_frozen_inputs():
    subject = seeded(models.tied, layers=1)
    subject.model.embedding.requires_grad_(False)
    subject.model.positions.requires_grad_(False)
    (finding,) = gate_model(subject, switches=["checkpoint"]).findings
    assert finding.culprit == {"checkpoint": "reentrant"}
    assert "frozen" in finding.cause


def test_a_fault_that_needs_three_switches_is_found_beside_another():
    switches = [*planted.NEEDS_THREE, "checkpoint", planted.fused(1.01)]
    report = gate_model(seeded(models.tied, layers=1, p=0.0), switches=switches, max_combinations=0)
    three = [{"kernel": True, "flag": True, "checkpoint": mode} for mode in ("on", "reentrant")]
    assert report.culprits == [{"fused": True}, *three]


def test_compile_with_dropout_and_a_memory_budget():
    """PyTorch's own fault: backward draws the masks anew."""
    report = gate_model(seeded(models.mlp), switches=["compile", planted.memory_budget(0.0)])
    assert (report.culprits, report.passed) == ([{"compile": True, "budget": 0.0}], 3)
    assert "weaker check" in report.explain()
    assert "activation_memory_budget" in report.findings[0].cause


def test_batch_norm_under_micro_batches():
    subject = seeded(models.resnet, norm=nn.BatchNorm2d)
    (finding,) = gate_model(subject, switches=["micro_batches"]).findings
    assert (finding.culprit, finding.departure.module) == ({"micro_batches": True}, "2.first_norm")
    assert finding.cause.startswith("BatchNorm (2.first_norm)")


def test_a_mean_of_means_fails_and_a_sum_with_its_count_passes():
    def summed(model, batch):
        logits, labels = model(batch[0]).flatten(0, 1), batch[1].flatten()
        return cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum()

    subject = seeded(models.tied, layers=1)
    subject.batch[1][0, 2:] = -100
    (finding,) = gate_model(subject, switches=["micro_batches"]).findings
    assert "(sum, count)" in finding.cause
    assert gate_model(subject, loss=summed, switches=["micro_batches"]).passed == 2


def test_two_ranks_equal_one_process_but_for_batch_norm():
    assert gate_model(seeded(models.mlp), only={"ddp": True}).passed == 1
    subject = seeded(models.resnet, norm=nn.BatchNorm2d)
    assert "SyncBatchNorm" in gate_model(subject, switches=["ddp"]).findings[0].cause


@pytest.mark.parametrize("kind", [dict, dataclasses.make_dataclass("Output", ["logits", "extra"])])
def test_an_output_that_the_loss_ignores_is_compared_too(kind):
    class Two(nn.Linear):
        gain = 1.0

        def forward(self, x):
            self.logits = super().forward(x)
            return kind(logits=self.logits, extra=self.logits * self.gain)

    def loss(model, x):
        model(x)
        return model.logits.square().mean()

    switch = Switch("gain", model=lambda model: setattr(model, "gain", 1.001))
    report = gate_model(Two(4, 3), torch.randn(5, 4), loss, switches=[switch])
    assert report.findings[0].example.worst.what == "output.extra"


def test_noisy_weights_show_what_zeros_hide():
    subject = seeded(models.tied, layers=1)
    nn.init.zeros_(subject.model.blocks[0].mlp[2].weight)  # as LoRA starts
    (finding,) = gate_model(subject, switches=[planted.fused(1.01)]).findings
    assert "noisy weights" in finding.example.detail


def test_autocast_gets_no_allowance_for_rounding_a_constant():
    class Turned(nn.Linear):
        def forward(self, x):
            angles = torch.arange(900.0, 900 + len(x))[:, None] @ torch.linspace(0.5, 1, 4)[None]
            return super().forward(x) * angles.cos()

    subject = seeded(lambda: Subject(Turned(4, 4), torch.randn(32, 4), models.mean_square))
    (finding,) = gate_model(subject, only={"autocast": "bf16"}).findings
    assert "angle" in finding.cause


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_five_percent_shows_in_bf16_with_dropout_on(direction):
    switches = [planted.attention_off_by(0.05, direction)]
    only = {"autocast": "bf16", "faulty": True}
    report = gate_model(seeded(models.tied), switches=switches, only=only)
    assert (report.passed, report.failed) == (0, 1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda model: setattr(model.blocks[0], "p", 0.0),
            "2 dropout masks, where the reference draws 3",
        ),
        (lambda model: setattr(model.blocks[0].dropout, "p", 0.2), "p=0.2 where the reference"),
    ],
)
def test_a_switch_that_changes_the_dropout(change, reason):
    (finding,) = gate_model(
        seeded(models.tied, layers=1), switches=[Switch("x", model=change)]
    ).findings
    assert reason in finding.example.detail


class OwnDropout(nn.Module):
    def __init__(self, drop, in_eval=1.0):
        super().__init__()
        self.drop, self.in_eval = drop, in_eval

    def forward(self, x):
        return self.drop(x) if self.training else x * self.in_eval


def with_dropout(*arguments):
    switch = Switch("own", model=lambda model: model.__setitem__(2, OwnDropout(*arguments)))
    return gate_model(seeded(models.mlp), switches=[switch])


@pytest.mark.parametrize(
    ("drop", "is_sound"),
    [
        (lambda x: x * (torch.rand_like(x) > 0.1) / 0.9, True),
        (lambda x: x * (torch.rand_like(x) < 0.9) / 0.9, True),
        (lambda x: x.masked_fill(torch.empty_like(x).bernoulli_(0.1).bool(), 0) / 0.9, True),
        (lambda x: x * torch.bernoulli(torch.full_like(x, 0.9)) / 0.9, True),
        (lambda x: x * (torch.rand_like(x) > 0.1), False),
        (lambda x: x * (torch.rand_like(x) < 0.1) / 0.9, False),
        (lambda x: x * torch.bernoulli(torch.full_like(x, 0.1)) / 0.9, False),
        (lambda x: x * torch.bernoulli(torch.full_like(x, 0.7)) / 0.9, False),
    ],
)
def test_dropout_that_is_written_by_hand_is_read_too(drop, is_sound):
    report = with_dropout(drop)
    assert (report.passed, report.failed, report.notes) == (1 + is_sound, not is_sound, [])


def in_chunks(p, gain=1.0):
    return lambda x: gain * torch.cat([nn.functional.dropout(y, p) for y in x.chunk(2, -1)], -1)


@pytest.mark.parametrize(
    ("arguments", "failure"),
    [
        ((in_chunks(0.1),), None),
        ((in_chunks(0.1), 1.001), "eval mode"),
        ((in_chunks(0.1, gain=1.5),), "its mean over seeds"),
        ((in_chunks(0.4),), "its spread over seeds"),
    ],
)
def test_where_masks_cannot_be_matched_the_forward_pass_is_still_compared(arguments, failure):
    report = with_dropout(*arguments)
    assert "weaker check" in report.explain()
    assert "notes" in repr(report)
    assert failure in report.findings[0].example.detail if failure else report.passed == 2


def test_a_switch_that_rewrites_the_batch_is_not_its_own_reference():
    def no_dropout(model):
        model[2] = OwnDropout(lambda x: x / 0.9)

    switch = Switch("both", model=no_dropout, batch=lambda batch: batch)
    assert gate_model(seeded(models.mlp), switches=[switch]).culprits == [{"both": True}]


def test_a_step_that_runs_forward_twice_under_other_masks():
    def cached(inner, model, batch, loss):
        with torch.no_grad():
            first = loss(model, batch)
        return inner(model, batch, lambda *args: (x := loss(*args)) - x.detach() + first)

    (finding,) = gate_model(seeded(models.mlp), switches=[Switch("x", step=cached)]).findings
    assert "other dropout masks" in finding.cause


def test_a_replacement_that_trains_what_was_frozen():
    subject = seeded(models.mlp)
    subject.model[0].requires_grad_(False)
    switch = Switch("x", model=lambda model: seeded(models.mlp).model)
    assert "0.weight is frozen" in gate_model(subject, switches=[switch]).explain()


@pytest.mark.parametrize(("gain", "culprits"), [(1.0, []), (1.01, [{"model": "as given"}])])
def test_the_models_own_hand_written_backward(gain, culprits):
    """The target is detached, which is no slope of the loss, and no fault either."""
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 8), planted.HandWrittenGelu(gain)))

    def loss(model, x):
        return (model(x) - model(x.flip(0)).detach()).square().mean()

    report = gate_model(model, seeded(lambda: torch.randn(6, 4)), loss, layer="invariants")
    assert (report.culprits, len(report.results)) == (culprits, 2)


def test_the_models_own_checkpoint_that_loses_the_generator():
    subject = seeded(models.tied, layers=1, width=8)
    planted.lose_the_generator(subject.model)
    (finding,) = gate_model(subject, switches=["micro_batches"]).findings
    assert finding.culprit == {"model": "as given"}
    assert "preserve_rng_state" in finding.cause


def test_a_users_switch_that_raises_only_beside_a_built_in_one_fails():
    def fp32_only(model):
        def insist(module, args):
            assert args[0].dtype == torch.float32, "fp32 only"

        model[3].register_forward_pre_hook(insist)

    report = gate_model(seeded(models.mlp), switches=["autocast", Switch("x", model=fp32_only)])
    assert report.culprits == [{"autocast": dtype, "x": True} for dtype in ("bf16", "fp16")]


def test_an_isolated_switch_may_patch_for_good_or_crash():
    def patch(model):
        nn.ReLU.forward = lambda self, x: x.relu() * 1.01

    switches = [
        Switch("x", "patches", model=patch, isolated=True),
        Switch("x", "dies", model=lambda model: os._exit(7), isolated=True),
    ]
    subject = dataclasses.replace(seeded(models.mlp), switches=switches)
    dies, patches = gate_model(subject).findings
    assert dies.example.detail == "its process died with status 7"
    assert (patches.culprit, patches.departure.module) == ({"x": "patches"}, "1")
    assert nn.ReLU()(torch.ones(())) == 1
