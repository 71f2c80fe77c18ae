from dataclasses import fields

import pytest

from orthotrain import (
    Config,
    DataConfig,
    ModelConfig,
    OptimizerConfig,
    Trainer,
    TrainerConfig,
    UsageError,
)
from orthotrain.config import must_stay_equal
from tests.training.runs import small_config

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
        kept = key.startswith(("model.", "optimizer.", "data.weights", "data.document_masks"))
        kept |= key in ("seed", "trainer.batch_size", "trainer.own_masks")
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
