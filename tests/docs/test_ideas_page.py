"""Each route on the page "Try an idea" works as it is written."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.docs.test_run_pages import blocks
from tests.training.runs import SMALL, exit_status

COMMANDS = [line for block in blocks("ideas", "sh") for line in block.splitlines()]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_runs_beside_the_pages_file(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.delitem(sys.modules, "ideas", raising=False)
    Path("ideas.py").write_text("\n\n".join(blocks("ideas", "python")))
    Path("rows.jsonl").write_text('{"text": "A short document."}\n' * 99)
    _, name, *settings = shlex.split(command)
    small = [*SMALL, "data.path=rows.jsonl"]
    assert exit_status(name, *settings, *small) == 0
