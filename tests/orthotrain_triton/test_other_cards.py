import os
import subprocess
import sys

import pytest

from tests.orthotrain_triton.calls import SHARED_MEMORY


@pytest.fixture
def run(pytestconfig):
    def output_of(script, *arguments):
        command = sys.executable, "-m", f"tests.orthotrain_triton.{script}", *arguments
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        return subprocess.check_output(
            command, env=environment, cwd=pytestconfig.rootpath, text=True
        )

    return output_of


def test_the_tightest_fits_compile_and_fit_the_shared_memory(run):
    """sm_86 has the oldest instructions and the least memory at once.

    sm_80 has the same instructions and tiles, and spends its further memory on the norms alone.
    sm_90 has kernels of its own, and sm_100 needs more memory than it for the same tiles.
    """
    cards = "86=everything", "80=widest_norms", "90=widest_heads", "90=hopper", "100=widest_heads"
    needs = [line.split() for line in run("offline", *cards).splitlines()]
    assert {card for card, _, _ in needs} == {card.partition("=")[0] for card in cards}
    expected = {
        "flash.backward.dkdv_kernel": [*["86"] * 3, "90", "100"],
        "hopper.attention.backward.backward_kernel": ["90"],
        "hopper.mlp._kernel": ["90"] * 2,  # without and with a low-rank term
        "hopper.projection._kernel": ["90"] * 3,
        "hopper.logits._kernel": ["90"] * 2,  # for the powers, and for the logits
        "hopper.loss._product_kernel": ["90"] * 2,
        "hopper.loss_gradients._weight_kernel": ["90"] * 2,
    }
    for kernel, compiled_for in expected.items():
        assert [card for card, name, _ in needs if name == kernel] == compiled_for
    assert [need for need in needs if int(need[2]) > SHARED_MEMORY[int(need[0])]] == []


@pytest.mark.slow
@pytest.mark.parametrize("card", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits_at_every_head_size(run, card):
    assert "heads of 256" in run("every_card", str(card))
