import pytest

from orthotrain import Declined, Implementation
from orthotrain.testing import gate_tests
from tests.gates import faulty, sound
from tests.gates.support import on_cpu, registry_with

REGISTRY = registry_with(
    Implementation("swiglu", "mine", sound.swiglu),
    Implementation("rmsnorm", "mine", faulty.eps_ignored),
)

test_as_a_plugin_would = gate_tests(
    {"swiglu": "mine"}, config=on_cpu(), registry=REGISTRY, case="odd"
)


def test_there_is_one_test_for_each_check_and_a_failure_explains_itself():
    test = gate_tests({"rmsnorm": "mine"}, config=on_cpu(), registry=REGISTRY, vary=False)
    checks = {check.name: check for check in test.pytestmark[0].args[1]}
    test(checks["conformance/rmsnorm=mine/fp32/odd"])
    test(checks["orthogonality/rmsnorm=mine"])
    with pytest.raises(pytest.fail.Exception, match=r"orthotrain gate ops.rmsnorm=mine .*case=eps"):
        test(checks["conformance/rmsnorm=mine/fp32/eps"])


def test_naming_what_cannot_run_fails_at_collection():
    with pytest.raises(Declined, match="runs on cuda"):
        gate_tests({"rmsnorm": "fused"}, config=on_cpu())
