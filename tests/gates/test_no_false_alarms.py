import pytest

from orthotrain import GateConfig, run_gates
from orthotrain.gates.conformance import OWN_VALUES
from tests.gates.sound import SOUND
from tests.gates.support import on_cpu, registry_with

PRECISIONS = "fp32", "bf16", "fp16"
PARTS = dict.fromkeys(["attention", "dropout", "rmsnorm", "rope", "swiglu", "loss"], "sound")
EVERYTHING = {one.op: "sound" for one in SOUND}


@pytest.fixture(scope="module")
def registry():
    return registry_with(*SOUND)


@pytest.mark.parametrize("seed", range(20))
def test_other_roundings_pass(registry, seed, monkeypatch):
    """The seeds take the precisions in turn."""
    # The other variants only call again on the same values. The next test has them.
    monkeypatch.setattr("orthotrain.gates.planning.VARIANTS", OWN_VALUES)
    precision = PRECISIONS[seed % 3]
    config = on_cpu(EVERYTHING, seed=seed, precision=precision)
    brief = GateConfig(level="brief", vary=False, vary_dropout=False)
    report = run_gates(config, brief, registry=registry)
    assert not report.failed, report.explain()
    layers = {result.check.layer for result in report.results if result.status == "passed"}
    assert layers == {"conformance", "invariants", "orthogonality"}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_other_roundings_pass_the_medium_cases(registry, precision):
    config = on_cpu(EVERYTHING, seed=2**64 - 1, precision=precision)
    report = run_gates(config, GateConfig(layer="conformance", vary=False), registry=registry)
    assert not report.failed, report.explain()


def test_other_roundings_of_the_parts_pass_inside_composed_fusions(registry):
    config = on_cpu(PARTS, precision="auto", model={"qk_norm": True, "kv_heads": 1})
    report = run_gates(config, GateConfig(layer="orthogonality", vary=False), registry=registry)
    assert (report.passed, report.failed) == (9, 0), report.explain()
