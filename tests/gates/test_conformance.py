import pytest
import torch
from safetensors.torch import load_file

from orthotrain import (
    BUILT_IN_OPS,
    Declined,
    GateConfig,
    Implementation,
    Registry,
    UsageError,
    run_gates,
)
from orthotrain.gates.calls.variants import LAYOUTS, laid_out
from tests.gates import faulty
from tests.gates.faulty import KERNEL_FAULTS, right
from tests.gates.support import conformance, failing, on_cpu, registry_with


@pytest.mark.parametrize("fault", KERNEL_FAULTS.values(), ids=KERNEL_FAULTS)
def test_a_fault_is_caught_and_blamed(fault):
    """On its own case alone. test_no_false_alarms.py shows that a default run has that case."""
    where = {"precision": fault.precision, "case": fault.case}
    report = conformance(
        fault.op, fault.function, fields={"low_rank": fault.op == "linear"}, **where
    )
    assert report.culprits == [{f"ops.{fault.op}": "mine"}]
    (caught,) = failing(report)
    assert "TypeError" not in caught.reason  # which would be a slip in the fault


def test_every_op_has_a_fault():
    assert {fault.op for fault in KERNEL_FAULTS.values()} == BUILT_IN_OPS.keys()


def test_a_mask_redrawn_only_when_compiled_is_caught():
    assert not conformance("dropout", faulty.compiled_backward_redraws, case="odd").failed
    (result,) = failing(conformance("dropout", faulty.compiled_backward_redraws, case="compiled"))
    assert result.worst.what == "grad x at step 1"


def test_a_fault_that_needs_16_bits_and_a_medium_size_is_caught_on_a_cpu():
    function = faulty.skips_unlikely_classes
    report = conformance("loss", function, precision="auto", case="vocabulary-8193")
    assert report.culprits == [{"ops.loss": "mine", "trainer.precision": "bf16"}]


def test_precision_is_blamed_only_if_fp32_is_sound():
    report = conformance("rmsnorm", faulty.squares_in_the_working_dtype, precision="auto")
    assert report.culprits == [{"ops.rmsnorm": "mine", "trainer.precision": "fp16"}]
    report = conformance("rmsnorm", faulty.bias_ignored, precision="auto", case="bias")
    assert report.culprits == [{"ops.rmsnorm": "mine"}]


@pytest.mark.parametrize("error", [KeyError("boom"), SystemExit("boom"), UsageError("boom")])
def test_a_plugin_that_raises_fails_one_check_and_the_rest_run(error):
    def raises(x, weight, bias=None, *, eps=1e-5):
        if eps == 0.5:
            raise error
        return right["rmsnorm"](x, weight, bias, eps=eps)

    report = conformance("rmsnorm", raises)
    (result,) = failing(report)
    assert "boom" in result.reason
    assert "in raises" in result.traceback
    assert report.passed > 20


def test_a_function_that_cannot_be_imported_fails():
    assert conformance("rmsnorm", "no_such_module:rmsnorm", case="odd").failed == 1


def test_a_declined_case_is_skipped_with_its_reason():
    declines = {"declines": lambda request: "odd width" if request.width % 2 else None}
    report = conformance("rmsnorm", right["rmsnorm"], fields=declines)
    skipped = [result for result in report.results if result.status == "skipped"]
    assert all("odd width" in result.reason for result in skipped)
    assert 0 < report.skipped == len(report.results) - report.passed


def test_later_arguments_are_declined_by_leaving_them_out():
    report = conformance("dropout", lambda x, *, p, key: right["dropout"](x, p=p, key=key))
    assert not report.failed
    reasons = {result.check.label: result.reason for result in report.results}
    assert "doesn't take the argument mask" in reasons["packed-mask"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"devices": ["cuda"]}, "runs on cuda"), ({"declines": lambda request: "never"}, "never")],
)
@pytest.mark.parametrize("op", ["rmsnorm", None])
def test_naming_what_cannot_run_is_an_error(fields, message, op):
    registry = registry_with(Implementation("rmsnorm", "mine", right["rmsnorm"], **fields))
    with pytest.raises(Declined, match=message):
        run_gates(on_cpu({"rmsnorm": "mine"}), GateConfig(op=op), registry=registry)


def test_a_plugin_that_did_not_load_is_mentioned():
    registry = Registry({"hookless": object()})
    report = run_gates(on_cpu(), GateConfig(op="swiglu", case="odd"), registry=registry)
    assert report.passed
    assert (report.results[-1].status, report.failed) == ("skipped", 0)
    assert "hookless" in report.results[-1].reason


def test_a_loss_is_at_least_fp32():
    for dtype, failed in (torch.float64, 0), (torch.bfloat16, 1):
        report = conformance(
            "loss", lambda *args, dtype=dtype: right["loss"](*args).to(dtype), case="odd"
        )
        assert report.failed == failed


def test_a_selection_of_nothing_is_an_error():
    with pytest.raises(UsageError, match=r"gate.case=typo selects no check.*one-row"):
        run_gates(on_cpu(), GateConfig(op="swiglu", case="typo"))


def test_unrepeatable_sums_must_be_declared():
    def jitters(gate, up):
        return right["swiglu"](gate, up) * (1 + 2**-23 * torch.randint(2, gate.shape))

    (result,) = failing(conformance("swiglu", jitters, case="odd*"))
    assert "repeatable=False" in result.detail
    assert not conformance("swiglu", jitters, case="odd*", fields={"repeatable": False}).failed


def test_a_failing_case_saves_its_tensors(tmp_path):
    conformance("rmsnorm", faulty.eps_ignored, folder=tmp_path, save_tensors=True)
    (path,) = (tmp_path / "failures").iterdir()
    saved = load_file(path)
    x, weight = saved["input/x"], saved["input/weight"]
    assert torch.equal(saved["got/output"], faulty.eps_ignored(x, weight))
    assert torch.equal(saved["want/output"], right["rmsnorm"](x.double(), weight, eps=0.5))
    assert {"upstream/output", "got/grad x", "want/grad weight"} <= saved.keys()


def test_a_case_that_raises_saves_its_inputs(tmp_path):
    conformance("swiglu", lambda gate, up: 1 / 0, case="odd", folder=tmp_path, save_tensors=True)
    (path,) = (tmp_path / "failures").iterdir()
    assert load_file(path)["input/gate"].shape == (3, 5, 67)


@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (2, 3, 4, 5)])
def test_layouts_keep_the_values(shape):
    x = torch.randn(shape)
    copies = [laid_out(x, layout) for layout in LAYOUTS]
    assert all(torch.equal(copy, x) for copy in copies)
    if len(shape) == 4:
        assert len({(copy.stride(), copy.storage_offset()) for copy in copies}) == len(LAYOUTS)
