"""Faults that show only in a model, and what the gates say of them."""

import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from orthotrain import GateConfig, Implementation, run_gates
from tests.gates import faulty, sound
from tests.gates.faulty import right
from tests.gates.support import BASELINES, conformance, failing, on_cpu, registry_with

FAULTY = "tests.gates.faulty"


def combinations(op, function, others=None, *extra, **gate):
    registry = registry_with(Implementation(op, "mine", function), *extra)
    config = on_cpu(BASELINES | {"recompute": "auto", op: "mine"} | (others or {}))
    return run_gates(config, GateConfig(layer="orthogonality", **gate), registry=registry)


def test_a_fault_under_recompute_is_blamed_on_the_pair():
    report = combinations("attention", faulty.other_backend_when_recomputed, vary_dropout=False)
    assert report.culprits == [
        {"ops.attention": "mine", "ops.recompute": mode} for mode in ("on", "selective")
    ]
    at = report.findings[0].departure
    assert (at.layer, at.op, at.direction) == (1, "attention", "recomputed forward")
    assert at.error > at.bound
    assert all("ops.recompute" in result.check.settings for result in failing(report))


def test_a_sound_call_on_a_parameter_is_not_blamed_for_a_later_one():
    def other_eps_when_recomputed(x, weight, bias=None, *, eps=1e-5):
        return right["rmsnorm"](x, weight, bias, eps=eps + 0.01 * faulty.recomputing())

    (finding,) = combinations(
        "rmsnorm", other_eps_when_recomputed, {"recompute": "on"}, vary=False, vary_dropout=False
    ).findings
    assert (finding.departure.layer, finding.departure.direction) == (1, "recomputed forward")


def test_a_fault_that_takes_three_settings_names_all_three():
    report = combinations(
        "attention", faulty.attention_mask_moves_when_recomputed, {"recompute": "on"}
    )
    assert report.culprits == [
        {"ops.attention": "mine", "ops.recompute": "on", "model.dropout": 0.1}
    ]


def test_a_mask_that_ignores_the_sample_index_shows_in_micro_batches():
    report = combinations(
        "attention", faulty.attention_mask_ignores_first_sample, {"recompute": "off"}
    )
    assert report.culprits == [
        {"ops.attention": "mine", "model.dropout": 0.1, "trainer.micro_batch_size": 1}
    ]


def test_a_faulty_recompute_is_traced_to_the_call_that_it_changes():
    def moves_on(block, *args):
        def rerun(branch, stream, cos, sin, key, *rest):
            step = key.step + faulty.recomputing()
            return block(branch, stream, cos, sin, dataclasses.replace(key, step=step), *rest)

        return checkpoint(rerun, *args, use_reentrant=False)

    (finding,) = combinations("recompute", moves_on).findings
    assert finding.culprit == {"ops.recompute": "mine", "model.dropout": 0.1}
    at = finding.departure
    assert (at.layer, at.op, at.direction) == (1, "dropout", "recomputed forward")


def test_a_faulty_part_is_not_hidden_by_a_fusion():
    fused = Implementation("add_norm", "whole", sound.add_norm)
    mine = Implementation("rmsnorm", "mine", faulty.weight_gradient_slightly_off)
    gate = GateConfig(layer="orthogonality", vary_dropout=False)
    for name in "mine", "auto":
        config = on_cpu(BASELINES | {"dropout": "auto", "add_norm": "auto", "rmsnorm": name})
        report = run_gates(config, gate, registry=registry_with(fused, mine))
        (finding,) = report.findings
        assert finding.culprit == {"ops.rmsnorm": "mine"}
        at = finding.departure
        assert (at.module, at.op, at.direction) == ("norm", "rmsnorm", "backward")
        fusions = {result.check.settings.get("ops.add_norm") for result in report.results}
        assert ("whole" in fusions) == (name == "auto")


def test_a_forward_fault_is_placed_in_the_first_layer():
    def slightly_large(gate, up):
        return right["swiglu"](gate, up) * 1.0001

    (finding,) = combinations("swiglu", slightly_large, vary=False).findings
    assert str(finding.departure).startswith("layer 0 (blocks.0), swiglu, forward: output: error")


def test_a_raise_in_the_model_is_placed_too():
    def raises(gate, up):
        raise MemoryError

    (finding,) = combinations("swiglu", raises, vary=False).findings
    assert str(finding.departure) == "layer 0 (blocks.0), swiglu, forward: raised MemoryError"


def test_a_kernel_for_one_head_size_gets_a_model_that_it_can_serve():
    only_64 = Implementation(
        "attention",
        "mine",
        faulty.query_gradient_one_percent_off,
        declines=lambda request: None if request.head_dim == 64 else "heads of 64 only",
    )
    gate = GateConfig(layer="orthogonality", vary=False)
    report = run_gates(on_cpu({"attention": "mine"}), gate, registry=registry_with(only_64))
    assert report.culprits == [{"ops.attention": "mine"}]


@pytest.mark.parametrize(
    ("model", "layer", "label", "settings"),
    [
        ("AveragesMeans", "orthogonality", "", {"trainer.micro_batch_size": 1}),
        ("DropsInEval", "invariants", "eval-drops-nothing", {"model.dropout": 0.2}),
        ("IgnoresTheStep", "invariants", "masks-follow-the-step", {"model.dropout": 0.2}),
        ("SharesASite", "invariants", "sites-are-distinct", {"model.dropout": 0.2}),
    ],
)
def test_a_fault_in_a_users_model(model, layer, label, settings):
    target = f"{FAULTY}.{model}"
    config = on_cpu(BASELINES, model={"_target_": target})
    (finding,) = run_gates(config, GateConfig(layer=layer, case=label or None)).findings
    assert finding.culprit == {"model._target_": target} | settings
    assert finding.example.check.label == label
    assert f"model._target_={target}" in finding.command


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (faulty.attention_mask_moves_when_recomputed, "recompute-equals-off"),
        (faulty.attention_never_drops, "attention-equals-composed"),
        (faulty.attention_drops_at_zero, "zero-is-no-dropout"),
    ],
)
def test_invariants_can_fail(function, rule):
    registry = registry_with(Implementation("attention", "mine", function))
    config = on_cpu({"attention": "mine", "recompute": "on"})
    (finding,) = run_gates(config, GateConfig(case=rule), registry=registry).findings
    assert finding.culprit["ops.attention"] == "mine"
    assert ("ops.recompute" in finding.culprit) == (rule == "recompute-equals-off")


def test_a_fault_that_needs_an_adapter_is_reproduced_with_it():
    def needs_a_tensor(x, weight, bias=None):
        return right["linear"](x, weight.contiguous(), bias)

    registry = registry_with(Implementation("linear", "mine", needs_a_tensor, low_rank=True))
    config = on_cpu(BASELINES | {"linear": "mine"})
    config.adapter.rank = 2
    gate = GateConfig(case="eval-drops-nothing", vary=False, vary_dropout=False)
    (finding,) = run_gates(config, gate, registry=registry).findings
    assert " adapter.rank=2" in finding.command


def test_a_fault_with_gradients_off_is_placed_in_forward():
    def off_in_inference(gate, up):
        return right["swiglu"](gate, up) * (1 if torch.is_grad_enabled() else 2)

    (finding,) = conformance("swiglu", off_in_inference, case="odd.updated").findings
    assert finding.departure.direction == "forward"
