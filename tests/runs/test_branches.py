import json
import shutil

import pytest
import torch

import orthotrain
from orthotrain import Config, OptimizerConfig, Session, Trainer, TrainerConfig, UsageError
from tests.release import observing
from tests.training.runs import (
    ROOT,
    assert_same_weights,
    checkpoints,
    curve,
    exit_status,
    result,
    resume,
    train,
    write_corpus,
)

WSD = "optimizer.schedule=wsd", "optimizer.warmup_steps=2", "optimizer.lr=0.01", "seed=3"


class Shrink(orthotrain.Callback):
    calls = 0

    def on_update(self, run):
        self.calls += 1
        run.model.embedding.data *= 1 - 0.001 * self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def branch(folder, source, *overrides, status=0):
    argv = "train", f"branch_from={source}", f"hydra.run.dir={folder}", *overrides
    assert exit_status(*argv) == status
    return folder


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    keeping = "trainer.keep_every=4", "trainer.checkpoint_every=3", "trainer.keep_checkpoints=1"
    return train(tmp_path_factory.mktemp("trunk"), *WSD, "trainer.steps=14", *keeping)


@pytest.fixture(scope="module")
def middle(trunk):
    return trunk / "checkpoints/step-00000004"


def test_with_no_change_a_branch_continues_and_leaves_its_trunk_alone(trunk, middle, tmp_path):
    assert checkpoints(trunk)[1:] == [f"step-{step:08d}" for step in (4, 8, 12, 14)]
    before = files(trunk)
    assert_same_weights(branch(tmp_path / "a", middle), trunk)
    assert curve(tmp_path / "a") == curve(trunk)
    assert result(tmp_path / "a")["flops"] == result(trunk)["flops"]
    Trainer(Config(branch_from=str(middle)), tmp_path / "b").fit()
    assert_same_weights(tmp_path / "b", trunk)
    branch(trunk, middle, "resume=auto", status=2)
    assert files(trunk) == before


@pytest.mark.parametrize("optimizer", ["muon", "torch.optim.AdamW"])
def test_a_cooldown_equals_a_run_that_was_planned_for_its_length(optimizer, tmp_path):
    settings = *WSD, f"optimizer.name={optimizer}", f"trainer.callbacks=[{__name__}.Shrink]"
    cooldown = "trainer.steps=8", "optimizer.decay_fraction=0.5"
    trunk = train(tmp_path / "trunk", *settings, "trainer.steps=100", "trainer.pause_at=4")
    assert result(trunk)["status"] == "paused"
    planned = train(tmp_path / "planned", *settings, *cooldown)
    source = trunk / "checkpoints/step-00000004"
    assert_same_weights(branch(tmp_path / "a", source, *cooldown), planned)
    assert curve(tmp_path / "a") == curve(planned)
    # A stock optimizer's saved state has its settings too, which must give way.
    other = branch(tmp_path / "b", source, *cooldown, "optimizer.weight_decay=0.5")
    assert result(other)["val_loss"] != result(planned)["val_loss"]


@pytest.mark.slow
def test_ranks_pause_and_branch_exactly(tmp_path):
    settings = *WSD, "trainer.processes=2", "trainer.strategy=fsdp"
    trunk = train(tmp_path / "trunk", *settings, "trainer.pause_at=3")
    source = trunk / "checkpoints/step-00000003"
    assert_same_weights(branch(tmp_path / "a", source), train(tmp_path / "whole", *settings))


def test_a_branch_keeps_its_place_in_the_data_at_another_batch_size(trunk, middle, tmp_path):
    def samples(session, steps):
        return torch.cat([session.batch(step).tokens for step in steps])

    plain = Session(Config(branch_from=str(middle)))
    larger = Session(Config(branch_from=str(middle), trainer=TrainerConfig(batch_size=12)))
    assert (larger.steps_taken, larger.config.seed, larger.config.optimizer.lr) == (4, 3, 0.01)
    assert torch.equal(samples(larger, [5, 6]), samples(plain, range(5, 11)))
    larger.step()
    twig = Config(branch_from=str(larger.save(tmp_path)), trainer=TrainerConfig(batch_size=2))
    assert torch.equal(samples(Session(twig), [6, 7]), samples(plain, [8]))


def test_a_branch_may_change_data_length_and_rope_and_resumes_exactly(middle, tmp_path):
    changes = [
        f"data.path={write_corpus(tmp_path / 'other.txt')}",
        "model.sequence_length=32",
        "model.rope_scaling={rope_type:linear,factor:2}",
        "trainer.batch_size=3",
        "optimizer.lr=1e-3",  # the default, which the trunk doesn't have
        f"trainer.callbacks=[{__name__}.Shrink]",
    ]
    whole = branch(tmp_path / "whole", middle, *changes)
    assert result(whole)["tokens_seen"] == 4 * 4 * 16 + 10 * 3 * 32
    assert orthotrain.read_run(whole).settings["optimizer.lr"] == 1e-3
    broken = branch(tmp_path / "broken", middle, *changes, "trainer.pause_at=6")
    branch(broken, middle, *changes, "resume=auto", "trainer.pause_at=9")
    resume(broken)
    assert_same_weights(broken, whole)
    assert curve(broken) == curve(whole)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.width=32", "don't fit the model"),
        ("model.layers=3", "don't fit the model"),
        ("optimizer.name=muon", "init_from="),
        ("trainer.steps=4", "leaves the branch no step"),
        ("init_from={trunk}", "Leave one of them out"),
        ("resume={trunk}", "Leave one of them out"),
        ("branch_from={trunk}/checkpoints/best-00000014", "has weights alone"),
        ("branch_from={trunk}/checkpoints/step-00000005", "trainer.keep_every"),
    ],
)
def test_what_a_branch_cannot_be_is_refused(setting, message, trunk, middle, tmp_path, capsys):
    branch(tmp_path, middle, setting.format(trunk=trunk), status=2)
    assert message in capsys.readouterr().err


def test_data_that_changed_under_its_path_is_refused(tmp_path, capsys):
    trunk = train(tmp_path / "trunk", f"data.path={write_corpus(tmp_path / 'a.txt')}")
    write_corpus(tmp_path / "a.txt", lines=50)
    branch(tmp_path / "branch", trunk, "trainer.steps=9", status=2)
    assert "no longer gives the tokens" in capsys.readouterr().err


def test_code_that_came_with_a_trunk_runs_only_on_trust(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(trunk := tmp_path / "trunk")
    trunk.mkdir()
    (trunk / "came_with_it.py").write_text("def flat(step, steps):\n    return 1.0\n")
    train(trunk, "optimizer.schedule=came_with_it.flat")
    branch(tmp_path / "a", trunk, "trainer.steps=9", status=2)
    assert "trust_code=true" in capsys.readouterr().err
    with pytest.raises(UsageError, match="inside the run's folder"):
        Session(Config(branch_from=str(trunk), trainer=TrainerConfig(steps=9)))
    own = OptimizerConfig(schedule="constant")
    Session(Config(branch_from=str(trunk), trainer=TrainerConfig(steps=9), optimizer=own))
    branch(tmp_path / "a", trunk, "trainer.steps=9", "trust_code=true")


def test_a_run_of_the_first_release_can_be_a_trunk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    observing.write_corpus(tmp_path)
    old = shutil.copytree(ROOT / "tests/release/recorded/run", tmp_path / "old")
    steps = f"trainer.steps={json.loads((old / 'result.json').read_text())['steps'] + 2}"
    branch(tmp_path / "branch", old, steps)
    resume(old, steps)
    assert_same_weights(tmp_path / "branch", old)
