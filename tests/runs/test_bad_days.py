"""Other people's machines, and what happens to a run that nobody planned for."""

import errno
import fcntl
import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from orthotrain import Listener, RunFailed, Trainer, bind, cached_library
from orthotrain.registry import default_registry
from orthotrain.runs.folder import is_locked, locked
from orthotrain.runs.record import slower_choices
from orthotrain.system import world
from orthotrain_cpu import building
from tests.training.runs import (
    SMALL,
    checkpoints,
    exit_status,
    last_checkpoint,
    result,
    resume,
    small_config,
    train,
    write_corpus,
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class At(Listener):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run, metrics):
        if run.step == self.step:
            self.action()


@pytest.mark.parametrize(
    ("lack", "reason"),
    [
        ("nothing", None),
        ("compiler", "neither gcc nor clang"),
        ("working compiler", "can't be run"),
        ("Python.h", "python3-dev"),
        ("NVIDIA", "ROCm"),
        ("cache", "can't write its cache"),
    ],
)
def test_where_triton_cannot_work_auto_takes_pytorch_and_says_why(
    lack, reason, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 4))
    monkeypatch.delenv("CC", raising=False)
    match lack:
        case "compiler":
            monkeypatch.setenv("PATH", str(tmp_path))
        case "working compiler":
            monkeypatch.setenv("CC", str(tmp_path / "absent"))
        case "Python.h":
            monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
        case "NVIDIA":
            monkeypatch.setattr(torch.version, "hip", "6.4")
        case "cache":
            monkeypatch.setenv("TRITON_CACHE_DIR", f"{write_corpus(tmp_path / 'file')}/cache")
    config = small_config()
    ops = bind(model=config.model, device="cuda", dtype=torch.bfloat16)
    notes = list(slower_choices(config, ops, default_registry()))
    assert any(one.plugin == "triton" for one in ops.implementations.values()) == (not reason)
    assert [reason in note for note in notes] == ([True] if reason else [])


def test_a_resume_with_no_compiler_says_what_it_gets_and_why(tmp_path, monkeypatch, capsys):
    run = train(tmp_path / "run", "trainer.steps=1")
    assert "passes over" not in capsys.readouterr().out
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(building, "library", building.library.__wrapped__)
    resume(run, "trainer.steps=2", f"data.cache_dir={tmp_path}/empty")
    printed = capsys.readouterr()
    assert printed.out.count("no `cc` on PATH") == 1
    assert "ops.mlp=composed (it had native)" in printed.err


def test_a_named_part_is_given_as_the_reason_for_a_slower_fusion(tmp_path, capsys):
    train(tmp_path, "trainer.steps=1", "ops.swiglu=composed")
    assert "would bypass ops.swiglu=composed: ops.mlp=composed" in capsys.readouterr().out


def test_the_named_cache_holds_the_kernels_too(tmp_path):
    seen, config, before = {}, small_config(steps=1), dict(os.environ)
    config.data.cache_dir = "cache"
    Trainer(config, "run", listeners=[At(1, lambda: seen.update(os.environ))]).fit()
    assert seen["ORTHOTRAIN_CACHE"] == str(tmp_path / "cache")
    assert seen["TRITON_CACHE_DIR"] == before.get("TRITON_CACHE_DIR", f"{tmp_path}/cache/triton")
    assert os.environ["ORTHOTRAIN_CACHE"] == before["ORTHOTRAIN_CACHE"]


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    builds = []

    def build(path):
        builds.append(path)
        source = b"int answer(void) { return 42; }"
        subprocess.run(["cc", "-shared", "-x", "c", "-", "-o", path], input=source, check=True)

    monkeypatch.setenv("ORTHOTRAIN_CACHE", "first")
    cached_library("mine/a", build)
    cached_library("mine/a", build)
    assert len(builds) == 1
    (copy,) = Path(shutil.copytree("first", "second")).rglob("*.so")  # this one isn't mapped
    copy.write_bytes(copy.read_bytes()[:3000])
    monkeypatch.setenv("ORTHOTRAIN_CACHE", "second")
    assert cached_library("mine/a", build).answer() == 42
    assert len(builds) == 2


@pytest.mark.parametrize(("handler", "status"), [(signal.SIG_DFL, 129), (signal.SIG_IGN, 0)])
def test_a_hang_up_saves_unless_nohup_ignores_it(handler, status, saboteur, tmp_path):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        train(tmp_path, "plugins.saboteur.step=2", "plugins.saboteur.signal=SIGHUP", status=status)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert last_checkpoint(tmp_path).step == (3 if status else 8)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_output_that_lacks_a_character_ends_nothing(encoding, tmp_path):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    with mock.patch.object(sys, "stdout", stream), mock.patch.object(sys, "stderr", stream):
        Trainer(small_config(steps=1, sample_tokens=20), tmp_path / "日本").fit()
        assert exit_status("report", tmp_path) == 0
        assert exit_status("train", "model.width=7") == 2  # whose message has a ×
    assert b"\\u65e5" in stream.buffer.getvalue()


