import json
import math
import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from orthotrain import DataConfig, load_corpus
from tests.training.runs import (
    ROOT,
    SMALL,
    assert_same_weights,
    checkpoints,
    curve,
    exit_status,
    losses,
    result,
    resume,
    sweep,
    train,
    write_corpus,
)


def test_with_no_arguments_it_learns_more_than_letter_counts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert exit_status("train") == 0
    (folder,) = (tmp_path / "runs").iterdir()
    tokens = load_corpus(DataConfig()).train[0].tokens
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    outcome = result(folder)
    assert outcome["val_loss"] < -(shares * np.log(shares)).sum() - 0.8
    assert (outcome["status"], outcome["steps"]) == ("finished", 150)
    assert outcome["tokens_per_second"] > 0 < outcome["peak_memory_bytes"]
    assert "auto" not in outcome["ops"].values()
    assert json.loads((folder / "config.json").read_text())["model"]["dropout"] > 0

    printed = capsys.readouterr().out
    assert re.search(r"step 70/150  loss \d\.\d+  [\d,]+ tokens/s  0:\d\d:\d\d left\n", printed)
    assert "ops.attention=native" in printed
    assert len(printed.partition("Sample:")[2]) > 200
    assert "\x1b" not in printed
    assert "validation loss" in (folder / "train.log").read_text()


def test_a_terminal_gets_a_bar_in_place_of_lines(tmp_path, monkeypatch, capsys):
    for stream in sys.stdout, sys.stderr:
        monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    train(tmp_path / "run")
    printed = capsys.readouterr()
    assert re.search(r"step 8/8  loss .* tokens/s .*━", printed.err)
    assert "step 3/8" not in printed.out
    assert "step 3/8" in (tmp_path / "run/train.log").read_text()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_follows_fp32(precision, tmp_path):
    exact = losses(train(tmp_path / "fp32"))
    rounded = losses(train(tmp_path / "low", f"trainer.precision={precision}"))
    assert rounded != exact
    assert rounded == pytest.approx(exact, abs=0.02)


def test_validation_leaves_dropout_on_and_changes_no_weight(tmp_path):
    often = train(tmp_path / "often", "model.dropout=0.2", "trainer.eval_every=2")
    assert [step for step, _ in curve(often, "val/loss")] == [2, 4, 6, 8]
    assert_same_weights(often, train(tmp_path / "never", "model.dropout=0.2"))
    plain = train(tmp_path / "plain", "model.dropout=0", "trainer.eval_every=2")
    assert all(a != b for a, b in zip(losses(often), losses(plain), strict=True))


def test_a_non_finite_loss_stops_the_run_at_its_exact_step(tmp_path, capsys):
    steps = []
    for every in 1, 50:
        settings = "optimizer.lr=1e30", "ops.attention=composed", f"trainer.log_every={every}"
        folder = train(tmp_path / str(every), *settings, status=1)
        printed = capsys.readouterr().err
        steps.append(int(re.search(r"not finite.* at step (\d+)", printed)[1]))
        assert "orthotrain gate ops.attention=composed" in printed
        assert (result(folder)["status"], result(folder)["steps"]) == ("failed", steps[-1] - 1)
        assert not (folder / "checkpoints").exists()
    assert steps[0] == steps[1] < 8


def test_a_declined_run_says_so_and_leaves_its_folder_free(tmp_path, capsys):
    train(tmp_path, "ops.attention=sdpa", status=2)
    assert "Use ops.attention=native" in capsys.readouterr().err
    assert result(tmp_path)["status"] == "declined"
    assert result(train(tmp_path, "ops.attention=flash"))["status"] == "finished"


def test_a_new_run_never_overwrites_an_old_one(tmp_path, capsys):
    train(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    train(tmp_path, "seed=1", status=2)
    printed = capsys.readouterr().err
    assert all(way in printed for way in (f"resume={tmp_path}", "resume=auto", "hydra.sweep.dir"))
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}


