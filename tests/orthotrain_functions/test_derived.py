import pytest
import torch

from orthotrain import Call, Case, GateConfig, Implementation, Op, run_gates
from tests.gates.support import failing, on_cpu, registry_with


def pooled(x, weight):
    """Its scores grow with the square of the rows."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return ((wide @ wide.mT / 8).softmax(-1) @ (wide * weight)).to(x.dtype)


def given(draw):
    return Call(draw.activation(5, 8), draw.weight(8))


def gate(function, case=None, **fields):
    op = Op(name="pooled", reference=pooled, cases=lambda: [Case("given", given)], **fields)
    registry = registry_with(Implementation("pooled", "mine", function), ops=[op])
    return run_gates(on_cpu({"pooled": "mine"}), GateConfig(case=case), registry=registry)


def test_a_new_op_is_tried_at_other_sizes_and_values():
    report = gate(pooled)
    assert not report.failed, report.explain()
    labels = {result.check.label for result in report.results if result.status == "passed"}
    assert labels >= {"auto-large-values", "auto-zeros", "auto-5-as-1", "auto-8-as-4099"}
    assert {"auto-5-as-1031", "auto-5-as-4099"} & labels == {"auto-5-as-1031"}


def one_block_of_columns(x, weight):
    return pooled(x, weight) * (torch.arange(len(weight)) < 4096)


def naive_softmax(x, weight):
    scores = (x @ x.mT / 8).exp() if x.shape[1] == 8 else (x @ x.mT / 8).softmax(-1)
    return scores / scores.sum(-1, keepdim=True) @ (x * weight)


@pytest.mark.parametrize(
    ("function", "case"),
    [(one_block_of_columns, "auto-8-as-4099"), (naive_softmax, "auto-large-values")],
)
def test_they_catch_what_its_own_case_does_not(function, case):
    report = gate(function, case)
    assert failing(report)[0].check.label == case
    assert "worst at index" in report.explain()
    assert "The arguments are x=(5, " in report.explain()
    assert not gate(function, derive_cases=False).failed
