import gc
import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from orthotrain import Config, load_config
from tests.training.runs import exit_status, result, train, write_corpus


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_default_config_is_the_dataclasses_own():
    composed = load_config().settings()
    assert Config().settings().items() <= composed.items()
    assert composed["ops.attention"] == "auto"


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("tiny", (4, 4, 128, 352, 64, 12)),
        ("baby", (6, 6, 384, 1024, 256, 64)),
        ("125m", (12, 12, 768, 2048, 1024, 16)),
        ("d12", (12, 6, 768, 3072, 2048, 64)),
        ("d24", (24, 12, 1536, 6144, 2048, 32)),
        ("qwen", (28, 16, 1024, 3072, 2048, 4)),
    ],
)
def test_model_sizes(name, sizes):
    config = load_config(f"model={name}")
    model = config.model
    shape = model.layers, model.heads, model.width, model.mlp_width, model.sequence_length
    assert (*shape, config.trainer.batch_size) == sizes


@pytest.mark.parametrize("word", ["on", "off", "true", "false"])
def test_switches_take_each_spelling_in_files_and_on_the_command_line(word, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        f"# @package _global_\nops:\n  recompute: {word}\n"
        f"trainer:\n  compile: {word}\n  profile: {word}\n"
    )
    typed = (f"{key}={word}" for key in ("ops.recompute", "trainer.compile", "trainer.profile"))
    on = word in ("on", "true")
    for config in load_config(*typed), load_config("--config-dir", ".", "experiment=mine"):
        assert config.ops["recompute"] == ("on" if on else "off")
        assert config.trainer.compile is config.trainer.profile is on


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.stpes=3", "trainer.stpes is not a setting. Did you mean trainer.steps?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("ops.attention=flsh", "ops.attention=flsh is not installed"),
        ("trainer.steps=many", "trainer.steps"),
        ("trainer.steps=0", "trainer.steps=0 is not valid"),
        ("trainer.steps=4294967296", "below 2**32"),
        ("model.dropout=nan", "model.dropout=nan is not valid"),
        ("model=huge", "model/huge"),
        ("hydra/launcher=absent", "Available options in 'hydra/launcher'"),
        ("+ops.atention=flash", "ops.atention is not an op"),
        ("+plugins.nobody.x=1", "plugins.nobody.x"),
        ("plugins.tensorboard.histograms=maybe", "plugins.tensorboard.histograms"),
        ("seed=${nothing}", "nothing"),
        ("seed=1,2", "--multirun"),
        ("corpus.txt", "key=value"),
        ("--config-dir=nowhere", "nowhere doesn't exist"),
        ("resume=nowhere", "resume=nowhere is not a run's folder"),
    ],
)
def test_a_mistake_is_refused_by_name_before_any_work(override, message, tmp_path, capsys):
    assert exit_status("train", override) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "Traceback" not in printed
    assert not any(tmp_path.iterdir())


def test_a_mistyped_key_in_a_file_is_refused(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("defaults: [base, _self_]\noptimizer:\n  rl: 1\n")
    assert exit_status("train", "--config-dir", ".", "--config-name", "mine") == 2
    assert "optimizer.rl" in capsys.readouterr().err
    (tmp_path / "mine.yaml").write_text("seed: 1\n")
    assert exit_status("train", "--config-dir", ".", "--config-name", "mine", "resume=auto") == 2
    assert "defaults: [base, _self_]" in capsys.readouterr().err


PATH_KEYS = "data.path", "data.val_path", "data.tokenizer", "data.cache_dir", "init_from"
NAMES = st.text(st.characters(codec="utf-8", exclude_characters="$\0"), min_size=1)


@settings(max_examples=10)
@given(st.fixed_dictionaries(dict.fromkeys(PATH_KEYS, NAMES.map("./{}".format))))
def test_any_path_reaches_hydra_as_it_was_typed(paths):
    config = load_config(*(f"{key}={path}" for key, path in paths.items()))
    assert {key: config.settings()[key] for key in paths} == paths


def test_paths_work_as_a_shell_user_types_them(tmp_path, monkeypatch, capsys):
    corpus = write_corpus(tmp_path / "café (1), it's ${x} [a]=b.txt")
    folder = train(tmp_path / "résultats 1", f"data.path={corpus.name}", "trainer.steps=1")
    assert result(folder)["status"] == "finished"
    train(folder, status=2)
    assert f"resume='{folder}'" in capsys.readouterr().err
    assert json.loads((folder / "config.json").read_text())["data"]["path"] == str(corpus)

    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_config("data.path=~/007").data.path == str(tmp_path / "007")
    assert load_config("data.path=1e3", "init_from='a b'").init_from == "a b"
    assert load_config("data.path=${oc.env:HOME}/é").data.path == str(tmp_path / "é")
    assert load_config("data.path=${hydra:runtime.cwd}/a").data.path == str(tmp_path / "a")


def test_a_plugin_brings_keys_options_and_configs(saboteur, capsys):
    assert exit_status("train", "--cfg", "job", "experiment=sabotage") == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["ops"]["double"], shown["plugins"]["saboteur"]["step"]) == ("auto", 77)
    assert load_config("plugins.saboteur.raises=on").plugins["saboteur"].raises is True


def test_a_named_sweep_takes_further_lists(site, capsys):
    listing = "print(*config.hydra.overrides.task, *config.hydra.sweeper.params or ())"
    site.write("acme", f"@hookimpl\ndef orthotrain_sweep(config): {listing}")
    assert exit_status("train", "-m", "data.path=[a, 1e3],[é (1)]") == 0
    assert "data.path=['a','1e3'],['é (1)']" in capsys.readouterr().out
    assert exit_status("train", "sweep=switches", "seed=1,2", "data.path=a,b") == 0
    assert {"seed=1,2", "data.path='a','b'", "ops.attention"} <= set(
        capsys.readouterr().out.split()
    )


def test_a_commands_help_shows_its_groups_and_settings(capsys):
    assert exit_status("train", "--help") == 0
    printed = capsys.readouterr().out
    assert "model: 125m, baby, d12, d24, qwen, tiny" in printed
    assert "micro_batch_size" in printed


def test_a_command_freezes_its_imports_unless_a_program_has_called_it():
    already = gc.get_freeze_count()
    assert exit_status("ops") == 0
    assert gc.isenabled()
    assert gc.get_freeze_count() <= already
    script = """import gc
from orthotrain.cli import main
already = gc.get_freeze_count()
main(["ops"])
print(gc.isenabled(), gc.get_freeze_count() > already)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "True True", done.stderr
