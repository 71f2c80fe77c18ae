"""Each C kernel's values and gradients, held to its op's reference by the gates."""

import pytest

from orthotrain import Config, GateConfig, Registry, TrainerConfig, run_gates


@pytest.mark.parametrize("op", [x.op for x in Registry().implementations if x.name == "native"])
def test_values_and_gradients(op):
    """A kernel that is named fails if it can't be built. The whole gate would only skip it."""
    config = Config(ops={op: "native"}, trainer=TrainerConfig(device="cpu", precision="fp32"))
    report = run_gates(config, GateConfig(op=op, level="brief", workers=0))
    assert not report.failed, report.explain()
    assert report.passed == len(report.results) > 0
