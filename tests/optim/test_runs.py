"""Optimizers in whole runs: through the command, from a plugin, and under preflight and audits."""

import pytest
import torch

from orthotrain import Listener, Registry, Trainer, hookimpl
from orthotrain.ops.weight_copies import WeightCopies
from tests.docs.test_run_pages import blocks
from tests.optim import own
from tests.training.runs import (
    assert_same_weights,
    curve,
    exit_status,
    last_checkpoint,
    result,
    small_config,
)
from tests.training.saboteur import installing
from tests.training.scripted import resume, train


@pytest.fixture
def plugin(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ORTHOTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
    with installing(own.__name__, tmp_path_factory.mktemp("site"), monkeypatch):
        yield


def test_the_manuals_optimizer_and_schedule_train(site):
    (example,) = blocks("extending", "python", "A schedule or an optimizer")
    hook = "@orthotrain.hookimpl\ndef orthotrain_optimizers():\n    return {'signum': Signum}\n"
    site.write("mine", example + hook)
    choices = "optimizer.name=signum", "optimizer.schedule=plugin_mine.inverse_root"
    run = train(site.folder / "run", *choices, "+optimizer.options.momentum=0.5")
    assert [rate for _, rate in curve(run, "train/lr")] == pytest.approx(
        [1e-3 * step**-0.5 for step in range(1, 9)]
    )
    assert curve(run)[-1][1] < curve(run)[0][1]


class Watching(Listener):
    def on_start(self, run):
        self.before, self.seen = self.weights(run), []

    def on_step(self, run, metrics):
        after = self.weights(run)
        self.seen.append((metrics, {name: after[name] - x for name, x in self.before.items()}))
        self.before = after

    def weights(self, run):
        return {name: x.detach().clone() for name, x in run.model.named_parameters()}


def test_the_logged_rate_and_norms_are_those_of_the_step(tmp_path):
    """Plain descent moves each weight by the rate times its gradient."""
    config, watching = small_config(log_layers=True), Watching()
    settings = {"name": "torch.optim.SGD", "schedule": "wsd", "decay_fraction": 0.5, "lr": 0.5}
    vars(config.optimizer).update(settings, warmup_steps=2, weight_decay=0, clip_norm=0)
    config.optimizer.groups = [{"match": "norm.weight", "frozen": True}]
    Trainer(config, tmp_path, listeners=[watching]).fit()
    assert len({metrics["train/lr"] for metrics, _ in watching.seen}) == 6
    for metrics, changes in watching.seen:
        assert not changes["norm.weight"].any()
        for layer in "embedding", "blocks.0", "blocks.1":
            parts = [x.flatten() for name, x in changes.items() if name.startswith(layer)]
            moved = torch.cat(parts).norm().item()
            assert metrics[f"update_norm/{layer}"] == pytest.approx(moved, rel=1e-4)
            gradient = metrics[f"grad_norm/{layer}"]
            assert metrics["train/lr"] * gradient == pytest.approx(moved, rel=1e-3)


@pytest.mark.usefixtures("plugin")
def test_a_run_resumes_with_its_choices_and_refuses_others(tmp_path, capsys):
    choices = "optimizer.name=quirky", "+optimizer.options.memory=3", "optimizer.schedule=constant"
    choices += ("optimizer.groups=[{match: embedding, lr_scale: 2}]",)
    train(tmp_path / "whole", *choices)
    run = train(tmp_path / "broken", *choices, "trainer.steps=4")
    for change in "optimizer.groups=[]", "+optimizer.options.memory=2", "optimizer.schedule=wsd":
        resume(run, change, status=2)
        assert "that alters the maths" in capsys.readouterr().err
    resume(run, "trainer.steps=8")
    assert_same_weights(tmp_path / "whole", run)
    assert "state/embedding/rows/0" in last_checkpoint(run).optimizer_state()


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize(
    ("name", "op"), [("adamw", "adamw"), ("muon", "muon"), ("descent", "descend")]
)
def test_an_audit_checks_the_update_and_changes_no_bit(name, op, tmp_path):
    train(tmp_path / "off", f"optimizer.name={name}")
    train(tmp_path / "on", f"optimizer.name={name}", "trainer.audit_every=4")
    assert [step for step, _ in curve(tmp_path / "on", f"audit/{op}")] == [1, 4, 8]
    assert_same_weights(tmp_path / "off", tmp_path / "on")


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize(
    ("settings", "error"),
    [
        (["optimizer.name=muon", "ops.muon=at_48_rows"], "At the run's own size"),
        (["optimizer.name=descent", "ops.descend=past_1000"], "At the run's own size"),
        (["ops.adamw=slips", "trainer.audit_every=2"], "The audit of step 4 failed for ops.adamw"),
    ],
)
def test_a_wrong_update_stops_the_run_and_can_be_replayed(settings, error, tmp_path):
    assert error in result(train(tmp_path, *settings, status=1))["error"]
    (saved,) = tmp_path.glob("audits/*")
    assert exit_status("replay", saved) == 1
    assert exit_status("replay", saved, "--implementation", "composed") == 0


@pytest.mark.usefixtures("plugin")
def test_a_named_update_must_be_the_optimizers(tmp_path, capsys):
    train(tmp_path / "refused", "ops.descend=sound", "trainer.preflight=false", status=2)
    assert "optimizer.name=adamw never calls ops.descend" in capsys.readouterr().err
    train(tmp_path / "run", "ops.descend=sound", "optimizer.name=descent")
    assert exit_status("gate", "ops.adamw=torch", f"hydra.run.dir={tmp_path / 'gate'}") == 0


@pytest.mark.parametrize("offer", [[own.Quirky], {"a": print}, {"muon": own.Quirky}])
def test_a_plugins_bad_offer_is_reported(offer):
    class Plugin:
        orthotrain_optimizers = staticmethod(hookimpl(lambda: offer))

    (problem,) = Registry({"bad": Plugin}).problems
    assert "orthotrain_optimizers must" in problem or "is reserved" in problem


class Shrinking(Listener):
    """Changes a weight in the way that leaves no mark on the tensor."""

    def shrink(self, run, *_):
        run.model.blocks[0].attention.out.data.mul_(0.5)

    on_start = on_step = on_audit = on_validation = on_checkpoint = shrink


class Hooking(Listener):
    def on_validation(self, run, loss):
        run.model.register_forward_pre_hook(lambda *_: Shrinking().shrink(run))


@pytest.mark.parametrize("listener", [Shrinking, Hooking])
def test_a_weight_that_other_code_changes_leaves_no_stale_copy(listener, tmp_path, monkeypatch):
    config = small_config(precision="bf16", log_every=5, eval_every=4)
    config.trainer.audit_every = 0 if listener is Hooking else 7
    Trainer(config, tmp_path / "copies", listeners=[listener()]).fit()
    monkeypatch.setattr(WeightCopies, "of", lambda *_: None)
    Trainer(config, tmp_path / "casts", listeners=[listener()]).fit()
    assert_same_weights(tmp_path / "copies", tmp_path / "casts")
