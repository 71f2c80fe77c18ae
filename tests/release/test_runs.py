"""Training gives the release's numbers, and a run that the release left is still of use."""

import csv
import json
import shutil

import pytest

from tests.release import observing
from tests.release.observing import RECORDED, command, recorded

USES = recorded("uses_of_run")


def assert_same_curves(current, released):
    for tag, points in released.items():
        assert current[tag] == pytest.approx(points, rel=2e-5), tag  # CPUs round differently


@pytest.mark.parametrize("model", observing.MODELS)
def test_a_run_with_dropout_has_the_released_curves(model, tmp_path):
    assert_same_curves(observing.short_run(tmp_path, model), recorded("curves")[model])


@pytest.fixture
def run(tmp_path):
    """A run that Ctrl-C stopped at step 5 of 8."""
    return shutil.copytree(RECORDED / "run", tmp_path / "run")


def test_a_released_run_resumes_as_if_unbroken(run, tmp_path):
    command("train", f"resume={run}", f"data.path={observing.write_corpus(tmp_path)}")
    assert_same_curves(observing.curves(run), USES["unbroken"])
    result = json.loads((run / "result.json").read_text())
    assert (result["status"], result["steps"]) == ("finished", 8)
    assert result.keys() >= json.loads((RECORDED / "run/result.json").read_text()).keys()


def test_a_released_run_starts_a_new_one(run, tmp_path):
    data = f"data.path={observing.write_corpus(tmp_path)}", "model.sequence_length=16"
    still = "optimizer.lr=1e-12", "trainer.steps=1", "trainer.eval_tokens=128", "trainer.device=cpu"
    best, new = run / "checkpoints/best-00000003", tmp_path / "new"
    command("train", f"init_from={best}", *data, *still, f"hydra.run.dir={new}")
    loss = json.loads((new / "result.json").read_text())["val_loss"]
    assert loss == pytest.approx(USES["unbroken"]["val/loss"]["3"], rel=2e-5)


def test_a_released_run_is_reported(run):
    (released,) = csv.DictReader(USES["report"].splitlines())
    (current,) = csv.DictReader(command("report", run, "--csv").splitlines())
    assert {key: current.get(key) for key in released} == released
    assert "interrupted" in command("report", run)


@pytest.mark.parametrize("options", observing.SAMPLINGS)
def test_a_released_run_gives_the_same_text(options, run):
    assert observing.sample(run, options) == USES["samples"][options]


@pytest.mark.parametrize("line", ["export", "export --best"])
def test_a_released_run_gives_the_same_export(line, run, tmp_path):
    current = observing.exported(run, tmp_path / "out", *line.split()[1:])
    assert {key: current.get(key, "is gone") for key in USES[line]} == USES[line]
