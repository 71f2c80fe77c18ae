"""Which compilers get Hopper's own kernels. A script stands in for the process of their gate."""

import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from orthotrain.system.logs import logging_to
from orthotrain_triton import SHARED_MODULES


@pytest.fixture
def compilers(monkeypatch, tmp_path):
    """On an H100, under a Triton that is yet to be released."""
    module = importlib.import_module("orthotrain_triton.hopper.compilers")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("triton.__version__", "9.0.0")
    monkeypatch.setattr(module, "capability", lambda beside: 90)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    with logging_to(tmp_path / "train.log"):
        yield module
    module._passes_here.cache_clear()


@pytest.fixture
def gate(monkeypatch, tmp_path):
    """`gate(commands)` says what the gate's process does. It returns a count of its starts."""
    script, starts = tmp_path / "python", tmp_path / "starts"
    monkeypatch.setattr(sys, "executable", str(script))
    starts.touch()

    def does(commands):
        script.write_text(f"#!/bin/sh\necho >> {starts}\n{commands}\n")
        script.chmod(0o755)
        return lambda: len(starts.read_text())

    return does


def in_a_new_run(compilers, op="mlp", dtype=torch.bfloat16):
    compilers._passes_here.cache_clear()
    (used,) = {compilers.suits_gluon(op, torch.empty(4, 64, dtype=dtype)) for _ in range(3)}
    return used


def test_known_compilers_and_other_calls_start_no_gate(compilers, gate, monkeypatch):
    starts = gate("exit 1")
    assert not in_a_new_run(compilers, dtype=torch.float32)
    with monkeypatch.context() as patch:
        patch.setattr(compilers, "capability", lambda beside: 80)
        assert not in_a_new_run(compilers)
    for release, assembler in ("3.6.0", "12.8"), ("3.9.0", "13.4"):
        monkeypatch.setattr("triton.__version__", release)
        monkeypatch.setattr(compilers, "_assembler", lambda assembler=assembler: assembler)
        assert in_a_new_run(compilers)
    assert starts() == 0


def test_a_pass_holds_until_the_compiler_the_card_or_the_source_changes(
    compilers, gate, monkeypatch
):
    starts = gate("exit 0")
    assert [in_a_new_run(compilers), in_a_new_run(compilers), starts()] == [True, True, 1]
    assert [in_a_new_run(compilers, "loss"), starts()] == [True, 2]
    assert [in_a_new_run(compilers, dtype=torch.float16), starts()] == [True, 3]
    changes = {
        "triton.__version__": "9.1.0",
        "torch.cuda.get_device_name": lambda device: "H200",
        f"{compilers.__name__}._assembler": lambda: "99.0",
        f"{compilers.__name__}._sources": lambda: [b"edited"],
    }
    for count, change in enumerate(changes.items(), start=4):
        monkeypatch.setattr(*change)
        assert [in_a_new_run(compilers), starts()] == [True, count]


@pytest.mark.parametrize(
    ("commands", "why", "gated"),
    [
        ("echo details; echo they fail a case; exit 1", ": they fail a case. Delete ", 1),
        ("echo 'ImportError: no gluon' >&2; exit 1", ": ImportError: no gluon. Delete ", 1),
        ("kill -ALRM $$", "ended with SIGALRM. Delete ", 1),
        ("echo out of memory; exit 75", "(out of memory). The next run tries again.", 2),
        ("kill -KILL $$", "ended with SIGKILL). The next run tries again.", 2),
    ],
)
def test_each_run_says_once_why_not_and_only_a_verdict_is_kept(
    compilers, gate, tmp_path, commands, why, gated
):
    starts = gate(commands)
    assert [in_a_new_run(compilers), in_a_new_run(compilers), starts()] == [False, False, gated]
    assert (tmp_path / "train.log").read_text().count(why) == 2


def test_ranks_that_ask_at_once_share_one_gate(compilers, gate):
    starts = gate("sleep 0.3")
    with ThreadPoolExecutor(4) as ranks:
        assert all(ranks.map(lambda _: in_a_new_run(compilers), range(4)))
    assert starts() == 1


def test_the_assembler_is_the_one_that_builds_for_hopper(pytestconfig):
    script = """
import subprocess, torch, orthotrain
from unittest import mock
from orthotrain_triton.hopper.compilers import _assembler
from tests.orthotrain_triton import calls, offline
draw = orthotrain.Inputs(torch.device("cpu"), torch.bfloat16)
with mock.patch("subprocess.run", wraps=subprocess.run) as run:
    offline.compile_calls(90, [("swiglu", calls.call_of("swiglu", draw))])
(ptxas,) = {one.args[0][0] for one in run.mock_calls if "--gpu-name=sm_90a" in one.args[0]}
assert f"release {_assembler()}," in subprocess.check_output([ptxas, "--version"], text=True)
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_ALWAYS_COMPILE": "1"}
    command = sys.executable, "-c", script
    subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, check=True)


def test_a_gate_that_cannot_reach_its_card_gives_no_verdict(compilers):
    with pytest.raises(ChildProcessError, match="Error: "):
        compilers._gate("mlp", "bf16", torch.device("cuda", 99))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the interpreter")
def test_the_gates_cases_reach_the_kernels(monkeypatch):
    """Nothing is launched, so the interpreter's wrong products in bf16 don't matter."""
    gate = importlib.import_module("orthotrain_triton.hopper.gate")
    asked = []
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    for module in "attention", "mlp", "hopper.loss":
        monkeypatch.setattr(f"orthotrain_triton.{module}.suits_gluon", lambda *x: asked.append(x))
    draw = gate.Inputs(torch.device("cpu"), torch.bfloat16)
    for op in gate.PLANS.keys() - {"fp8"}:  # its cases fill a card, and test_fp8.py has them
        function = getattr(
            importlib.import_module(f"orthotrain_triton.{SHARED_MODULES.get(op, op)}"), op
        )
        assert len(gate.cases_of(op)) >= 5
        for case in gate.cases_of(op):
            call = case.make(draw)
            asked.clear()
            if sum(x.numel() for x in call.tensors()) < 10**6:
                function(*call.args, **call.kwargs)
                assert asked, case.name
