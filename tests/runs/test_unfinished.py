"""A run that didn't end well is never taken for a trained model."""

import csv
import json
import shutil
import signal

import pytest

from orthotrain import Listener, Trainer, UsageError, load_model
from tests.training.runs import exit_status, result, small_config, write_corpus
from tests.training.scripted import train


class At(Listener):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run, metrics):
        if run.step == self.step:
            self.action(run.folder)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "squares.txt")


@pytest.fixture
def outcomes(text, tmp_path, capsys):
    """The exit status and the output of each command that opens a run."""

    def run_all(run, *flags):
        quick = "trainer.steps=1", "trainer.sample_tokens=0", "trainer.eval_tokens=16"
        new = f"init_from={run}", f"data.path={text}", f"hydra.run.dir={tmp_path / 'new'}"
        lines = [
            ("eval", run, "--data", text, *flags),
            ("sample", run, "--max-tokens=1", *flags),
            ("export", run, tmp_path / "out", *flags),
            *[("train", *new, *quick)] * (not flags),
        ]
        for line in lines:
            capsys.readouterr()
            yield exit_status(*line), "".join(capsys.readouterr())
        for name in "new", "out":
            shutil.rmtree(tmp_path / name, ignore_errors=True)

    return run_all


@pytest.mark.parametrize("state", ["was killed", "has failed"])
def test_a_run_that_ended_badly_opens_only_by_a_checkpoints_path(state, outcomes, tmp_path):
    run = tmp_path / "copy"
    kill = At(6, lambda folder: shutil.copytree(folder, run))
    Trainer(small_config(checkpoint_every=4, eval_every=3), tmp_path / "a", listeners=[kill]).fit()
    if state == "has failed":
        (run / "result.json").write_text(json.dumps(result(run) | {"status": "failed"}))
    for flags, name in ([], "step-00000004"), (["--best"], "best-00000003"):
        for status, said in outcomes(run, *flags):
            assert status == 2
            assert state in said
            assert str(run / "checkpoints" / name) in said
    with pytest.raises(UsageError, match=state):
        load_model(run)
    for status, said in outcomes(run / "checkpoints/step-00000004"):
        assert (status, "step 4 of 8, unfinished" in said) == (0, True)


def test_a_run_that_is_still_training_is_refused(tmp_path):
    def load(folder):
        with pytest.raises(UsageError, match="is still running") as refusal:
            load_model(folder)
        refusals.append(str(refusal.value))

    refusals = []
    Trainer(small_config(checkpoint_every=4), tmp_path, listeners=[At(6, load)]).fit()
    assert "step-00000004" in refusals[0]


def test_an_interrupted_run_opens_where_it_stood_and_says_so(outcomes, tmp_path):
    run, stop = tmp_path / "run", At(4, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        Trainer(small_config(checkpoint_every=2), run, listeners=[stop]).fit()
    for status, said in outcomes(run):
        assert (status, "step 5 of 8, unfinished" in said) == (0, True)
    shutil.rmtree(run / "checkpoints/step-00000005")  # as if a second Ctrl-C had cut the save short
    with pytest.raises(UsageError, match="no sound checkpoint of its last step"):
        load_model(run)


@pytest.mark.parametrize("status", ["finished", "stopped"])
def test_a_run_that_ended_well_opens_at_its_last_step_or_not_at_all(status, outcomes, tmp_path):
    run = train(tmp_path / "run", "trainer.checkpoint_every=4")
    (run / "result.json").write_text(json.dumps(result(run) | {"status": status}))
    assert all(status == 0 and "unfinished" not in said for status, said in outcomes(run))
    (run / "checkpoints/step-00000008/model.safetensors").write_bytes(b"")
    with pytest.raises(UsageError, match="step-00000004"):
        load_model(run)


@pytest.mark.parametrize("loss", [104.0, float("nan")])
def test_a_diverged_run_that_release_0_2_0_called_finished_is_refused(
    loss, outcomes, tmp_path, capsys
):
    stored = result(run := train(tmp_path / "run")) | {"train_loss": loss, "val_loss": loss}
    del stored["first_loss"]
    (run / "result.json").write_text(json.dumps(stored))
    assert all(status == 2 and "diverged" in said for status, said in outcomes(run))
    exit_status("report", run, "--csv")
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (row["status"], row["val_loss"], row["best_val_loss"]) == ("failed", "", "")


@pytest.mark.parametrize(("val_loss", "expected"), [(9.0, 0), (104.0, 2)])
def test_an_old_run_that_only_overfit_still_opens(val_loss, expected, outcomes, tmp_path):
    stored = result(run := train(tmp_path / "run")) | {"train_loss": 0.05, "val_loss": val_loss}
    del stored["first_loss"]
    (run / "result.json").write_text(json.dumps(stored))
    assert {status for status, _ in outcomes(run)} == {expected}


def test_a_fine_tune_never_gives_the_weights_that_it_started_from(outcomes, text, tmp_path):
    base, killed = train(tmp_path / "base", "optimizer.lr=0.02"), tmp_path / "killed"
    config = small_config()
    config.init_from, config.data.path, config.optimizer.lr = str(base), str(text), 0.0
    kill = At(4, lambda folder: shutil.copytree(folder, killed))
    Trainer(config, tmp_path / "tuned", listeners=[kill]).fit()
    for flags in [], ["--best"]:
        for status, said in outcomes(killed, *flags):
            assert (status, "best-00000000" in said) == (2, False)
    for status, said in outcomes(tmp_path / "tuned", "--best"):
        assert (status, "never improved" in said) == (2, True)


@pytest.mark.parametrize("content", ['{"accuracy": 1}', '{"status": "failed"}', "[1]", "notes"])
def test_a_users_own_result_is_left_alone(content, tmp_path):
    (tmp_path / "0").mkdir()
    (file := tmp_path / "0/result.json").write_text(content)
    for resuming in [], ["resume=auto"]:
        train(file.parent, *resuming, status=2)
    assert exit_status("train", "-m", "optimizer.lr=-1", f"hydra.sweep.dir={tmp_path}") == 2
    assert file.read_text() == content
