import subprocess
import sys

import pytest
import torch
from torch import nn

from orthotrain import Listener, Sites, Trainer, UsageError
from tests.training.runs import ROOT, assert_same_weights, curve, result, small_config


class Diary(Listener):
    def __init__(self):
        self.entries = []
        for event in (name for name in vars(Listener) if name.startswith("on_")):
            setattr(self, event, lambda run, *_, e=event: self.entries.append((e[3:], run.step)))


class Bigrams(nn.Module):
    """A user's own model, with tied PyTorch layers and no cache."""

    def __init__(self, config, ops):
        super().__init__()
        self.ops, self.site = ops, Sites().next()
        self.embedding = nn.Embedding(config.vocab_size, config.options["width"])
        self.head = nn.Linear(config.options["width"], config.vocab_size, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, targets=None, *, key=None):
        x = self.embedding(tokens)
        if self.training:
            x = self.ops.dropout(x, p=0.1, key=key.at(self.site))
        return self.head(x) if targets is None else self.ops.loss(x, self.head.weight, targets)


def test_a_listener_hears_each_event_in_order(tmp_path):
    diary = Diary()
    config = small_config(steps=5, log_every=2, eval_every=0, checkpoint_every=3, sample_tokens=2)
    Trainer(config, tmp_path, listeners=[diary]).fit()
    assert diary.entries == [
        *[("start", 0), ("step", 2), ("checkpoint", 3), ("step", 4), ("step", 5)],
        *[("validation", 5), ("checkpoint", 5), ("checkpoint", 5), ("sample", 5), ("end", 5)],
    ]


def test_a_scripts_own_listener_may_end_the_run(tmp_path):
    class Impatient(Listener):
        def on_step(self, run, metrics):
            raise TimeoutError("enough")

    with pytest.raises(TimeoutError):
        Trainer(small_config(), tmp_path, listeners=[Impatient()]).fit()
    assert (result(tmp_path)["status"], result(tmp_path)["error"]) == ("failed", "enough")


def test_a_users_own_model_trains_samples_and_resumes(tmp_path):
    config = small_config(sample_tokens=3)
    config.model._target_, config.model.options = f"{__name__}.Bigrams", {"width": 8}
    first = Trainer(config, tmp_path).fit()
    trainer = Trainer.resuming(tmp_path)
    trainer.config.trainer.steps = 30
    assert trainer.fit().val_loss < first.val_loss


def test_a_setting_changed_after_construction_is_still_checked(tmp_path):
    config = small_config()
    config.trainer.log_every = 0
    with pytest.raises(UsageError, match=r"trainer\.log_every=0"):
        Trainer(config, tmp_path).fit()


def test_compiled_checkpoints_are_plain_ones(tmp_path, monkeypatch):
    compile = torch.compile  # the wrapper and its prefix, with no wait for a C++ compiler
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile(model, backend="eager"))
    for name, compiled in ("compiled", True), ("plain", False):
        config = small_config(compile=compiled, steps=3)
        config.model._target_, config.model.options = f"{__name__}.Bigrams", {"width": 8}
        Trainer(config, tmp_path / name).fit()
    assert_same_weights(tmp_path / "compiled", tmp_path / "plain")


def test_a_script_trains_without_hydra(tmp_path):
    script = (
        "import sys, orthotrain\n"
        "from tests.training.runs import small_config\n"
        "assert orthotrain.Trainer(small_config(), sys.argv[1]).fit().status == 'finished'\n"
        "assert not {'hydra', 'omegaconf'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True)


def test_a_scalar_of_ones_own_reaches_every_listener(tmp_path):
    heard, with_metrics = [], {}

    class Probe(Listener):
        def on_start(self, run):
            run.log("probe/start", 1)

        def on_validation(self, run, loss):
            run.log("probe/step", torch.tensor(float(run.step), requires_grad=True))
            for tag, value in ("val/loss", 1), ("probe/many", torch.ones(2)), ("probe/no", None):
                with pytest.raises(UsageError, match=tag):
                    run.log(tag, value)

        def on_log(self, run, tag, value):
            heard.append((run.step, tag, value))

    class Released(Listener):
        def on_step(self, run, metrics):
            with_metrics[run.step] = {k: x for k, x in metrics.items() if k.startswith("probe/")}

    Trainer(small_config(steps=3, eval_every=2), tmp_path, listeners=[Probe(), Released()]).fit()
    assert heard == [(0, "probe/start", 1), (2, "probe/step", 2), (3, "probe/step", 3)]
    assert with_metrics == {1: {"probe/start": 1}, 2: {}, 3: {"probe/step": 2}}
    assert curve(tmp_path, "probe/start") == [(0, 1)]
    assert curve(tmp_path, "probe/step") == [(2, 2), (3, 3)]


def test_a_scalar_of_ones_own_cannot_mix_with_a_curve_of_the_runs(tmp_path):
    class Probe(Listener):
        def on_step(self, run, metrics):
            for tag in *metrics, "best/val_loss", "val/loss/books", "audit/rmsnorm", "losses/aux":
                with pytest.raises(UsageError, match=tag):
                    run.log(tag, 0)
                refused.add(tag.split("/")[0])

    refused, config = set(), small_config(steps=1, log_layers=True)
    Trainer(config, tmp_path, listeners=[Probe()]).fit()
    assert refused >= {"train", "best", "val", "audit", "grad_norm", "update_norm"}


def test_a_run_records_its_software_its_commit_and_its_tokens(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def record(name):
        Trainer(small_config(steps=2), tmp_path / name).fit()
        return result(tmp_path / name)

    monkeypatch.chdir(tmp_path)
    outside = record("outside")
    assert (outside["git_commit"], outside["tokens_seen"]) == (None, 2 * 4 * 16)
    assert outside["versions"]["torch"] == torch.__version__
    assert outside["versions"].keys() >= {"python", "orthotrain", "numpy"}
    (tmp_path / "model.py").write_text("a = 1")
    git("init")
    git("add", "model.py")
    git("commit", "-m", "Start")
    clean = record("clean")
    assert (clean["git_commit"], clean["git_dirty"]) == (git("rev-parse", "HEAD"), False)
    (tmp_path / "model.py").write_text("a = 22")
    assert record("dirty")["git_dirty"] is True


class Noisy(Bigrams):
    """It draws from PyTorch's own generator when it is built, trained and validated."""

    def forward(self, tokens, targets=None, *, key=None):
        x = nn.functional.dropout(self.embedding(tokens), 0.5)
        return self.head(x) if targets is None else self.ops.loss(x, self.head.weight, targets)


def test_the_seed_fixes_pytorchs_own_generator_at_each_step(tmp_path):
    class Meddler(Listener):
        def on_step(self, run, metrics):
            torch.rand(run.step)
            if run.step == 3:
                raise TimeoutError

    def fit(name, *listeners, **trainer):
        config = small_config(steps=6, checkpoint_every=2, **trainer)
        config.model._target_, config.model.options = f"{__name__}.Noisy", {"width": 8}
        torch.seed()
        Trainer(config, tmp_path / name, listeners=listeners).fit()

    fit("whole")
    with pytest.raises(TimeoutError):
        fit("parts", Meddler(), eval_every=1)
    Trainer.resuming(tmp_path / "parts").fit()
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")
    assert result(tmp_path / "parts")["val_loss"] == result(tmp_path / "whole")["val_loss"]
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")
