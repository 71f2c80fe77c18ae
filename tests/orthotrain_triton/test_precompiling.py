import os
import subprocess
import sys

import pytest

from orthotrain import Trainer
from tests.training.runs import small_config


def test_a_rehearsal_leaves_the_step_nothing_to_compile(pytestconfig):
    command = sys.executable, "-m", "tests.orthotrain_triton.rehearsal"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(
        command, env=environment, cwd=pytestconfig.rootpath, text=True
    )
    assert printed == "5 kernels, 5 launchers, 0 in the main thread\n"


@pytest.mark.gpu
def test_a_run_rehearses_and_ends_as_it_would_without(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rehearsed = Trainer(small_config(device="cuda")).fit().val_loss
    monkeypatch.setattr("orthotrain.training.checks.precompile", lambda *_: None)
    assert Trainer(small_config(device="cuda")).fit().val_loss == rehearsed