def test_a_closed_pipe_ends_nothing(tmp_path):
    for argv in ["train", *SMALL, "hydra.run.dir=a"], ["report", "a", "--csv"], ["ops"]:
        reading, writing = os.pipe()
        os.close(reading)
        with os.fdopen(writing, "w") as pipe, mock.patch.object(sys, "stdout", pipe):
            assert exit_status(*argv) == 0
    assert result(tmp_path / "a")["status"] == "finished"


def test_a_folder_that_safetensors_could_not_save_in_is_refused_at_once(tmp_path, capfd):
    run = train(tmp_path / os.fsdecode(b"caf\xe9"), status=2)
    assert "UTF-8" in capfd.readouterr().err
    assert not (run / "result.json").exists()


def test_two_processes_meet_under_any_tmpdir(tmp_path, monkeypatch):
    (odd := tmp_path / "a b%20é").mkdir()
    monkeypatch.setattr(world, "tempfile", mock.Mock())
    world.tempfile.TemporaryDirectory = lambda: tempfile.TemporaryDirectory(dir=odd)
    assert world.run_ranks(str, 2) == "cpu"


def test_a_worker_starts_under_a_long_tmpdir(tmp_path):
    (long := tmp_path / ("x" * 90)).mkdir()
    script = "import os, orthotrain.system.processes as p; print(p.run_apart({'a': os.getpid}))"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(long)}, check=True
    )


@pytest.mark.parametrize("replaced", [False, True])
def test_a_folder_that_is_moved_stops_its_run_and_stays_one_run(replaced, tmp_path):
    def move():
        Path("run").rename("moved")
        if replaced:
            Trainer(small_config(steps=1), "run").fit()

    with pytest.raises(RunFailed, match="was moved"):
        Trainer(small_config(checkpoint_every=2), "run", listeners=[At(3, move)]).fit()
    assert result(tmp_path / "run")["steps"] == 1 if replaced else not Path("run").exists()
    assert checkpoints(tmp_path / "moved") == ["step-00000002"]
    assert Trainer.resuming("moved").fit().steps == 8


def test_a_command_that_loses_the_race_for_a_folder_writes_nothing(tmp_path):
    with locked(tmp_path / "run"):
        train(tmp_path / "run", status=2)
    assert [path.name for path in (tmp_path / "run").iterdir()] == [".lock"]
    assert "seed=5" in (train(tmp_path / "run", "seed=5") / ".hydra/overrides.yaml").read_text()


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_has_the_permissions_of_the_umask(umask, mode, tmp_path):
    before = os.umask(umask)
    try:
        assert exit_status("export", train(tmp_path / "run", "trainer.steps=1"), "out") == 0
    finally:
        os.umask(before)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"]
    assert {path.stat().st_mode & 0o777 for path in files} == {mode}
    assert Path("out").stat().st_mode & 0o777 == 0o777 & ~umask


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_still_has_locks(number, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(number, "no locks")))
    run, seen = tmp_path / "run", []
    config = small_config(steps=1)
    config.data.path = str(write_corpus(tmp_path / "text.txt"))
    listener = At(1, lambda: seen.extend([is_locked(run), (run / ".lock.held").read_text()]))
    Trainer(config, run, listeners=[listener]).fit()
    assert (seen[0], is_locked(run)) == (True, False)

    with subprocess.Popen(["true"]) as dead:
        (run / ".lock.held").write_text(seen[1].replace(str(os.getpid()), str(dead.pid), 1))
    resume(run, "trainer.steps=2")

    monkeypatch.setattr("orthotrain.system.disk.LEASE_SECONDS", 0.5)
    remote = seen[1].replace(f"={socket.gethostname()}\n", "=elsewhere\n").replace("=20.0", "=0.5")
    (run / ".lock.held").write_text(remote)
    assert is_locked(run)
    resume(run, "trainer.steps=3")  # once nobody has renewed it


def test_a_group_may_be_null(capsys):
    groups = "experiment=null", "model=null", "sweep=null"
    assert exit_status("train", *SMALL, *groups, "trainer.steps=1") == 0
    assert "Finished 1 steps" in capsys.readouterr().out


def test_with_no_home_folder_a_run_needs_only_a_cache(tmp_path, monkeypatch, capsys):
    for name in "HOME", "XDG_CACHE_HOME", "ORTHOTRAIN_CACHE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", mock.Mock(side_effect=KeyError))
    corpus = f"data.path={write_corpus(tmp_path / 'text.txt')}"
    train("run", corpus, status=2)
    assert "Set data.cache_dir" in capsys.readouterr().err
    train("run", "data.path=~/a.txt", status=2)
    train("run", corpus, "data.cache_dir=cache", "trainer.steps=1")
