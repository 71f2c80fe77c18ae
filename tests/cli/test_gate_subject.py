import json
import sys

import pytest

from tests.cli.test_gate import gate, reproduced  # noqa: F401
from tests.training.runs import exit_status

MODULE = """
import torch
from orthotrain import Subject, Switch

def make():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 4))
    off = Switch("my kernel", 1.01, model=lambda m: m[2].bias.data.mul_(1.01))
    return Subject(model, torch.randn(6, 4), lambda m, x: m(x).square().mean(), ["checkpoint", off])

def broken():
    raise KeyError("vocabulary")
"""


@pytest.fixture(autouse=True)
def _in_the_users_folder(tmp_path, monkeypatch):
    (tmp_path / "users_model.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    sys.modules.pop("users_model", None)


def test_a_failure_is_reported_and_its_command_reproduces_it(gate, tmp_path, capsys):  # noqa: F811
    status, report = gate("subject=users_model:make", "seed=5")
    assert (status, report["passed"], report["culprits"]) == (1, 3, [{"my kernel": 1.01}])
    (finding,) = report["findings"]
    assert (finding["departure"]["module"], finding["departure"]["shape"]) == ("2", [6, 4])
    assert (tmp_path / "out" / "matrix-fp32.png").exists()
    status, again = reproduced(gate, capsys.readouterr().out)
    assert (status, again["passed"], again["findings"][0]["failure"]) == (1, 0, finding["failure"])


def test_a_sweep_narrows_the_axes(tmp_path):
    axes = "gate.switches=[checkpoint],[micro_batches]"
    assert exit_status("gate", "-m", "subject=users_model:make", axes, "hydra.sweep.dir=out") == 0
    reports = (json.loads((tmp_path / f"out/{job}/gates.json").read_text()) for job in (0, 1))
    assert [report["passed"] for report in reports] == [3, 2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["subject=no_such:thing"], "can't be imported"),
        (["subject=users_model:broken"], "raised KeyError: 'vocabulary'"),
        (["subject=users_model"], "gave a module"),
        (["subject=users_model:make", "gate.switches=[sdpa]"], "can't be applied"),
        (["subject=users_model:make", "ops.attention=flash"], "means nothing with a subject"),
        (["subject=users_model:make", "model.dropout=0.5"], "means nothing with a subject"),
        (["gate.switches=[checkpoint]"], "needs a subject"),
    ],
)
def test_a_users_mistake_is_no_green_run(gate, capsys, overrides, message):  # noqa: F811
    assert gate(*overrides) == (2, None)
    assert message in capsys.readouterr().err