def test_a_resume_with_no_step_left_relabels_nothing(tmp_path):
    train(tmp_path)
    files = tmp_path / "config.json", tmp_path / "result.json"
    before = [file.read_text() for file in files]
    train(tmp_path, "resume=auto", "trainer.precision=bf16", "ops.attention=composed")
    assert [file.read_text() for file in files] == before


def test_a_resumed_run_keeps_its_own_init_from(tmp_path):
    train(tmp_path)
    train(tmp_path, "resume=auto", "trainer.steps=9", "init_from=elsewhere")
    assert json.loads((tmp_path / "config.json").read_text())["init_from"] is None


def test_a_run_without_its_checkpoints_is_not_overwritten(saboteur, tmp_path, capsys):
    finished = train(tmp_path / "finished")
    stopped = train(tmp_path / "stopped", "plugins.saboteur.step=2", status=143)
    for folder, cause in (finished, "a finished run"), (stopped, "seed=5 (the run has 0)"):
        shutil.rmtree(folder / "checkpoints")
        before = {file: file.read_text() for file in folder.glob("*.json")}
        train(folder, "resume=auto", "seed=5", status=2)
        assert cause in capsys.readouterr().err
        assert before == {file: file.read_text() for file in before}
    assert result(train(stopped, "resume=auto"))["val_loss"] == result(finished)["val_loss"]


