from types import SimpleNamespace

import pytest

from orthotrain import Call, Case, GateConfig, Implementation, Registry, hookimpl, run_gates
from tests.gates.faulty import KERNEL_FAULTS
from tests.gates.sound import SOUND, muon_by_terms
from tests.gates.support import on_cpu, registry_with

PRECISIONS = "fp32", "bf16", "fp16"
PARTS = dict.fromkeys(["attention", "dropout", "rmsnorm", "rope", "swiglu", "loss"], "sound")
EVERYTHING = {one.op: "sound" for one in SOUND}


@pytest.fixture(scope="module")
def registry():
    return registry_with(*SOUND)


def assert_passes(registry, seed, precision, level):
    config = on_cpu(EVERYTHING, seed=seed, precision=precision)
    gate = GateConfig(level=level, vary=False, vary_dropout=False, workers=0)
    report = run_gates(config, gate, registry=registry)
    assert not report.failed, report.explain()
    layers = {result.check.layer for result in report.results if result.status == "passed"}
    assert layers == {"conformance", "invariants", "orthogonality"}
    return {result.check.name for result in report.results}


@pytest.mark.parametrize(("seed", "precision"), [(2**64 - 1, "fp32"), (1, "bf16"), (2, "fp16")])
def test_other_roundings_pass(registry, seed, precision):
    ran = assert_passes(registry, seed, precision, "default")
    faults = (fault for fault in KERNEL_FAULTS.values() if fault.precision == precision)
    # Among them is the case that catches each planted fault.
    assert ran >= {f"conformance/{x.op}=sound/{precision}/{x.case}" for x in faults}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_other_roundings_pass_with_many_seeds(registry, seed):
    """The seeds take the precisions in turn."""
    assert_passes(registry, seed, PRECISIONS[seed % 3], "brief")


def test_other_roundings_of_the_parts_pass_inside_composed_fusions(registry):
    config = on_cpu(PARTS, precision="auto", model={"qk_norm": True, "kv_heads": 1})
    report = run_gates(config, GateConfig(layer="orthogonality", vary=False), registry=registry)
    assert (report.passed, report.failed) == (9, 0), report.explain()


@pytest.mark.parametrize(("precision", "computes_in"), [("bf16", None), ("fp32", "bf16")])
@pytest.mark.parametrize(("case", "seed"), [("one-row", 13), ("wide", 12)])
def test_muon_may_round_every_term(precision, computes_in, case, seed):
    registry = registry_with(Implementation("muon", "mine", muon_by_terms, computes_in=computes_in))
    config = on_cpu({"muon": "mine"}, seed=seed, precision=precision)
    report = run_gates(config, GateConfig(op="muon", case=case), registry=registry)
    assert not report.failed, report.explain()


def test_a_loss_may_round_its_log_sum_exp_at_the_size_of_the_logits():
    def few_large_logits(draw):
        hidden, weight = draw.activation(1, 32, std=40), draw.weight(131, 32, std=0.2)
        return Call(hidden, weight, draw.integers(1, below=131))

    def cases(op):
        return [Case("few", few_large_logits)] * (op.name == "loss")

    plugin = SimpleNamespace(
        orthotrain_implementations=hookimpl(lambda: SOUND), orthotrain_cases=hookimpl(cases)
    )
    gate, registry = GateConfig(op="loss", case="few"), Registry({"under_test": plugin})
    for seed in range(12):
        report = run_gates(on_cpu({"loss": "sound"}, seed=seed), gate, registry=registry)
        assert (report.passed, report.failed) == (1, 0), report.explain()
