"""No command passes over a setting in silence: it is honoured, refused, or said to be unused."""

import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest
import torch

from orthotrain import Command, Config, DataConfig, ModelConfig, Trainer, UsageError, gate_model
from orthotrain.runs.start import choose_start
from tests.data.families import save_tokenizer
from tests.training.runs import (
    SMALL,
    exit_status,
    result,
    resume,
    small_config,
    train,
    write_corpus,
)

QUICK = "trainer.steps=1", "trainer.eval_tokens=16", "trainer.sample_tokens=0", "trainer.device=cpu"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tokenizer = save_tokenizer("gpt2", folder)
    return train(folder / "run", "model.kv_heads=1", f"data.tokenizer={tokenizer}")


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ("model.layers=4", "model.layers=4"),
        ("model.kv_heads=null", "model.kv_heads=None"),
        ("model=tiny", "model.layers=4"),
        ("data.tokenizer=bytes", "data.tokenizer=bytes"),
        ("experiment=mine", "model.width=128"),
        ("--config-name=whole", "model.heads=4"),
    ],
)
def test_a_default_value_that_the_weights_contradict_is_refused(
    asked, named, source, tmp_path, capsys
):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nmodel: {width: 128}")
    (tmp_path / "whole.yaml").write_text("defaults: [base, _self_]\nmodel: {heads: 4}")
    assert exit_status("train", "--config-dir=.", f"init_from={source}", *QUICK, asked) == 2
    assert f"{named} doesn't fit" in capsys.readouterr().err
    if asked.startswith("--"):
        assert exit_status("train", "--config-dir=.", asked, f"resume={source}") == 2
        assert named in capsys.readouterr().err


def test_a_default_value_that_fits_the_weights_is_taken(source, tmp_path):
    text = f"data.path={write_corpus(tmp_path / 'a.txt')}"
    fitting = "model.head_dim=null", "model.vocab_size=null", "model.qk_norm=false"
    assert exit_status("train", f"init_from={source}", *QUICK, *fitting, text) == 0


def test_a_scripts_default_value_counts_too(source):
    def shape(model, **more):
        config = pickle.loads(pickle.dumps(Config(model=model, init_from=str(source), **more)))
        return choose_start(config, trains=False).config.model

    assigned = ModelConfig()
    assigned.layers = 4
    for model in ModelConfig(layers=4), assigned:
        with pytest.raises(UsageError, match=r"model\.layers=4"):
            shape(model)
    with pytest.raises(UsageError, match=r"data\.tokenizer=bytes"):
        shape(ModelConfig(), data=DataConfig(tokenizer="bytes"))
    assert shape(dataclasses.replace(ModelConfig(), dropout=0.3)).layers == 2


@pytest.mark.parametrize(
    ("line", "unused"),
    [
        ("gate model=baby trainer.precision=fp32 data.document_masks=true", ""),
        ("gate resume=a data.path=b trainer.steps=150", "data.path, resume, trainer.steps"),
        ("gate subject=a:b seed=1 model.layers=4 gate.vary=false", "gate.vary, model.layers"),
        ("bench model.width=64 bench.lengths=8 ops.mlp=composed", "bench.lengths, model.width"),
        ("bench bench.suite=step model=125m trainer.batch_size=2", ""),
        (
            "bench bench.suite=step bench.ops=mlp trainer.processes=2",
            "bench.ops, trainer.processes",
        ),
        ("tune resume=a trainer.steps=3", "resume"),
    ],
)
def test_a_command_names_the_settings_that_it_has_no_use_for(line, unused, monkeypatch, capsys):
    monkeypatch.setattr(Command, "run", lambda *arguments: None)
    assert exit_status(*line.split()) == 0
    said = [line.partition(" has no effect: ")[0] for line in capsys.readouterr().err.splitlines()]
    assert ", ".join(said) == unused


def test_gate_and_bench_take_the_shape_from_init_from(source, tmp_path, capsys):
    for command in ["gate"], ["bench", "bench.suite=step"], ["tune"]:
        assert exit_status(*command, "init_from=no/such/run") == 2
        assert "no/such/run doesn't exist" in capsys.readouterr().err
        assert exit_status(*command, f"init_from={source}", "model.layers=4") == 2
        assert "model.layers=4 doesn't fit" in capsys.readouterr().err


def test_a_run_says_which_settings_have_no_effect(tmp_path, capsys):
    np.arange(200, dtype=np.uint16).tofile(tmp_path / "ids.bin")
    on_text = "trainer.strategy=fsdp", "data.bin_dtype=uint8", "data.field=body"
    of_sweeps = "hydra.sweep.dir=other", "hydra/launcher=joblib"
    on_ids = "data.encoding=latin-1", "plugins.tensorboard.histograms=true"
    at_defaults = "optimizer.beta1=0.9", "optimizer.decay_fraction=0.2"
    idle = "ops.muon=composed", "trainer.own_masks=true", "trainer.peer_timeout=9"
    sgd = "optimizer.name=torch.optim.SGD", "optimizer.options.momentum=0.5"
    for name, said, *others in [
        ("sgd", (*at_defaults, *idle), *sgd),
        ("text", (*on_text, *of_sweeps, "model.window=16")),
        ("ids", on_ids, "data.path=ids.bin", "plugins.tensorboard.enabled=false"),
    ]:
        train(tmp_path / name, "trainer.steps=1", *said, *others)
        printed = capsys.readouterr().err
        assert all(setting.partition("=")[0] in printed for setting in said), printed
    assert not {"adamw", "muon"} & result(tmp_path / "sgd")["ops"].keys()
    assert {"adamw", "muon"} & result(tmp_path / "text")["ops"].keys() == {"adamw"}
    resume(tmp_path / "text", "init_from=no/such", "trainer.log_every=5")
    printed = capsys.readouterr().err
    assert "init_from=no/such isn't used" in printed
    assert "so trainer.log_every won't be recorded" in printed
    assert exit_status("train", "-m", *SMALL, "trainer.steps=0", "hydra.run.dir=a") == 2
    assert "hydra.run.dir has no effect" in capsys.readouterr().err

    config = small_config(steps=1)
    for section, typo in (config.trainer, "stpes"), (config.model, "n_layers"), (config, "sede"):
        with pytest.raises(UsageError, match=f"{typo} is not a setting"):
            setattr(section, typo, 3)


def test_a_resume_is_refused_another_folder(source, tmp_path, capsys):
    run = shutil.copytree(source, tmp_path / "a")
    resume(run, "hydra.run.dir=b", status=2)
    assert "hydra.run.dir=b can't be used" in capsys.readouterr().err
    with pytest.raises(UsageError, match="can't be used"):
        Trainer(Config(resume="a"), "b")
    assert not (tmp_path / "b").exists()
    resume(run, "hydra.run.dir=./a/", "trainer.steps=9")
    assert json.loads((run / "result.json").read_text())["steps"] == 9


def test_best_is_refused_for_a_single_checkpoint(source, capsys):
    assert exit_status("sample", source / "checkpoints/step-00000008", "--best") == 2
    assert "no best to choose" in capsys.readouterr().err


@pytest.mark.parametrize("seed", ["a", 1.5, None, -1])
def test_a_seed_that_is_no_whole_number_is_refused(seed):
    with pytest.raises(UsageError, match="seed="):
        gate_model(torch.nn.Linear(2, 2), torch.ones(2, 2), loss=lambda m, x: m(x).sum(), seed=seed)
