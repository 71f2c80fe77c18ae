"""The examples on the pages about running and configuring work as they are written."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import yaml

from tests.training.runs import ROOT, exit_status


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


@pytest.mark.parametrize("page", ["runs", "evaluating", "huggingface"])
def test_the_python_example_runs(page):
    (example,) = blocks(page, "python")
    exec(compile(example, f"{page}.md", "exec"), {"__name__": "__main__"})


def test_the_examples_of_the_seams_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "ideas", ideas := ModuleType("ideas"))
    exec(compile("\n".join(blocks("seams", "python")), "seams.md", "exec"), vars(ideas))
    assert exit_status("sample", "runs/mine", "--max-tokens", 1) == 0


def test_the_example_experiment_composes(capsys):
    (example,) = blocks("config", "yaml")
    Path("my_conf/experiment").mkdir(parents=True)
    Path("my_conf/experiment/mine.yaml").write_text(example)
    assert exit_status("train", "--config-dir", "my_conf", "experiment=mine", "--cfg", "job") == 0
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["width"], model["dropout"]) == (384, 0.2)
