import copy

import pytest
import torch
from torch.nn.functional import gelu, layer_norm, softplus

from orthotrain import Call, RunFailed, UsageError, gate_function
from orthotrain.testing import gate_tests
from tests.gates.faulty import as_if_dense, in_backward
from tests.orthotrain_functions import functions


def make(draw):
    return Call(draw.activation(5, 67))


def by_erf(x):
    return (x.float() * (1 + torch.erf(x.float() / 2**0.5)) / 2).to(x.dtype)


def test_a_sound_function_passes_in_every_precision_layout_and_extreme():
    report = gate_function(by_erf, gelu, make, level="brief")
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
        mine,
        reference,
        lambda draw: Call(draw.activation(3, 40), draw.weight(40), eps=1e-5),
        precision="bf16",
    )
    assert report.passed > 30 > report.failed == 0


@pytest.mark.parametrize(
    ("function", "case"),
    [
        (lambda x: x.exp().log1p(), "large-values"),
        (lambda x: softplus(as_if_dense(x)), "given.layouts-1"),
        (lambda x: softplus(in_backward(x, lambda gradient: gradient * 1.001)), "given"),
    ],
)
def test_a_fault_is_caught_and_its_printed_call_reproduces_it(function, case):
    report = gate_function(function, softplus, make, precision="fp32", case="[gl]*")
    (finding,) = report.findings
    assert (finding.culprit, finding.example.check.label) == ({"function": "<lambda>"}, case)
    assert "shape (5, 67), worst at index" in finding.example.detail
    with pytest.raises(RunFailed, match="0 passed, 1 failed"):
        exec(finding.command, globals() | locals())


@pytest.mark.parametrize(
    ("reference", "maker", "message"),
    [
        (gelu, lambda draw: draw.activation(3), "must return an orthotrain.Call"),
        (lambda x: x.view(torch.int8) @ x, make, "must take float64"),
        (lambda x: None, make, "no tensor"),
        (lambda x: x * torch.rand(67), make, "other values each time"),
        (torch.nn.LayerNorm(67), make, "same parameters"),
        (gelu, [], "a function, or a list"),
    ],
)
def test_a_mistake_of_the_callers_is_not_blamed_on_the_function(reference, maker, message):
    with pytest.raises(UsageError, match=message):
        gate_function(by_erf, reference, maker)


@pytest.mark.parametrize(
    ("contract", "message"),
    [
        ({"writes": "out"}, "a tuple of names"),
        ({"writes": ("out",)}, "not an argument"),
        ({"computes_in": 1e-2}, "tf32, bf16 or fp8"),
    ],
)
def test_a_contract_that_makes_no_sense_is_refused(contract, message):
    with pytest.raises(UsageError, match=message):
        gate_function(by_erf, gelu, make, **contract)


@pytest.mark.parametrize("name", functions.SOUND)
def test_other_roundings_pass(name):
    """These are the cases on which a verdict is most likely to turn on the seed."""
    report = gate_function(**vars(functions.SOUND[name]), case="[lst]*", level="brief", seed=1)
    assert report.passed > 0 == report.failed, report.explain()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(50))
def test_other_roundings_pass_every_check(seed):
    for name, kernel in functions.SOUND.items():
        report = gate_function(**vars(kernel), level="brief", seed=seed)
        assert not report.failed, f"{name}: {report.explain()}"


@pytest.mark.parametrize("name", functions.FAULTY)
def test_a_fault_fails_the_case_for_its_kind(name):
    case, kernel = functions.FAULTY[name]
    report = gate_function(**vars(kernel), case=case)
    assert report.failed
    assert not report.findings[0].example.traceback  # which would be a slip in the fault


@pytest.mark.parametrize(
    ("name", "thing"),
    [("forward only", "backward"), ("lse", "backward from output 1"), ("out", "backward")],
)
def test_what_has_no_gradient_is_listed(name, thing):
    report = gate_function(**vars(functions.SOUND[name]), case="given")
    assert (report.passed, list(report.not_checked)) == (3, [thing])


