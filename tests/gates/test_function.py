import pytest
import torch
from torch.nn.functional import gelu, layer_norm, softplus

from orthotrain import Call, RunFailed, UsageError, gate_function
from tests.gates.faulty import as_if_dense, in_backward


def make(draw):
    return Call(draw.activation(5, 67))


def by_erf(x):
    return (x.float() * (1 + torch.erf(x.float() / 2**0.5)) / 2).to(x.dtype)


def test_a_sound_function_passes_in_every_precision_layout_and_extreme():
    report = gate_function(by_erf, gelu, make)
    assert not report.failed, report.explain()
    passed = {(x.check.precision, x.check.label) for x in report.results if x.status == "passed"}
    for precision in "fp32", "bf16", "fp16":
        labels = {label for one, label in passed if one == precision}
        assert labels >= {"given", "given.layouts-3", "given.no-grad", "large-values", "zeros"}


@pytest.mark.parametrize("drawn", ["normal", "activation"])
def test_a_call_without_gradients_is_told_that_none_was_checked(drawn):
    report = gate_function(by_erf, gelu, lambda draw: Call(getattr(draw, drawn)(5)), case="given")
    assert report.passed > 0 == report.failed
    assert ("no gradient was checked" in report.explain()) == (drawn == "normal")


def test_keywords_and_several_arguments():
    def mine(x, weight, *, eps):
        wide = x.float() - x.float().mean(-1, keepdim=True)
        return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)

    def reference(x, weight, *, eps):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return layer_norm(wide, x.shape[-1:], weight, eps=eps).to(x.dtype)

    report = gate_function(
        mine, reference, lambda draw: Call(draw.activation(3, 40), draw.weight(40), eps=1e-5)
    )
    assert report.passed > 50 > report.failed == 0


@pytest.mark.parametrize(
    ("function", "case"),
    [
        (lambda x: x.exp().log1p(), "large-values"),
        (lambda x: softplus(as_if_dense(x)), "given.layouts-1"),
        (lambda x: softplus(in_backward(x, lambda gradient: gradient * 1.001)), "given"),
    ],
)
def test_a_fault_is_caught_and_its_printed_call_reproduces_it(function, case):
    report = gate_function(function, softplus, make, precision="fp32")
    (finding,) = report.findings
    assert (finding.culprit, finding.example.check.label) == ({"function": "<lambda>"}, case)
    assert "shape (5, 67), worst at index" in finding.example.detail
    with pytest.raises(RunFailed, match="0 passed, 1 failed"):
        exec(finding.command, globals() | locals())


@pytest.mark.parametrize(
    ("reference", "maker", "message"),
    [
        (gelu, lambda draw: draw.activation(3), "must return an orthotrain.Call"),
        (lambda x: x @ torch.ones(67, 2), make, "must take float64"),
        (lambda x: None, make, "no tensor"),
    ],
)
def test_a_mistake_of_the_callers_is_not_blamed_on_the_function(reference, maker, message):
    with pytest.raises(UsageError, match=message):
        gate_function(by_erf, reference, maker)
