import os
import subprocess
import sys

import pytest

from tests.orthotrain_triton.offline import SHARED_MEMORY


@pytest.mark.parametrize("capability", [80, 89])
def test_every_kernel_compiles_and_fits_the_shared_memory(capability, pytestconfig):
    command = sys.executable, "-m", "tests.orthotrain_triton.offline", str(capability), "bfloat16"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(
        command, env=environment, cwd=pytestconfig.rootpath, text=True
    )
    needs = [line.split() for line in printed.splitlines()]
    assert sum(name == "dkdv_kernel" for name, _ in needs) == 3
    assert [(name, size) for name, size in needs if int(size) > SHARED_MEMORY[capability]] == []
