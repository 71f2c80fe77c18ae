"""The examples on the pages about running and configuring work as they are written."""

import re
from pathlib import Path

import pytest
import torch
import yaml

from tests.training.runs import ROOT, exit_status


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language, section=None):
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    if section:
        text = text.split(f"\n## {section}\n")[1].partition("\n## ")[0]
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def test_a_script_trains_a_run_and_another_samples_from_it():
    (training,) = blocks("training", "python")
    exec(compile(training, "training.md", "exec"), {})
    Path("runs/script").rename("runs/tuned")
    (sampling,) = blocks("finetuning", "python", "Score it")
    exec(compile(sampling, "finetuning.md", "exec"), names := {})
    assert names["model"](torch.tensor([names["prompt"]])).shape == (1, 4, 256)


def test_the_example_experiment_composes(capsys):
    (example,) = blocks("config", "yaml")
    Path("my_conf/experiment").mkdir(parents=True)
    Path("my_conf/experiment/mine.yaml").write_text(example)
    assert exit_status("train", "--config-dir", "my_conf", "experiment=mine", "--cfg", "job") == 0
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["width"], model["dropout"]) == (384, 0.2)
