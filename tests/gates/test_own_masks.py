"""Masks that aren't the contract's are read and replayed, and widen no bound."""

import pytest
import torch
from torch.nn.functional import dropout as torch_dropout
from torch.nn.functional import scaled_dot_product_attention

from orthotrain import GateConfig, Implementation, run_gates
from tests.gates.faulty import in_backward, recomputing, right
from tests.gates.support import BASELINES, conformance, failing, on_cpu, registry_with

OWN = {"own_masks": True}
_private = torch.Generator()


def attention_with(drop):
    def attention(q, k, v, *, causal=True, scale=None, p=0.0, dropout_key=None):
        keys = torch.eye(k.shape[2], dtype=q.dtype).expand(*k.shape[:3], -1)
        weights = right["attention"](q, k, keys, causal=causal, scale=scale)
        v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
        return (drop(weights, p) if p else weights) @ v

    return attention


def redrawn_in_backward(x, p):
    other = torch_dropout(x, p)
    return torch_dropout(x, p).detach() + (other - other.detach())


def test_an_undeclared_mask_is_named_with_the_choices():
    mine = attention_with(torch_dropout)
    (result,) = failing(conformance("attention", mine, case="dropout"))
    for words in "breaks the mask contract", "own_masks=True", "decline p > 0":
        assert words in result.detail
    gate = GateConfig(layer="orthogonality", vary=False, vary_dropout=False)
    registry = registry_with(Implementation("attention", "mine", mine))
    (finding,) = run_gates(on_cpu({"attention": "mine"}), gate, registry=registry).findings
    assert "breaks the mask contract" in finding.cause


def _add_norm(branch, residual, weight, *, eps=1e-5, p=0.0, key=None):
    stream = residual + torch_dropout(branch, p)
    return stream, right["rmsnorm"](stream, weight, eps=eps)


def _dropout(x, *, p, key):
    return torch.where(torch.rand(x.shape) >= p, x.float() / (1 - p or 1), 0).to(x.dtype)


@pytest.mark.parametrize(("op", "function"), [("dropout", _dropout), ("add_norm", _add_norm)])
def test_a_sound_one_passes_every_layer(op, function):
    config = on_cpu(
        BASELINES | {"dropout": "auto", "rmsnorm": "auto", op: "mine", "recompute": "selective"}
    )
    registry = registry_with(Implementation(op, "mine", function, **OWN))
    reports = [conformance(op, function, fields=OWN, level="brief")] + [
        run_gates(config, GateConfig(layer=layer, vary_dropout=False), registry=registry)
        for layer in ("invariants", "orthogonality")
    ]
    for report in reports:
        assert report.passed
        assert not report.failed, report.explain()


@pytest.mark.parametrize(
    ("drop", "case", "words"),
    [
        (redrawn_in_backward, "dropout", "grad"),
        (lambda x, p: torch_dropout(x, p) * (1 - p), "dropout", "output"),
        (lambda x, p: in_backward(torch_dropout(x, p), lambda g: g * 1.01), "dropout", "grad q"),
        (lambda x, p: x * (torch.rand(x.shape) > p / 2) / (1 - p), "dropout", "keep rate"),
        (lambda x, p: x * torch_dropout(torch.ones_like(x[:, :1]), p), "mask-statistics", "heads"),
        (
            lambda x, p: x * (torch.rand(x.shape, generator=_private) > p) / (1 - p),
            "dropout",
            "recompute would see another mask",
        ),
    ],
)
def test_a_declared_mask_hides_no_fault(drop, case, words):
    (result,) = failing(conformance("attention", attention_with(drop), fields=OWN, case=case))
    assert words in result.detail


def test_a_mask_that_recompute_draws_anew_is_caught():
    def drifts(q, k, v, *, causal=True, scale=None, p=0.0, dropout_key=None):
        if recomputing():
            torch.rand(1)
        return scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=causal, scale=scale)

    registry = registry_with(Implementation("attention", "mine", drifts, **OWN))
    gate = GateConfig(layer="orthogonality", vary=False, vary_dropout=False)
    report = run_gates(on_cpu({"attention": "mine", "recompute": "on"}), gate, registry=registry)
    assert report.culprits == [
        {"ops.attention": "mine", "ops.recompute": "on", "model.dropout": 0.1}
    ]


@pytest.mark.parametrize("gain", [1.0, 1.01])
def test_a_models_own_dropout_widens_no_bound(gain):
    target = "tests.gates.faulty.ScalesWhenRecomputed"
    model = {"_target_": target, "options": {"gain": gain}}
    config = on_cpu(BASELINES | {"recompute": "on"}, model=model)
    report = run_gates(config, GateConfig(layer="orthogonality", vary_dropout=False))
    assert (report.passed, report.failed) == ((2, 0) if gain == 1 else (0, 2))
    assert all(culprit["ops.recompute"] == "on" for culprit in report.culprits)


def test_a_sound_model_with_its_own_dropout_passes_and_is_told_what_that_costs():
    model = {"_target_": "tests.gates.faulty.UsesTheGlobalGenerator"}
    config = on_cpu(BASELINES | {"attention": "sdpa", "recompute": "on"}, model=model)
    reports = [run_gates(config, GateConfig(layer=x)) for x in ("invariants", "orthogonality")]
    assert all(report.passed and not report.failed for report in reports)
    assert "micro-batch size" in reports[1].explain()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION"])
def test_the_dropout_of_pytorchs_gpu_kernels(backend):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    config = on_cpu({"attention": "sdpa"}, precision="bf16")
    config.trainer.device = "cuda"
    with sdpa_kernel(getattr(SDPBackend, backend)):
        for case in "dropout", "dropout-whole-tiles", "mask-statistics":
            report = run_gates(config, GateConfig(op="attention", case=case, workers=0))
            assert (report.passed, report.failed) == (1, 0), report.explain()
