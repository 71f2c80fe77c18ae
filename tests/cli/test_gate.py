import json
import os
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orthotrain import Config, GateConfig, TrainerConfig, run_gates
from orthotrain.cli import main
from orthotrain.gates import default_registry

ONE_COMBINATION = "gate.layer=orthogonality", "gate.vary=false", "trainer.precision=fp32"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    metadata = tmp_path / "site" / "planted-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[orthotrain]\nplanted = tests.gates.installed\n")
    monkeypatch.syspath_prepend(metadata.parent)
    default_registry.cache_clear()
    yield
    default_registry.cache_clear()


@pytest.fixture
def gate(tmp_path):
    """Runs the command, and gives its exit status and gates.json."""

    def run(*overrides, device="cpu"):
        report, status = tmp_path / "out" / "gates.json", 0
        report.unlink(missing_ok=True)
        try:
            main(["gate", f"trainer.device={device}", f"hydra.run.dir={report.parent}", *overrides])
        except SystemExit as stop:
            status = stop.code
        return status, json.loads(report.read_text()) if report.exists() else None

    return run


def reproduced(gate, printed):
    line = next(line for line in printed.splitlines() if line.startswith("Reproduce:"))
    _, program, command, *overrides = shlex.split(line)
    assert (program, command) == ("orthotrain", "gate")
    return gate(*overrides)


def test_the_built_ins_pass_and_every_report_is_written(gate, tmp_path, capsys):
    status, report = gate("gate.workers=0")
    assert (status, report["failed"], report["culprits"]) == (0, 0, [])
    assert report["passed"] + report["skipped"] == len(report["checks"]) > 500
    assert report["combinations"] == "a covering array of strength 3"
    for check in report["checks"]:
        assert (
            check["reason"] if check["status"] == "skipped" else {"error", "bound"} <= check.keys()
        )
    assert "attention=flash" in capsys.readouterr().out

    suite = ElementTree.parse(tmp_path / "out" / "junit.xml").find("testsuite")
    assert len(suite.findall("testcase")) == int(suite.get("tests")) == len(report["checks"])
    assert len(suite.findall("testcase/skipped")) == report["skipped"]
    images = EventAccumulator(str(tmp_path / "out")).Reload().Tags()["images"]
    matrices = [f"gates/matrix/{name}" for name in ("bf16", "fp16", "fp32")]
    assert sorted(images) == ["gates/Verdict", *matrices]


def test_the_printed_command_reproduces_an_interaction(installed, gate, capsys):
    status, report = gate(*ONE_COMBINATION, "ops.attention=unsteady", "ops.recompute=on", "seed=3")
    assert status == 1
    assert report["culprits"] == [{"ops.attention": "unsteady", "ops.recompute": "on"}]
    (finding,) = report["findings"]
    assert finding["departure"]["op"] == "attention"
    status, again = reproduced(gate, capsys.readouterr().out)
    assert (status, again["passed"], again["failed"]) == (1, 0, 1)
    assert again["findings"][0]["failure"] == finding["failure"]


def test_the_printed_command_carries_a_plugins_options(installed, gate, capsys):
    assert gate("ops.swiglu=tuned", "gate.op=swiglu", "gate.case=odd")[0] == 0
    assert gate("ops.swiglu=tuned", "gate.op=swiglu", "plugins.planted.gain=1.001")[0] == 1
    status, again = reproduced(gate, capsys.readouterr().out)
    assert (status, again["passed"], again["failed"]) == (1, 0, 1)


def test_a_plugins_words_stay_text(installed, gate, tmp_path, capsys):
    assert gate("ops.swiglu=shouts", "gate.op=swiglu", "gate.case=odd")[0] == 1
    printed = capsys.readouterr().out
    assert "[/red] <b> &" in printed
    assert "\x1b[2J" not in printed
    failure = ElementTree.parse(tmp_path / "out" / "junit.xml").find("testsuite/testcase/failure")
    assert "[/red] <b> &" in failure.get("message")


