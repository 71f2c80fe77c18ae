"""`orthotrain record` runs a program unchanged, ends it, and loses nothing of the user's."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path
from textwrap import dedent

import pytest
import torch

START = """
import os, pathlib, shutil, subprocess, sys, torch
from torch import nn
torch.manual_seed(0)
x = torch.randn(8, 4)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
def train(after=lambda: None, steps=5, loss=lambda: model(x).square().mean()):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        after()
"""


@pytest.fixture
def record(orthotrain, python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(folder, code, *options, python=python, start=START):
        Path(f"{folder}.py").write_text(start + dedent(code))
        return orthotrain("record", folder, *options, "--", *python, f"{folder}.py")

    return run


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_it_needs_only_torch_and_keeps_the_users_sitecustomize(
    orthotrain, record, tmp_path, monkeypatch
):
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    needed = "torch torchgen functorch typing_extensions sympy mpmath networkx filelock jinja2"
    for name in [*needed.split(), "markupsafe", "fsspec"]:
        origin = Path(importlib.util.find_spec(name).origin)
        origin = origin.parent if origin.name == "__init__.py" else origin
        (site / origin.name).symlink_to(origin)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/sitecustomize.py").write_text("MINE = True\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "mine"))
    code = """
    import importlib.util, sitecustomize
    assert sitecustomize.MINE and not importlib.util.find_spec("orthotrain")
    model = torch.compile(nn.Sequential(model, nn.Dropout()), backend="eager", fullgraph=True)
    train()
    """
    status, said = record("bare", code, python=[tmp_path / "env/bin/python"])
    assert status == 0, said
    record("plain", "train()")
    assert orthotrain("compare", "plain", "bare")[0] == 0


def test_the_program_and_its_children_end_before_any_clean_up(record):
    code = """
    import atexit, signal
    leave = lambda *_: pathlib.Path("cleaned").touch()
    atexit.register(leave)
    signal.signal(signal.SIGTERM, leave)
    child = subprocess.Popen(["sleep", "60"], start_new_session=True)
    print(os.getpid(), child.pid, file=open("pids", "a"), flush=True)
    try:
        train(lambda: print("stepped"))
    finally:
        leave()
    """
    status, said = record("a", code, "--steps", "3")
    assert (status, said.count("stepped"), Path("cleaned").exists()) == (0, 2, False), said
    assert [is_alive(pid) for pid in Path("pids").read_text().split()] == [False] * 4


@pytest.mark.parametrize(
    "save",
    [
        "torch.save(model.state_dict(), 'out/last.pt')",
        "torch.save(model.state_dict(), open('out/last.pt', 'wb'))",
        "torch.save(model.state_dict(), 'out/tmp'); os.replace('out/tmp', 'out/last.pt')",
        "__import__('safetensors.torch').torch.save_file(model.state_dict(), 'out/last.pt')",
        "shutil.rmtree('out'); os.mkdir('out')",
        "os.mkdir('out/tmp'); torch.save(x, 'out/tmp/x.pt'); os.rename('out/tmp', 'out/step-1')",
        "torch.save(x, 'out/step-1.pt')",
    ],
)
def test_checkpoints_are_as_they_were_after_a_program_that_saves_at_each_step(record, save):
    Path("out").mkdir()
    Path("out/last.pt").write_text("a week of training")
    code = f"""
    assert os.listdir("out") == ["last.pt"]
    train(lambda: exec({save!r}))
    """
    status, said = record("a", code)
    assert (status, "that was undone" in said) == (0, True), said
    assert {x.name: x.read_text() for x in Path("out").iterdir()} == {
        "last.pt": "a week of training"
    }


def test_a_signal_ends_the_program_and_puts_its_files_back(tmp_path):
    (tmp_path / "last.pt").write_text("kept")
    code = "import os, time; open('last.pt', 'w'); print(os.getpid(), flush=True); time.sleep(60)"
    argv = [sys.executable, "-m", "orthotrain", "record", "a", "--", sys.executable, "-c", code]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE) as command:
        pid, began = int(command.stdout.readline()), time.monotonic()
        os.kill(command.pid, signal.SIGTERM)
    assert (command.returncode, is_alive(pid)) == (128 + signal.SIGTERM, False)
    assert time.monotonic() - began < 30
    assert (tmp_path / "last.pt").read_text() == "kept"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("train(steps=0)", "without a step"),
        ("train(lambda: 1 / 0)", "failed with exit status 1"),
        ("os.environ.update(WORLD_SIZE='4', LOCAL_WORLD_SIZE='2'); train()", "several machines"),
    ],
)
def test_a_program_that_cannot_be_recorded_gets_the_reason(orthotrain, record, code, reason):
    for status, said in record("a", code), orthotrain("compare", "a", "a"):
        assert (status, reason in said) == (2, True), said


def test_bad_arguments_are_refused_before_anything_runs(orthotrain, tmp_path):
    (tmp_path / "taken").mkdir()
    touch = ["--", "touch", tmp_path / "ran"]
    for argv, reason in [
        ([tmp_path / "taken", *touch], "already exists"),
        ([tmp_path / "a", "--steps", "0", *touch], "at least 1"),
        ([tmp_path / "a", "--like", tmp_path / "taken", *touch], "not a finished recording"),
        ([tmp_path / "a", "--", "train.py"], "not a program"),
        ([tmp_path / "a"], "give the command"),
    ]:
        status, said = orthotrain("record", *argv)
        assert (status, reason in said) == (2, True), said
    assert [path.name for path in tmp_path.rglob("*")] == ["taken"]


def test_like_refuses_another_model(record):
    record("a", "train()")
    status, said = record("b", "model[0] = nn.Linear(4, 8, bias=False); train()", "--like", "a")
    assert (status, "0.bias has no counterpart" in said) == (2, True), said


def test_like_repeats_an_unseeded_program(orthotrain, record):
    code = "train(loss=lambda: model(torch.randn(8, 4)).square().mean())"
    for name, options in ("a", []), ("b", ["--like", "a"]), ("c", []):
        record(name, code, *options, start=START.replace("torch.manual_seed(0)", ""))
    assert orthotrain("compare", "a", "b")[0] == 0
    assert orthotrain("compare", "a", "c")[0] == 2


def test_data_that_no_seed_repeats_has_no_bound(orthotrain, record):
    record("a", "torch.seed(); x = torch.randn(8, 4); train()")
    status, said = orthotrain("compare", "a", "a")
    assert (status, "when it was run again" in said) == (2, True), said


@pytest.mark.parametrize(
    ("a", "b", "status", "words"),
    [
        ("", "model.bfloat16(); x = x.bfloat16()", 0, "(bf16)"),
        pytest.param(
            *("", "model.insert(1, nn.Dropout()); model = torch.jit.script(model)", 0, "agree"),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript"),
        ),
        ("", "model[0].bias.requires_grad_(False)", 1, "gradient of 0.bias"),
        ("", "x[3] += 1", 2, "other samples"),
        ("x = torch.eye(4)[[0, 1]]", "x = torch.eye(4)[[2, 3]]", 2, "other samples"),
        (
            "model.insert(1, nn.BatchNorm1d(8))",
            "model.insert(1, nn.BatchNorm1d(8, momentum=0.2))",
            1,
            "buffer 1.running_mean",
        ),
    ],
)
def test_models_of_floats(orthotrain, record, a, b, status, words):
    record("a", f"{a}\ntrain()")
    record("b", f"{b}\ntrain()")
    found, said = orthotrain("compare", "a", "b")
    assert (found, words in said) == (status, True), said


def test_a_step_that_is_compiled_whole_says_that_its_samples_were_not_seen(orthotrain, record):
    record("a", "train()")
    code = """
    nn.init.normal_(model[0].weight)
    train(loss=torch.compile(lambda: model(x).square().mean(), backend="eager"))
    """
    record("b", code, "--like", "a")
    status, said = orthotrain("compare", "a", "b")
    assert (status, "Whether they saw the same samples" in said) == (0, True), said


@pytest.mark.parametrize("seed", [0, 4])
def test_a_relu_that_bf16_turns_is_no_departure(orthotrain, record, seed):
    code = f"""
    torch.manual_seed({seed})
    x = torch.randn(16, 3, 8, 8)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 32)
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(32, 5))
    loss = lambda: nn.functional.cross_entropy(model(x), torch.arange(16) % 5)
    """
    record("a", code + "train(loss=loss)")
    record("b", code + "train(loss=torch.autocast('cpu')(loss))")
    status, said = orthotrain("compare", "a", "b")
    assert (status, "(bf16)" in said) == (0, True), said


def test_wide_bounds_hide_no_fault_in_a_deep_relu_network(orthotrain, record):
    code = """
    model = nn.Sequential(*(y for _ in range(12) for y in (nn.Linear(64, 64), nn.ReLU())))[:-1]
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    optimizer = torch.optim.AdamW(model.parameters())
    for x in torch.randn(3, 32, 64):
        with torch.autocast("cpu"):
            loss = nn.functional.cross_entropy(model(x).float(), torch.arange(32))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    """
    record("sound", code)
    status, said = orthotrain("compare", "sound", "sound")
    assert (status, "Nothing departs, but" in said, "in fp32" in said) == (2, True, True), said
    for name, old, new, words in [
        ("kept", "optimizer.zero_grad", "dict", "no zero_grad"),
        ("doubled", "loss.backward", "(2 * loss).backward", "the norm of the gradients"),
    ]:
        record(name, code.replace(old, new))
        status, said = orthotrain("compare", "sound", name)
        assert (status, words in said) == (1, True), said


def test_models_that_take_turns_are_each_recorded(orthotrain, record):
    code = """
    maker = nn.Linear(4, 4)
    judging, making = (torch.optim.Adam(one.parameters()) for one in (model, maker))
    for step in range(5):
        judging.zero_grad()
        model(maker(x).detach()).mean().backward()
        judging.step()
        if ZEROES or step == 0:
            making.zero_grad()
        (-model(maker(x)).mean()).backward()
        making.step()
    """
    record("a", code.replace("ZEROES", "True"))
    record("b", code.replace("ZEROES", "False"))
    status, said = orthotrain("compare", "a", "b")
    assert (status, "step 2, first in the gradient of model1.weight" in said) == (1, True), said
