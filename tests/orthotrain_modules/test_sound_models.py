"""No false alarm on a sound model, and no pass that checked nothing."""

import dataclasses
from collections import namedtuple

import pytest
import torch
from torch import nn

from orthotrain import Subject, Switch, UsageError, gate_model
from tests.orthotrain_modules import models, planted
from tests.orthotrain_modules.models import SOUND, seeded

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]


def passed(report):
    assert not report.failed, report.explain()
    combinations = (x for x in report.results if x.check.layer == "orthogonality")
    return [result.check.settings for result in combinations if result.status == "passed"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", SOUND)
def test_the_default_switches_pass(name, seed):
    report = gate_model(seeded(SOUND[name], seed), seed=seed)
    assert {"micro_batches": True} in passed(report)
    assert not report.notes
    if name != "lstm":  # which has no blocks, and which some processors can't run in 16 bits
        assert any(x.keys() >= {"checkpoint", "autocast", "micro_batches"} for x in passed(report))


def test_a_relu_on_its_tie_may_flip_either_way():
    """The switch moves each value by a rounding, and so opens a ReLU that was shut."""
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)))
    x = seeded(lambda: torch.randn(3, 4))
    model[0].bias.data[0] -= model[0](x)[0, 0].item() + 1e-8

    def nudge(model):
        model[0].register_forward_hook(lambda module, args, y: y + 6e-8)

    assert -6e-8 < model[0](x)[0, 0] <= 0
    assert passed(gate_model(model, x, models.mean_square, switches=[Switch("x", model=nudge)]))


def test_masks_that_are_drawn_in_another_order_are_read_and_replayed():
    def skip_ahead(model):
        """The same maths under other masks, since they fill the memory in its own order."""
        model[2].register_forward_pre_hook(lambda module, args: args[0].T.contiguous().T)

    subject = seeded(models.mlp)
    report = gate_model(subject, switches=[Switch("transposed", model=skip_ahead)])
    assert (len(passed(report)), report.notes) == (1, [])
    assert report.results[-1].worst.bound < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_weights_of_another_dtype(dtype):
    subject = seeded(models.tied, layers=1)
    subject.model.to(dtype)
    assert len(passed(gate_model(subject, switches=["checkpoint", "micro_batches"]))) == 5
    assert gate_model(subject, switches=[planted.fused(1.2)]).failed


def test_a_switch_of_the_users_own_that_autocasts_gets_the_bound_of_its_type():
    amp = Switch("amp", context=lambda: torch.autocast("cpu", torch.bfloat16))
    inside = Switch("inside", model=lambda m: setattr(m, "forward", amp.context()(m.forward)))
    assert len(passed(gate_model(seeded(models.tied, layers=1), switches=[amp, inside]))) == 3


def test_weights_that_the_loss_holds_get_no_gradient():
    subject, criterion = seeded(models.mlp), nn.Linear(5, 1)
    assert passed(gate_model(subject, loss=lambda m, x: criterion(m(x[0])).mean(), only={}))
    assert criterion.weight.grad is None


def test_a_switch_that_rewrites_the_batch_or_wraps_the_model():
    switches = [
        Switch("reversed", batch=lambda batch: tuple(x.flip(0) for x in batch)),
        Switch("wrapped", model=nn.Sequential),
    ]
    assert len(passed(gate_model(seeded(models.tied, layers=1), switches=switches))) == 3
    shuffled = Switch("labels", batch=lambda batch: (batch[0], batch[1].flip(0)))
    assert gate_model(seeded(models.tied, layers=1), switches=[shuffled]).culprits == [
        {"labels": True}
    ]


def test_a_batch_that_needs_its_switchs_own_change_to_the_model():
    switch = Switch(
        "doubled",
        batch=lambda batch: (2 * batch[0], batch[1]),
        model=lambda model: model.register_forward_pre_hook(lambda _, args: args[0] / 2),
    )
    assert passed(gate_model(seeded(models.mlp), switches=[switch]))


def test_the_weaker_check_under_autocast_sees_the_weights_that_it_moves():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.1), nn.Linear(32, 4))

    def in_chunks(model):
        model[1].forward = lambda x, drop=model[1].forward: torch.cat(
            [*map(drop, x.chunk(2, 1))], 1
        )

    subject = Subject(model, torch.randn(8, 16), models.mean_square, [Switch("x", model=in_chunks)])
    report = gate_model(subject, only={"autocast": "fp16", "x": True})
    assert passed(report)
    assert "weaker" in report.notes[0]