def test_a_worker_that_dies_fails_one_check(installed, gate):
    _, report = gate(
        "ops.swiglu=dies",
        "gate.op=swiglu",
        "gate.case=one-*",
        "trainer.precision=fp32",
        "gate.workers=1",
    )
    assert [check.get("reason") for check in report["checks"]] == [
        "its process died with status 7",
        None,
    ]


def test_a_check_that_hangs_is_stopped(installed, gate):
    _, report = gate(
        "ops.swiglu=hangs",
        "gate.op=swiglu",
        "gate.case=odd",
        "trainer.precision=fp32",
        "gate.workers=1",
        "gate.timeout=1",
    )
    assert "gate.timeout=1" in report["checks"][0]["reason"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_equal_one_process(gate, strategy):
    ranks = "trainer.processes=2", f"trainer.strategy={strategy}", "trainer.micro_batch_size=1"
    status, report = gate(
        *ONE_COMBINATION, *ranks, "ops.attention=flash", "ops.recompute=on", "model.dropout=0.2"
    )
    assert (status, report["passed"]) == (0, 1)
    assert report["checks"][0]["settings"]["trainer.processes"] == 2


def test_ranks_that_draw_one_mask_are_caught(installed, gate):
    _, report = gate(
        *ONE_COMBINATION, "trainer.processes=2", "ops.dropout=one_mask", "model.dropout=0.2"
    )
    assert report["culprits"] == [
        {"ops.dropout": "one_mask", "model.dropout": 0.2, "trainer.processes": 2}
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["ops.dropout=fused"], "runs on cuda"),
        (["ops.attention=native", "trainer.precision=bf16"], "ops.attention=native can't"),
        (["ops.attention=typo"], "not installed"),
        (["gate.level=most"], "gate.level"),
        (["model._target_=no.Such"], "can't be imported"),
    ],
)
def test_a_users_mistake_is_no_green_run(gate, capsys, overrides, message):
    assert gate(*overrides) == (2, None)
    assert message in capsys.readouterr().err


def test_hydras_record_is_replaced_only_by_a_gate_that_ran_over_a_gate(gate, tmp_path):
    one_case, record = ("gate.op=swiglu", "gate.case=odd"), tmp_path / "out" / ".hydra"
    gate(*one_case, "seed=1")
    gate(*one_case, "seed=2")
    assert gate(*one_case, "seed=3", "ops.swiglu=fused")[0] == 2
    assert "seed=2" in (record / "overrides.yaml").read_text()
    (record / "hydra.yaml").write_text("hydra:\n  job:\n    name: train\n")
    assert gate(*one_case, "seed=4")[0] == 0
    assert "seed=2" in (record / "overrides.yaml").read_text()


def test_kernels_in_the_interpreter_are_labelled(tmp_path):
    pytest.importorskip("triton", minversion="3.7")
    selection = "ops.swiglu=fused", "gate.op=swiglu", "gate.case=odd", f"hydra.run.dir={tmp_path}"
    command = sys.executable, "-m", "orthotrain", "gate", "gate.interpreter=true", *selection
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Triton's interpreter" in printed
    report = json.loads((tmp_path / "gates.json").read_text())
    assert (report["interpreter"], report["passed"]) == (True, 2)


@pytest.mark.gpu
def test_a_captured_graph_draws_fresh_masks(gate):
    switches = "ops.attention=flash", "ops.dropout=fused", "trainer.cuda_graphs=true"
    status, report = gate(
        *ONE_COMBINATION, *switches, "model.dropout=0.2", "gate.workers=0", device="cuda"
    )
    assert (status, report["passed"]) == (0, 1)


def test_run_gates_leaves_the_process_as_it_was(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    config, seen = Config(ops={"swiglu": "fused"}, trainer=TrainerConfig(precision="fp32")), []
    gate = GateConfig(interpreter=True, op="swiglu", level="brief", workers=0)
    environment, registry = dict(os.environ), default_registry()
    torch.set_float32_matmul_precision("medium")
    try:
        report = run_gates(config, gate, progress=lambda result, total: seen.append(result.status))
        run_gates(gate=GateConfig(op="swiglu", level="brief", workers=0))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert report.interpreter
    assert "passed" in seen
    assert not report.failed
    assert dict(os.environ) == environment
    assert default_registry() is registry
