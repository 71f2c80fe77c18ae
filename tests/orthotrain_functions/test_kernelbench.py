import json

import pytest

from tests.training.runs import exit_status

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, 3)

    def forward(self, x):
        return self.linear(x.relu())

def get_inputs():
    return [torch.rand(5, 16)]

def get_init_inputs():
    return [16]
"""
SOLUTION = """
import os, torch

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3, width))
        self.bias = torch.nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return {} @ self.weight.T + self.bias
"""


def gate_solution(folder, expression, *settings, problem=PROBLEM):
    (folder / "problem.py").write_text(problem)
    (folder / "solution.py").write_text(SOLUTION.format(expression))
    subject = f"subject=kernelbench:{folder}/problem.py:{folder}/solution.py"
    return exit_status("gate", subject, f"hydra.run.dir={folder}/gate", *settings)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("expression", "failure"),
    [("x.relu()", None), ("(x[(x[:, 0] + 999).long()] if len(x) > 5 else x.relu())", "CUDA")],
)
def test_a_crash_on_the_gpu_is_a_verdict(expression, failure, tmp_path):
    assert gate_solution(tmp_path, expression, "trainer.device=cuda") == bool(failure)
    findings = json.loads((tmp_path / "gate/gates.json").read_text())["findings"]
    assert [failure in one["failure"] for one in findings] == [True] * bool(failure)


@pytest.mark.parametrize(
    ("expression", "failure"),
    [
        ("x.clamp(min=0)", None),
        ("x", "output: error"),  # right on the problem's own inputs
        ("(os._exit(0) if len(x) > 5 else x.relu())", "exited with 0"),
        pytest.param("(x", "SyntaxError", marks=pytest.mark.slow),
    ],
)
def test_a_kernelbench_solution_gets_a_verdict(expression, failure, tmp_path):
    assert gate_solution(tmp_path, expression, "gate.level=brief") == bool(failure)
    findings = json.loads((tmp_path / "gate/gates.json").read_text())["findings"]
    assert [failure in one["failure"] for one in findings] == [True] * bool(failure)


def test_a_broken_problem_is_not_blamed_on_the_solution(tmp_path):
    assert gate_solution(tmp_path, "x", problem="import torch") == 2
    assert exit_status("gate", "subject=kernelbench:one.py", f"hydra.run.dir={tmp_path}/a") == 2