def test_a_refused_size_layout_or_precision_is_listed_and_refused_values_fail():
    def picky(x):
        assert x.dtype == torch.float32
        assert x.is_contiguous()
        assert x.shape[1] < 128
        assert x.any()
        return in_backward(by_erf(x), dense)

    def dense(gradient):
        assert gradient.is_contiguous()
        return gradient

    report = gate_function(picky, gelu, make, level="brief")
    refused = {"bf16", "fp16", "67-as-129", "given.layouts-1", "given.summed", "given.rearranged"}
    assert report.not_checked.keys() >= refused
    assert [x.check.label for x in report.results if x.status == "failed"] == ["zeros"]


def test_equal_sizes_do_not_part_where_the_reference_would_ignore_values():
    def by_steps(a, b):
        return torch.stack([a[n] * b[n] for n in range(len(a))])

    def pair(draw):
        return Call(draw.normal(6), draw.normal(6))

    with pytest.raises(UsageError, match="selects no check"):
        gate_function(torch.mul, by_steps, pair, case="*-in-tensor-*")
    assert gate_function(torch.outer, torch.outer, pair, case="*-in-tensor-*").passed == 6


def test_a_call_that_fixes_its_dtype_is_not_reported_in_others():
    report = gate_function(by_erf, gelu, lambda draw: Call(draw.normal(5).half()), case="given")
    assert [x.check.precision for x in report.results] == ["fp16"]
    assert report.not_checked.keys() >= {"fp32", "bf16"}


def test_each_of_several_calls_is_tried():
    def only_matrices(x):
        return by_erf(x) * (x.ndim == 2)

    makes = [make, lambda draw: Call(draw.activation(7))]
    report = gate_function(only_matrices, gelu, makes, precision="fp32", case="*positive")
    verdicts = {x.check.label: x.status for x in report.results}
    assert verdicts == {"positive": "passed", "given-2-positive": "failed"}


def test_a_modules_buffers_are_compared_and_the_module_is_left_alone():
    reference, lagging = torch.nn.BatchNorm1d(67), torch.nn.BatchNorm1d(67, momentum=0.09)
    before = copy.deepcopy(reference.state_dict())
    assert not gate_function(copy.deepcopy(reference), reference, make, case="given").failed
    assert gate_function(lagging, reference, make, case="given").failed
    torch.testing.assert_close(reference.state_dict(), before, rtol=0, atol=0)


@torch.library.custom_op("orthotrain_tests::tril", mutates_args=())
def tril_operator(x: torch.Tensor) -> torch.Tensor:
    return functions.tril_unwritten(x)


def test_memory_is_poisoned_inside_a_custom_operator():
    report = gate_function(tril_operator, torch.tril, make, case="given")
    assert report.failed == 3
    assert "error nan" in report.explain()


def test_a_compiled_function_is_checked_as_compiled():
    def wrong_when_compiled(x):
        return x * (3 if torch.compiler.is_compiling() else 2)

    compiled = torch.compile(wrong_when_compiled, backend="eager")
    report = gate_function(compiled, lambda x: x * 2, make, case="given", precision="fp32")
    assert "output: error" in report.explain()


test_in_pytest = gate_tests(function=by_erf, reference=gelu, make=make, case="given")


@pytest.mark.parametrize(
    ("name", "precision", "case", "seed"),
    [
        ("delta rule", "fp32", "large-values", 12),  # a chunk's total decay rounds
        ("newton-schulz", "bf16", "67-as-1", 8),  # each term of the polynomial rounds
        ("newton-schulz", "bf16", "tied", 9),
        ("fused products", "fp32", "67-as-1", 0),  # the gradient cancels to zero
        ("cross-entropy", "fp32", "given", 3),  # its log-sum-exp rounds at 200
        ("read-out", "fp16", "large-values", 4),  # a weight of exactly 1 meets two sums
    ],
)
def test_an_unlucky_seed_raises_no_false_alarm(name, precision, case, seed):
    kernel = vars(functions.SOUND[name]) | {"precision": precision}
    report = gate_function(**kernel, case=case, seed=seed)
    assert (report.passed, report.failed) == (1, 0)