def test_a_replacement_that_was_built_beforehand():
    subject, other = seeded(models.mlp), seeded(models.mlp).model
    switches = [Switch("other", model=lambda model: other)]
    assert passed(gate_model(subject, switches=switches))
    assert all(weight.grad is None for weight in other.parameters())
    other[0].bias.data += 0.01
    assert gate_model(subject, switches=switches).failed


def test_a_model_that_keeps_a_result_of_its_last_pass():
    subject = seeded(models.mlp)
    subject.model.auxiliary = [subject.model(subject.batch[0])]
    assert passed(gate_model(subject, switches=["checkpoint"]))


def test_blocks_that_take_keywords():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.arange(5) > torch.tensor([[4], [2], [3]])  # an odd number of samples
    batch = namedtuple("Inputs", "x padding")(
        seeded(lambda: torch.randn(3, 5, 8, requires_grad=True)), padding
    )

    def loss(model, batch):
        return model(batch.x, src_key_padding_mask=batch.padding)[..., 0].square().mean()

    switches = ["checkpoint", "micro_batches"]
    report = gate_model(nn.TransformerEncoder(layer, 2), batch, loss, switches=switches)
    assert len(passed(report)) == 5


def test_noise_and_sparse_gradients():
    class Noisy(nn.Embedding):
        def forward(self, tokens):
            x = super().forward(tokens)
            return x + torch.randn_like(x)

    subject = Subject(Noisy(9, 4, sparse=True), torch.arange(6), models.mean_square)
    assert passed(gate_model(subject, switches=["micro_batches"]))


def test_further_batches_are_tried():
    def wrong_for_one(model):
        model.register_forward_hook(lambda module, args, y: y * (1.01 if len(y) == 1 else 1))

    subject = dataclasses.replace(seeded(models.mlp), switches=[Switch("x", model=wrong_for_one)])
    assert passed(gate_model(subject))
    more = {"one sample": tuple(x[:1] for x in subject.batch)}
    (finding,) = gate_model(dataclasses.replace(subject, more_batches=more)).findings
    assert "(one sample)" in finding.example.detail


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_fused_attention_gives_up_its_masks(backend, dtype):
    subject = seeded(models.tied, width=128, p=0.2, length=150)
    subject = Subject(subject.model.cuda(), tuple(x.cuda() for x in subject.batch), subject.loss)
    only = {"autocast": dtype, "sdpa": backend}
    report = gate_model(subject, only=only)
    assert (passed(report), report.notes) == ([only], [])
    for direction in "forward", "backward":
        switches = [planted.attention_off_by(0.05, direction)]
        report = gate_model(subject, switches=switches, only=only | {"faulty": True})
        assert (report.passed, report.failed, report.notes) == (0, 1, [])


def test_a_model_that_16_bits_throw_far_off_is_skipped_and_still_checked_in_fp32():
    torch.manual_seed(21)
    layers = (x for _ in range(12) for x in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()))
    model = nn.Sequential(*layers, nn.Linear(32, 1))
    subject = Subject(model, torch.randn(2, 32), lambda model, x: model(x).float().pow(4).mean())
    with pytest.raises(UsageError, match="a fault couldn't be seen"):
        gate_model(subject, only="autocast=bf16", seed=21)
    assert gate_model(subject, only="checkpoint=on", seed=21).failed  # its buffers move twice


class FirstToken(nn.Module):
    """Attention from the first token. Its keys' bias has no gradient but for rounding."""

    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(8, 8) for _ in "qkv")

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*(f(x) for f in self.maps))[:, :, 0]


@pytest.mark.parametrize("seed", range(3))
def test_fused_attention_may_read_its_rounded_output_in_backward(seed):
    torch.manual_seed(seed)
    model, batch = FirstToken(), 1 + 0.1 * torch.randn(2, 1, 256, 8)
    report = gate_model(model, batch, models.mean_square, only="autocast=bf16")
    assert (report.passed, report.failed) == (1, 0), report.explain()
