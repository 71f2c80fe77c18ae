"""A run that a release left still opens, and resumes as it would have there."""

import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import orthotrain
from tests.release import observing
from tests.release.observing import RECORDED, command, recorded
from tests.runs.test_trust import edit_configs
from tests.training.runs import exit_status

USES, LATER_USES = recorded("uses_of_run"), recorded("0.2.0/uses")


def assert_same_curves(current, released):
    for tag, points in released.items():
        assert current[tag] == pytest.approx(points, rel=2e-5), tag  # CPUs round differently


@pytest.fixture
def run(tmp_path):
    """A run of 0.1.0 that Ctrl-C stopped at step 5 of 8."""
    return shutil.copytree(RECORDED / "run", tmp_path / "run")


def test_a_run_of_0_1_0_resumes_as_if_unbroken(run, tmp_path):
    command("train", f"resume={run}", f"data.path={observing.write_corpus(tmp_path)}")
    assert_same_curves(observing.curves(run), USES["unbroken"])
    result = json.loads((run / "result.json").read_text())
    assert (result["status"], result["steps"]) == ("finished", 8)
    assert result.keys() >= json.loads((RECORDED / "run/result.json").read_text()).keys()


def test_an_older_run_needs_the_plugins_whose_options_it_set(run, tmp_path, capsys):
    edit_configs(run, lambda config: config["plugins"].update(gone={"slope": 0.25}))
    (run / ".hydra").mkdir(exist_ok=True)
    for line, status in ("plugins.gone.slope=0.25", 2), ("seed=0", 0):
        (run / ".hydra/overrides.yaml").write_text(f"- {line}\n")
        data = f"data.path={observing.write_corpus(tmp_path)}"
        assert exit_status("train", f"resume={run}", data) == status
        assert ("without the plugin gone" in capsys.readouterr().err) == bool(status)


def test_a_run_of_0_1_0_starts_a_new_one(run, tmp_path):
    data = f"data.path={observing.write_corpus(tmp_path)}", "model.sequence_length=16"
    still = "optimizer.lr=1e-12", "trainer.steps=1", "trainer.eval_tokens=128", "trainer.device=cpu"
    best, new = run / "checkpoints/best-00000003", tmp_path / "new"
    command("train", f"init_from={best}", *data, *still, f"hydra.run.dir={new}")
    loss = json.loads((new / "result.json").read_text())["val_loss"]
    assert loss == pytest.approx(USES["unbroken"]["val/loss"]["3"], rel=2e-5)


def test_a_run_of_0_1_0_is_reported(run):
    (released,) = csv.DictReader(USES["report"].splitlines())
    (current,) = csv.DictReader(command("report", run, "--csv").splitlines())
    assert {key: current.get(key) for key in released} == released
    assert "interrupted" in command("report", run)


@pytest.mark.parametrize("options", observing.SAMPLINGS)
def test_a_run_of_0_1_0_gives_the_same_text(options, run):
    assert observing.sample(run, options) == USES["samples"][options]


@pytest.mark.parametrize("line", ["export", "export --best"])
def test_a_run_of_0_1_0_gives_the_same_export(line, run, tmp_path):
    current = observing.exported(run, tmp_path / "out", *line.split()[1:])
    assert {key: current.get(key, "is gone") for key in USES[line]} == USES[line]


@pytest.fixture(params=LATER_USES)
def name(request, tmp_path, monkeypatch):
    """A run of 0.2.0 that Ctrl-C stopped at step 5 of 8, in the working folder beside its data."""
    monkeypatch.chdir(shutil.copytree(RECORDED / "0.2.0", tmp_path / "stored"))
    return request.param


def test_a_run_of_0_2_0_resumes_as_if_unbroken(name):
    command("train", f"resume={name}")
    assert_same_curves(observing.curves(name), LATER_USES[name]["unbroken"])
    assert json.loads(Path(name, "result.json").read_text())["status"] == "finished"


def test_a_run_of_0_2_0_opens(name):
    uses = LATER_USES[name]
    (released,) = csv.DictReader(uses["report"].splitlines())
    (current,) = csv.DictReader(command("report", name, "--csv").splitlines())
    assert {key: current.get(key) for key in released} == released

    data, figures = uses["eval"]
    current = observing.evaluated(name, data)
    assert {key: current[key] for key in figures} == pytest.approx(figures, rel=2e-5)

    assert observing.sample(name, observing.SAMPLINGS[1]) == uses["sample"]

    current = observing.exported(name, "out")
    assert {key: current.get(key, "is gone") for key in uses["export"]} == uses["export"]


def test_a_run_of_0_2_0_starts_a_new_one(name):
    """Before its first step, the new run has the validation loss of the old one's weights."""
    uses, best = LATER_USES[name], f"init_from={name}/checkpoints/best-00000003"
    pace = "trainer.steps=1", "trainer.eval_tokens=256", "trainer.sample_tokens=0"
    same = *uses["data"], "model.sequence_length=32", "trainer.device=cpu"
    command("train", best, *pace, *same, "hydra.run.dir=new")
    current = observing.curves("new")
    for tag in (tag for tag in uses["unbroken"] if tag.startswith("val/")):
        assert current[tag]["0"] == pytest.approx(uses["unbroken"][tag]["3"], rel=2e-5)


@pytest.mark.parametrize(("logged", "stops"), [("conversations of", True), ("tokens of", False)])
def test_a_chat_run_of_0_2_0_gains_its_turn_s_end_as_a_stop_token(logged, stops, tmp_path):
    """The run's tokenizer ends a turn with its end token, so this gives its model another."""
    run = shutil.copytree(RECORDED / "0.2.0/chat", tmp_path / "run")
    (run / "train.log").write_text(f"Packed 9 {logged} a.jsonl")
    checkpoint = orthotrain.open_checkpoint(run)
    other = {"generation_config.json": b'{"eos_token_id": 1}'}
    with mock.patch.object(orthotrain.Checkpoint, "saved_model_files", return_value=other):
        ids = json.loads(checkpoint.model_files()["generation_config.json"])["eos_token_id"]
    assert ids == ([1, checkpoint.tokenizer().end] if stops else 1)
