"""Each way to try an idea works as the manual writes it."""

import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tests.docs.test_run_pages import blocks
from tests.training.runs import SMALL, exit_status

COMMANDS = "".join(blocks("training", "sh", "Try an idea") + blocks("extending", "sh")).splitlines()


@pytest.fixture(autouse=True)
def _beside_the_pages_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.delitem(sys.modules, "ideas", raising=False)
    Path("ideas.py").write_text("\n\n".join(blocks("extending", "python")))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_runs(command):
    Path("rows.jsonl").write_text('{"text": "A short document."}\n' * 99)
    _, name, *settings = shlex.split(command)
    small = [*SMALL, "data.path=rows.jsonl"]
    assert exit_status(name, *settings, *small) == 0


def test_the_loop_saves_a_run_that_opens():
    runpy.run_path("ideas.py", run_name="__main__")
    assert exit_status("sample", "runs/mine", "--max-tokens", 1) == 0
