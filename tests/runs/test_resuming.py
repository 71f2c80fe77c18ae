import sys
from dataclasses import fields

import pytest
import torch

from orthotrain import (
    AddNorm,
    Block,
    Config,
    DataConfig,
    ModelConfig,
    OptimizerConfig,
    Registry,
    Trainer,
    TrainerConfig,
    UsageError,
    load_model,
)
from orthotrain.config import must_stay_equal
from tests.runs.test_trust import edit_configs
from tests.training.runs import assert_same_weights, checkpoints, curve, result, small_config
from tests.training.scripted import resume, train

PLUGIN = """
from dataclasses import dataclass

@dataclass
class Options:
    slope: float = orthotrain.choice(0.5)
    sizes: list[int] = orthotrain.choice(factory=lambda: [1, 2])
    tile: int = 16

@hookimpl
def orthotrain_options(): return Options
"""


def test_every_setting_is_declared_a_switch_or_a_choice():
    schemas = Config, ModelConfig, DataConfig, OptimizerConfig, TrainerConfig
    unmarked = [one.name for schema in schemas for one in fields(schema) if not one.metadata]
    assert unmarked == ["data", "trainer", "plugins"]  # the sections that hold both kinds


def test_a_resume_keeps_the_settings_that_decide_the_maths():
    config = Config(model=ModelConfig(options={"a": {"b": 1}}), ops={"loss": "fused"})
    for key in [*config.settings(), "model.of_a_later_release", "plugins.gone.option"]:
        kept = key.startswith(
            (
                "model.",
                "adapter.",
                "objective.",
                "optimizer.",
                "data.weights",
                "data.shuffle",
                "data.document_masks",
            )
        )
        kept |= key in ("seed", "trainer.batch_size", "trainer.own_masks", "trainer.callbacks")
        assert must_stay_equal(key, {}) == kept, key


def test_a_plugins_option_may_change_on_resume_unless_it_is_a_choice(site, tmp_path):
    site.write("mine", PLUGIN)
    Trainer(small_config(steps=1), tmp_path / "run").fit()
    trainer = Trainer.resuming(tmp_path / "run")
    trainer.config.trainer.steps = 2
    trainer.config.plugins = {"mine": {"slope": 0.25}}
    with pytest.raises(UsageError, match=r"with plugins\.mine\.slope=0\.25 \(the run has 0\.5\):"):
        trainer.fit()
    trainer.config.plugins = {"mine": {"slope": 0.5, "sizes": (1, 2), "tile": 32}}
    assert trainer.fit().steps == 2


@pytest.mark.parametrize(("slope", "status"), [(0.5, 0), (0.25, 2)])
def test_a_resume_needs_the_plugin_whose_choice_the_run_used(slope, status, site, tmp_path):
    site.write("mine", PLUGIN)
    run = train(tmp_path / "run", f"plugins.mine.slope={slope}", "trainer.steps=1")
    trainer = Trainer.resuming(run)
    trainer.config.trainer.steps, trainer.config.plugins = 2, {}
    trainer.registry = Registry()
    trainer.registry.plugins = [one for one in trainer.registry.plugins if one.name != "mine"]
    if status:
        with pytest.raises(UsageError, match=r"plugins\.mine\.slope=0\.25, and no installed"):
            trainer.fit()
    else:
        assert trainer.fit().steps == 2


OWN_CODE = """
import torch
import orthotrain
import own_parts
from own_parts import FLOOR

config = "a script's own settings"
DECAY = [0.5]

def schedule(step, steps):
    "Halves."
    return max(FLOOR, own_parts.power(DECAY[0], step))

class Block(orthotrain.Block):
    def __init__(self, config, *rest):
        super().__init__(config, *rest)
        self.scale = 1

class Model(orthotrain.Decoder):
    depth = 1

class Descent(torch.optim.SGD):
    pace = 1

class Hook(orthotrain.Callback):
    rate = 1
"""
OWN_PARTS = "FLOOR = 0.01\n\ndef power(x, n):\n    return x ** n\n"


def test_a_resume_is_refused_edited_code_but_not_edited_comments(tmp_path, monkeypatch, capsys):
    def write(old="", new=""):
        for name, text in ("own_code", OWN_CODE), ("own_parts", OWN_PARTS):
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    write()
    own = {"optimizer.schedule": "schedule", "optimizer.name": "Descent"}
    own |= {"model.block": "Block", "model._target_": "Model"}
    named = [f"{key}=own_code.{name}" for key, name in own.items()]
    run = train(tmp_path / "run", *named, "trainer.callbacks=[own_code.Hook]")
    own["trainer.callbacks"] = "Hook"
    for old, new, key in [
        ("max(", "min(", "optimizer.schedule"),
        ("[0.5]", "[0.25]", "optimizer.schedule"),
        ("0.01", "0.002", "optimizer.schedule"),
        ("x ** n", "x / n", "optimizer.schedule"),
        ("scale = 1", "scale = 20", "model.block"),
        ("depth = 1", "depth = 20", "model._target_"),
        ("pace = 1", "pace = 20", "optimizer.name"),
        ("rate = 1", "rate = 20", "trainer.callbacks"),
    ]:
        write(old, new)
        resume(run, "trainer.steps=9", status=2)
        assert capsys.readouterr().err.count(f"{key}=own_code.{own[key]} has been edited") == 1
    for steps, (old, new) in enumerate([('"Halves."', "# Falls."), ("script's", "user's")], 9):
        write(old, new)
        resume(run, f"trainer.steps={steps}")
        assert result(run)["steps"] == steps
    write()


@pytest.mark.parametrize(
    ("before", "after", "more"),
    [(16, 4000, []), (4000, 16, ["trainer.processes=2", "trainer.strategy=fsdp"])],
)
def test_the_best_is_chosen_on_the_same_tokens(before, after, more, tmp_path):
    rising = (
        "optimizer.lr=1",
        "optimizer.warmup_steps=8",
        "trainer.eval_every=1",
        "trainer.max_loss=1e9",
    )
    whole = train(tmp_path / "whole", *rising, f"trainer.eval_tokens={after}")
    run = train(tmp_path / "run", *rising, f"trainer.eval_tokens={before}")
    best, stale = min(curve(run, "val/loss"), key=lambda point: point[1])
    resume(run, "trainer.steps=9", f"trainer.eval_tokens={after}", *more)
    resume(whole, "trainer.steps=9", *more)
    assert_same_weights(run, whole)
    losses = dict(curve(whole, "val/loss"))
    assert losses[best] != pytest.approx(stale, rel=1e-3)
    best = min(best, 9, key=losses.get)
    assert result(run)["best_val_loss"] == pytest.approx(losses[best], rel=1e-5)
    assert f"best-{best:08d}" in checkpoints(run)


class Centred(AddNorm):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.shift = torch.nn.Parameter(torch.zeros(()))

    def forward(self, *arguments, **keywords):
        stream, normed = super().forward(*arguments, **keywords)
        return stream, normed + self.shift


class CentredBlock(Block):
    norm_class = Centred


def test_a_run_from_before_the_last_norm_followed_the_block_keeps_its_own(tmp_path):
    block = f"model.block={__name__}.CentredBlock"
    run = train(tmp_path, block, "model.rms_final_norm=true")
    edit_configs(run, lambda config: config["model"].pop("rms_final_norm"))
    assert type(load_model(run).norm) is AddNorm
    assert result(train(run, block, "resume=auto", "trainer.steps=9"))["steps"] == 9
