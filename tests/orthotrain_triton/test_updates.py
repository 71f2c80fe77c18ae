"""The optimizers' kernels under the gates, and the 16-bit weights that they write."""

import pytest
import torch

from orthotrain import Config, ModelConfig, OptimizerConfig, TrainerConfig, bind, build_model
from orthotrain.batch import Batch
from orthotrain.training.step import TrainStep
from tests.orthotrain_triton.test_gates import gate, pytestmark  # noqa: F401

MUON = "wide", "tall", "square", "one-row", "skipped", "large-gradients", "wide.layouts-[23]"


@pytest.mark.parametrize(
    ("op", "precision", "case"),
    [
        ("adamw", "fp32", "[!l]*[!e]"),  # all the small cases, and every manner of calling
        ("adamw", "fp32", "late-step"),
        ("adamw", "fp16", "o*[e3]"),
        ("adamw", "fp16", "skipped"),
        ("adamw", "fp16", "loss-scale"),
        *(("muon", "fp16", case) for case in MUON),
        *(("muon", "fp32", case) for case in ("one-past-a-tile", "other-*", "*t-gradients")),
    ],
)
def test_values(gate, op, precision, case):  # noqa: F811
    gate(op, precision, case)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_steps_with_the_kernels_copies_equal_steps_that_cast(name, registry, device):
    shape = ModelConfig(layers=1, width=16, heads=1, mlp_width=16, vocab_size=16, sequence_length=4)
    kernels = dict.fromkeys(["qkv_rope", "linear", "mlp", "loss", "adamw", "muon"], "fused")
    choices = {op.name: op.baseline for op in registry.ops.values() if op.name != "swiglu"}
    choices = {op: one for op, one in choices.items() if op != "rope"} | kernels
    ops = bind(choices, model=shape, device=device, dtype=torch.float16, registry=registry)
    optimizer = OptimizerConfig(name=name, lr=0.1, warmup_steps=0)
    config = Config(model=shape, optimizer=optimizer, trainer=TrainerConfig(cuda_graphs=False))
    ids = torch.randint(16, (2, 2, 4), generator=torch.Generator().manual_seed(0))

    def trained(*, hooked):
        model = build_model(shape, ops)
        if hooked:  # which turns the copies off
            model.register_forward_hook(lambda *_: None)
        step = TrainStep(model, ops, config, registry=registry)
        step.scaler.scale.fill_(64)
        losses = [step(number, Batch(*ids))[1][0].item() for number in (1, 2, 3)]
        return losses, model.state_dict(), len(step._copies.by_name)

    (losses, weights, copies), cast = trained(hooked=False), trained(hooked=True)
    assert (copies, cast[2]) == (5, 0)
    assert len(set(losses)) == 3
    torch.testing.assert_close((losses, weights), cast[:2], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["wide", "tall", "other-settings"])
def test_muons_iterations_in_pairs(gate, case, monkeypatch):  # noqa: F811
    monkeypatch.setattr("orthotrain_triton.muon.LEAST_PAIRED_SIDE", 1)
    gate("muon", "fp32", case)