def test_a_named_groups_value_counts_on_resume_though_it_is_the_default(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/quiet.yaml").write_text("# @package _global_\ntrainer: {log_every: 10}")
    folder = train(tmp_path / "run")
    resume(folder, "--config-dir", tmp_path, "experiment=quiet", "trainer.steps=12")
    assert [step for step, _ in curve(folder)][-3:] == [8, 10, 12]


@pytest.mark.parametrize("recipe", ["shakespeare", "shakespeare_muon", "shakespeare_cpu"])
def test_a_recipe_lowers_the_loss(tmp_path, recipe):
    losses = curve(train(tmp_path, f"experiment={recipe}", "optimizer.warmup_steps=0"))
    assert losses[-1][1] < losses[0][1]


def test_a_recipes_options_go_with_its_optimizer(tmp_path):
    def options(name, *overrides):
        run = train(tmp_path / name, "experiment=shakespeare_muon", "trainer.steps=1", *overrides)
        return json.loads((run / "config.json").read_text())["optimizer"]["options"]

    assert options("muon") == {"momentum": 0.9}
    assert options("adamw", "optimizer.name=adamw") == {}
    sgd = "optimizer.name=torch.optim.SGD", "optimizer.options.momentum=0.5"
    assert options("sgd", *sgd) == {"momentum": 0.5}


def test_runs_inside_the_corpus_are_no_part_of_it(tmp_path, monkeypatch):
    write_corpus(tmp_path / "squares.txt")
    monkeypatch.chdir(tmp_path)
    first, second = (train(tmp_path / "runs" / name, "data.path=.") for name in "ab")
    assert_same_weights(first, second)
    resume(first, "trainer.steps=9")


def test_a_refused_job_saves_its_paths_as_a_run_does(tmp_path, monkeypatch):
    corpus = write_corpus(tmp_path / "squares.txt")
    monkeypatch.chdir(tmp_path)
    sweep(tmp_path / "jobs", "data.path=squares.txt", "optimizer.lr=-1", "resume=auto", status=2)
    saved = json.loads((tmp_path / "jobs/0/config.json").read_text())
    assert (saved["data"]["path"], saved["resume"]) == (str(corpus), None)


def test_preflight_refuses_a_third_partys_wrong_kernel(saboteur, tmp_path, capsys):
    folder = train(tmp_path / "wrong", "ops.rmsnorm=wrong", status=1)
    assert "ops.rmsnorm=wrong" in capsys.readouterr().err
    assert (result(folder)["status"], result(folder)["steps"]) == ("failed", 0)
    train(
        tmp_path / "anyway", "ops.rmsnorm=wrong", "trainer.preflight=false", "trainer.audit_every=0"
    )
    assert result(train(tmp_path / "right", "ops.rmsnorm=right"))["ops"]["rmsnorm"] == "right"


def test_a_plugins_listener_that_raises_does_not_end_the_run(saboteur, tmp_path, capsys):
    train(tmp_path, "plugins.saboteur.step=2", "plugins.saboteur.raises=true")
    assert "the listener's own fault" in capsys.readouterr().err
    assert len(losses(tmp_path)) == 8


def test_profile_names_a_range_for_each_op(tmp_path):
    profiled = train(tmp_path / "profiled", "trainer.profile=true")
    events = json.loads((profiled / "profile.trace.json").read_text())["traceEvents"]
    calls = Counter(event["name"] for event in events)
    assert (calls["ops.loss"], calls["ops.attention"]) == (3, 6)
    assert_same_weights(profiled, train(tmp_path / "plain"))


def test_init_from_a_run_brings_its_shape_and_weights(tmp_path, capsys):
    text = f"data.path={write_corpus(tmp_path / 'a.txt')}"
    first = train(tmp_path / "first", text, "optimizer.lr=0.02")
    pace = [one for one in SMALL if one.startswith(("trainer.", "model.sequence_length"))]
    argv = "train", *pace, text, f"init_from={first}", "optimizer.lr=0"
    second = tmp_path / "second"
    assert exit_status(*argv, f"hydra.run.dir={second}") == 0
    assert result(second)["val_loss"] == result(first)["val_loss"]
    assert exit_status(*argv, "model.layers=3", f"hydra.run.dir={tmp_path / 'third'}") == 2
    assert "model.layers=3 doesn't fit" in capsys.readouterr().err

    shutil.rmtree(first)  # a requeued job no longer needs its source
    assert exit_status(*argv, "resume=auto", "trainer.steps=9", f"hydra.run.dir={second}") == 0
    assert "step-00000009" in checkpoints(second)


def test_a_built_wheel_trains_from_an_empty_folder(tmp_path):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    for name in "framework", "plugins", "conf":
        shutil.copytree(ROOT / name, source / name, ignore=leftovers)
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = (source / "dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)  # all that installing a pure wheel comes to
    assert not {"framework", "plugins", "conf", "tests"} & {path.name for path in site.iterdir()}
    shutil.rmtree(source)

    # -S skips .pth files, so the dependencies are found and an editable install is not.
    script = (
        f"import sys; sys.path += [{str(site)!r}, {str(Path(np.__file__).parents[1])!r}]\n"
        "import orthotrain; from importlib.metadata import entry_points\n"
        f"assert orthotrain.__file__.startswith({str(site)!r})\n"
        "entry_points(group='console_scripts')['orthotrain'].load()()"
    )
    empty.mkdir()
    argv = [sys.executable, "-I", "-S", "-c", script, "train", "model=baby", *SMALL]
    done = subprocess.run(argv, cwd=empty, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder,) = (empty / "runs").iterdir()
    assert math.isfinite(result(folder)["val_loss"])
    assert len(losses(folder)) == 8


@pytest.mark.gpu
def test_on_a_gpu_graphs_change_nothing_and_a_run_moves_to_the_cpu(tmp_path, capsys):
    settings = "trainer.device=cuda", "trainer.eval_every=5", "trainer.sample_tokens=20"
    graphed = train(tmp_path / "graphed", *settings)
    printed = capsys.readouterr().out
    assert "CUDA graphs are on" in printed
    assert "Sample:" in printed
    assert result(graphed)["cuda_graphs"]
    eager = train(tmp_path / "eager", *settings, "trainer.cuda_graphs=false")
    assert losses(graphed) == pytest.approx(losses(eager), abs=1e-3)
    resume(graphed, "trainer.steps=14")
    resume(eager, "trainer.steps=14", "trainer.device=cpu")
    assert losses(graphed) == pytest.approx(losses(eager), abs=2e-2)
