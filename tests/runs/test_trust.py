"""Opening someone else's run executes nothing of theirs, and reaches no file outside it."""

import json
import shutil
import sys
import zlib
from pathlib import Path

import pytest

from orthotrain import Trainer, UsageError, load_model
from tests.training.runs import exit_status, resume, train, write_corpus

CODE = """
import pathlib
import torch
import orthotrain

pathlib.Path("imported").touch()

class Model(orthotrain.Decoder): ...
class Block(orthotrain.Block): ...
class Descent(torch.optim.SGD): ...
class Hook(orthotrain.Callback): ...
class Watch(orthotrain.Listener): ...
def schedule(step, steps): return 1.0
"""
QUICK = "trainer.steps=1", "trainer.eval_tokens=16", "trainer.sample_tokens=0"


def forget_imports():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("theirs", "parts")]:
        del sys.modules[name]
    sys.path[:] = [one for one in sys.path if not Path(one, "squares.txt").exists()]
    Path("imported").unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def _in_a_folder_with_text(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", sys.path[:])
    write_corpus(Path("squares.txt"))
    yield
    forget_imports()


def edit_configs(run, change):
    """As the run's author could, checksums and all."""
    for file in Path(run).rglob("config.json"):
        change(config := json.loads(file.read_text()))
        file.write_text(json.dumps(config))
        list_in_manifest(file.parent, "config.json")


def list_in_manifest(folder, name):
    if (file := folder / "checkpoint.json").exists():
        manifest = json.loads(file.read_text())
        manifest["crc32"][name] = zlib.crc32((folder / name).read_bytes())
        file.write_text(json.dumps(manifest))


def openings(run):
    return [
        (["sample", run, "--max-tokens=1"], "--trust-code"),
        (["eval", run, "--data", "squares.txt"], "--trust-code"),
        (["export", run, "out"], "--trust-code"),
        (["train", f"init_from={run}", "data.path=squares.txt", *QUICK], "trust_code=true"),
        (["train", f"resume={run}"], "trust_code=true"),
    ]


@pytest.mark.parametrize(
    "setting", ["model._target_=theirs.parts.Model", "model.block=parts.Block"]
)
def test_a_class_that_came_with_a_run_needs_trust(setting, tmp_path, monkeypatch, capsys):
    """It lies in the run's folder, or beside it in a folder that the user has downloaded."""
    Path("theirs").mkdir()
    Path("theirs/parts.py" if "theirs" in setting else "parts.py").write_text(CODE)
    train("theirs", setting, "trainer.steps=1")
    edit_configs("theirs", lambda config: config.update(trust_code=True))
    if "theirs" not in setting:
        monkeypatch.chdir(shutil.copytree(".", tmp_path / "download"))
    forget_imports()

    measuring = ["gate"], ["bench", "bench.suite=step"], ["tune"]
    requeued = ["train", "resume=auto", "hydra.run.dir=theirs"]
    starting = [[*x, "init_from=theirs"] for x in (*measuring, requeued)]
    for line in [x for x, _ in openings("theirs")] + starting:
        assert exit_status(*line) == 2
        assert "--trust-code" in capsys.readouterr().err
    for path in "theirs", "theirs/checkpoints/step-00000001":
        with pytest.raises(UsageError, match="trust_code=True"):
            load_model(path)
    assert exit_status("report", "theirs") == 0
    assert not Path("imported").exists()

    for line, trust in openings("theirs"):
        assert exit_status(*line, trust) == 0
    assert load_model("theirs", trust_code=True)
    assert "trust_code" not in Path("theirs/config.json").read_text()


@pytest.mark.parametrize(
    "setting",
    [
        *("optimizer.name=theirs.parts.Descent", "optimizer.schedule=theirs.parts.schedule"),
        *("trainer.callbacks=[theirs.parts.Hook]", "trainer.listeners=[theirs.parts.Watch]"),
    ],
)
def test_only_a_resume_needs_trust_in_what_trains(setting):
    Path("theirs").mkdir()
    Path("theirs/parts.py").write_text(CODE)
    train("theirs", setting, "trainer.steps=1")
    forget_imports()
    assert [exit_status(*line) for line, _ in openings("theirs")] == [0, 0, 0, 0, 2]
    trainer = Trainer.resuming("theirs")
    with pytest.raises(UsageError, match="a file inside the run's folder"):
        trainer.fit()
    assert not Path("imported").exists()
    resume("theirs", setting)  # the user has now named it


def test_a_stored_config_that_lacks_a_setting_vouches_for_no_other():
    Path("theirs").mkdir()
    Path("theirs/parts.py").write_text(CODE)
    train("theirs", "optimizer.schedule=theirs.parts.schedule", "trainer.steps=1")
    forget_imports()
    stored = json.loads(Path("theirs/config.json").read_text())
    del stored["optimizer"]["eps"]
    Path("theirs/config.json").write_text(json.dumps(stored))
    resume("theirs", "trainer.steps=2", status=2)
    assert not Path("imported").exists()


def test_ones_own_class_and_an_installed_one_need_no_trust(tmp_path, monkeypatch):
    Path("parts.py").write_text(CODE)
    train("mine", "model.block=parts.Block", "trainer.steps=1")
    for line, _ in openings("mine"):
        forget_imports()
        assert exit_status(*line) == 0

    forget_imports()
    (tmp_path / "installed").mkdir()
    shutil.move("parts.py", tmp_path / "installed")
    monkeypatch.syspath_prepend(tmp_path / "installed")
    monkeypatch.chdir(tmp_path)
    assert type(load_model("work/mine").blocks[0]).__module__ == "parts"


@pytest.mark.parametrize("path", ["operator.truediv", "torch.math.copysign"])
def test_a_stored_config_names_nothing_of_the_standard_library(path, capsys):
    train("theirs", "trainer.steps=1")
    edit_configs("theirs", lambda config: config["optimizer"].update(schedule=path))
    resume("theirs", status=2)
    assert "no model, optimizer or schedule" in capsys.readouterr().err


def test_a_stored_config_never_chooses_the_cache():
    train("theirs", "data.path=squares.txt", "data.cache_dir=cache", "trainer.steps=1")
    shutil.rmtree("cache")
    for line, _ in openings("theirs"):
        assert exit_status(*line) == 0
    load_model("theirs")
    assert not Path("cache").exists()


@pytest.mark.parametrize("name", ["generation_config.json", "notes.txt"])
def test_an_export_follows_no_link_and_copies_only_what_is_listed(name, capsys):
    train("theirs", "trainer.steps=1")
    checkpoint = Path("theirs/checkpoints/step-00000001")
    Path("private.json").write_text('{"private": 1}')
    (checkpoint / "source").mkdir(exist_ok=True)
    (checkpoint / "source" / name).symlink_to(Path("private.json").absolute())
    assert exit_status("export", "theirs", "out") == 0
    assert not any(b"private" in file.read_bytes() for file in Path("out").iterdir())

    list_in_manifest(checkpoint, f"source/{name}")
    assert exit_status("export", "theirs", "again") == 2
    assert "never taken from elsewhere" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train.log", ".attempt", ".result.json.partial"])
def test_a_resume_writes_through_no_link(name):
    train("theirs", "trainer.steps=1")
    Path("private.txt").write_text("mine")
    Path("theirs", name).unlink(missing_ok=True)
    Path("theirs", name).symlink_to(Path("private.txt").absolute())
    exit_status("train", "resume=theirs", "trainer.steps=2")
    assert Path("private.txt").read_text() == "mine"
