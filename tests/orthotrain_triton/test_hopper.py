"""The kernels for the H100 and H200, at sizes where each program takes many tiles."""

import importlib
from unittest import mock

import pytest
import torch

from orthotrain import BUILT_IN_OPS, Call, Inputs
from orthotrain.bench.trial import error_bound, relative_error
from orthotrain.ops.attention.cases import log_normal, make_call
from orthotrain.training.graphs import Graphed
from tests.orthotrain_triton.calls import results

pytestmark = pytest.mark.gpu
MASKS = {
    "plain": {},
    "dropout": {"p": 0.1},
    "documents": {"documents": log_normal(200), "p": 0.1},
    "window": {"window": 200, "p": 0.1},
}


@pytest.fixture
def draw(device):
    if torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("it needs an H100 or H200")
    return Inputs(device, torch.bfloat16)


def assert_steady(function, call, device):
    """It gives the same bits each time, under a CUDA graph too. Returns its results."""
    first = results(function, call)
    graphed = Graphed(lambda: results(function, call), device)
    for _ in range(20):
        torch.testing.assert_close(graphed(), first, rtol=0, atol=0)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    torch.testing.assert_close(results(compiled, call), first)
    return first


@pytest.mark.parametrize("mask", MASKS)
def test_attention_repeats_and_agrees_with_the_kernels_for_any_card(mask, kernel, draw):
    flash = importlib.import_module("orthotrain_triton.flash")
    if not flash.compiler_suits_hopper():
        pytest.skip("this release of Triton doesn't use them")
    call = make_call(draw, shape=(4, 16, 1500, 128), kv_heads=8, **MASKS[mask])
    with mock.patch.object(flash, "_hopper", wraps=flash._hopper) as used:
        results(kernel("attention"), call)
    assert used.call_count == 2
    got = assert_steady(kernel("attention"), call, draw.device)
    with mock.patch.object(flash, "HOPPER_COMPILERS", ()):
        assert relative_error(got, results(kernel("attention"), call)) < error_bound(draw.dtype)


def test_the_loss_repeats_and_agrees_with_its_reference(kernel, draw):
    hidden, weight = draw.activation(3000, 256), draw.weight(20_001, 256, std=0.2, narrow=True)
    hidden.detach()[::500] *= 20  # these tokens' losses are so large that they are computed again
    call = Call(hidden, weight, draw.integers(3000, below=20_001))
    assert importlib.import_module("orthotrain_triton.hopper_loss").suits(hidden, weight)

    def in_fp32(hidden, weight, targets):
        return BUILT_IN_OPS["loss"].reference(hidden.float(), weight.float(), targets)

    got = assert_steady(kernel("loss"), call, draw.device)
    assert relative_error(got, results(in_fp32, call)) < error_bound(draw.dtype)
