"""What the gates don't ask of the C kernels: threads, NaN, opcheck, and a build that fails."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orthotrain import BUILT_IN_OPS, Declined, Inputs, ModelConfig, UsageError, bind, implementation
from orthotrain_cpu import building

CASES = {"attention": "dropout", "add_norm": "one-past-a-tile", "qkv_rope": "odd", "mlp": "odd"}
OPTIONS = [("qkv_rope", "qk-norm-odd"), ("mlp", "geglu"), ("mlp", "relu2")]
each_op = pytest.mark.parametrize(("op", "case"), [*CASES.items(), *OPTIONS])


def call_of(op, name):
    case = next(case for case in BUILT_IN_OPS[op].cases() if case.name == name)
    return case.make(Inputs(torch.device("cpu"), torch.float32))


def results(function, call):
    outputs = function(*call.args, **call.kwargs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [x for x in call.tensors() if x.requires_grad]
    return *outputs, *torch.autograd.grad(sum(y.square().sum() for y in outputs), leaves)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "orthotrain_cpu":
            self.calls.append((operator, [x.detach() if torch.is_tensor(x) else x for x in args]))
        return operator(*args, **(kwargs or {}))


@each_op
def test_every_operator_passes_opcheck(op, case):
    with Recorder() as recorder:
        results(implementation(op, "native"), call_of(op, case))
    assert len({operator for operator, _ in recorder.calls}) == 2
    for operator, args in recorder.calls:
        assert set(torch.library.opcheck(operator, tuple(args)).values()) == {"SUCCESS"}


@each_op
def test_compiled_whole_it_gives_the_same_results(op, case):
    torch.compiler.reset()
    native, call = implementation(op, "native"), call_of(op, case)
    compiled = torch.compile(native, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, call), results(native, call))


@each_op
def test_a_second_derivative_is_refused_rather_than_wrong(op, case):
    call = call_of(op, case)
    total = sum(y.square().sum() for y in implementation(op, "native")(*call.args, **call.kwargs))
    with pytest.raises(UsageError, match="second derivative"):
        torch.autograd.grad(total, call.args[0], create_graph=True)


@each_op
def test_the_kernels_give_the_same_bits_on_any_number_of_threads(op, case, monkeypatch):
    native, call, runs = implementation(op, "native"), call_of(op, case), []
    for threads in 1, 3:  # for the kernels alone: PyTorch's own products promise no such thing
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        runs.append(results(native, call))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@each_op
def test_nan_reaches_the_outputs_that_it_reaches_in_the_reference(op, case):
    call = call_of(op, case)
    call.args[0].detach()[1, 2] = torch.nan
    got, want = (results(implementation(op, name), call)[0] for name in ("native", "composed"))
    assert want.isnan().any()
    assert torch.equal(got.isnan(), want.isnan())


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [(None, "no `cc` on PATH"), ("echo 'error: no OpenMP' >&2; exit 1", "error: no OpenMP")],
)
def test_where_it_cannot_build_auto_takes_pytorch(compiler, reason, tmp_path, monkeypatch):
    if compiler:
        (tmp_path / "cc").write_text(f"#!/bin/sh\n{compiler}\n")
        (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ORTHOTRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(building, "library", building.library.__wrapped__)
    names = bind(model=ModelConfig(dropout=0.1)).names
    assert [names[op] for op in CASES] == ["flash", "composed", "composed", "composed"]
    with pytest.raises(Declined, match=reason):
        bind({"mlp": "native"})


def test_a_run_that_cannot_use_it_builds_nothing(monkeypatch):
    monkeypatch.setattr(building, "library", lambda: pytest.fail("it was built"))
    for run in {"device": "cuda"}, {"dtype": torch.bfloat16}:
        assert "native" not in bind(**run).names.values()
