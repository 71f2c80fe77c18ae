import os
import subprocess
import sys

import pytest

from orthotrain import Trainer
from tests.training.runs import small_config


def printed_by(script, root):
    command = sys.executable, "-m", f"tests.orthotrain_triton.{script}"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return subprocess.check_output(command, env=environment, cwd=root, text=True)


def test_a_rehearsal_leaves_the_step_nothing_to_compile(pytestconfig):
    printed = printed_by("rehearsal", pytestconfig.rootpath)
    assert printed == "5 kernels, 5 launchers, 0 in the main thread\n"


def test_a_repeated_launch_skips_the_search_and_gets_the_kernel_that_triton_would(pytestconfig):
    assert printed_by("relaunching", pytestconfig.rootpath) == "15 kernels, looked up 15 times\n"


@pytest.mark.gpu
def test_a_run_rehearses_and_ends_as_it_would_without(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rehearsed = Trainer(small_config(device="cuda")).fit().val_loss
    monkeypatch.setattr("orthotrain.training.checks.precompile", lambda *_: None)
    assert Trainer(small_config(device="cuda")).fit().val_loss == rehearsed
