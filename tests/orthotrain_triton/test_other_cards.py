import os
import subprocess
import sys

import pytest

from tests.orthotrain_triton.offline import SHARED_MEMORY


@pytest.mark.parametrize(
    "cards",
    [
        # sm_86 has the oldest instructions and the least memory at once. sm_80 has the same
        # instructions and tiles, and spends its further memory on the norms alone.
        "86=everything 80=widest_norms",
        *(pytest.param(f"{card}=everything", marks=pytest.mark.slow) for card in (80, 89, 90)),
    ],
)
def test_every_kernel_compiles_and_fits_the_shared_memory(cards, pytestconfig):
    command = sys.executable, "-m", "tests.orthotrain_triton.offline", *cards.split()
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(
        command, env=environment, cwd=pytestconfig.rootpath, text=True
    )
    needs = [line.split() for line in printed.splitlines()]
    assert len({card for card, _, _ in needs}) == len(cards.split())
    assert sum(name == "dkdv_kernel" for _, name, _ in needs) == 3
    assert [need for need in needs if int(need[2]) > SHARED_MEMORY[int(need[0])]] == []
