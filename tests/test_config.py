import re
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import orthotrain_sweeps
import orthotrain_tensorboard
from orthotrain import Config, DataConfig, ModelConfig, OptimizerConfig, TrainerConfig, UsageError


def test_the_reference_has_every_key_with_its_default():
    page = (Path(__file__).parents[1] / "docs/config.md").read_text(encoding="utf-8")
    documented = dict(re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \| \S", page, re.MULTILINE))
    config = Config(  # the keys under `ops` are in the kernels' reference
        plugins={
            "sweeps": orthotrain_sweeps.orthotrain_options()(),
            "tensorboard": orthotrain_tensorboard.Options(),
        },
    )
    words = {"None": "null", "True": "true", "False": "false"}
    assert documented == {k: words.get(str(v), str(v)) for k, v in config.settings().items()}


def test_a_config_survives_being_plain_values():
    config = Config(seed=2**64 - 1, model=ModelConfig(options={"a": {"b": 1}}), ops={"loss": "x"})
    assert Config.from_dict(asdict(config)) == config
    assert config.settings()["model.options.a.b"] == 1


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        (Config, "seed", -1),
        (ModelConfig, "model.kv_heads", 3),
        (ModelConfig, "model.width", 132),
        (ModelConfig, "model.attention_dropout", 1.5),
        (ModelConfig, "model.qk_norm", "false"),
        (ModelConfig, "model.layers", 2.5),
        (ModelConfig, "model.layers", 2**63),
        (ModelConfig, "model.width", None),
        (TrainerConfig, "trainer.processes", 10**6),
        (TrainerConfig, "trainer.steps", "10"),
        (DataConfig, "data.weights", "a"),
        (DataConfig, "data.bin_dtype", "float32"),
        (OptimizerConfig, "optimizer.lr", float("inf")),
        (OptimizerConfig, "optimizer.lr", 1e40),
        (OptimizerConfig, "optimizer.final_lr_fraction", 1e50),
        (OptimizerConfig, "optimizer.beta2", 1.0),
        (TrainerConfig, "trainer.device", "gpu"),
        (TrainerConfig, "trainer.precision", "fp4"),
        (TrainerConfig, "trainer.compile", "maybe"),
        (TrainerConfig, "trainer.strategy", "zero"),
        (TrainerConfig, "trainer.micro_batch_size", 0),
    ],
)
def test_a_bad_value_is_refused_by_name(section, key, value):
    with pytest.raises(UsageError, match=re.escape(f"{key}={value} is not valid")):
        section(**{key.rpartition(".")[2]: value})


def test_a_scripts_classes_and_round_floats_are_taken():
    assert OptimizerConfig(name=torch.optim.SGD).name == "torch.optim.sgd.SGD"
    assert repr(TrainerConfig(steps=1e3).steps) == "1000"


def test_a_whole_number_serves_for_a_float():
    config = Config(optimizer=OptimizerConfig(lr=1), model=ModelConfig(dropout=0))
    assert type(config.optimizer.lr) is type(config.model.dropout) is float


def test_a_number_that_is_taken_for_a_bool_acts_as_one():
    trainer = TrainerConfig(compile=1, cuda_graphs=0)
    assert trainer.compile is True
    assert trainer.cuda_graphs is False


def test_a_section_of_the_wrong_kind_is_refused():
    with pytest.raises(UsageError, match=r"model=tiny .* orthotrain\.ModelConfig"):
        Config(model="tiny")
