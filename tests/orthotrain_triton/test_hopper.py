"""The kernels for the H100 and H200, at sizes where each program takes many tiles."""

import importlib
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

from orthotrain import BUILT_IN_OPS, Call, Inputs, implementation
from orthotrain.ops.attention.cases import log_normal, make_call
from orthotrain.system.graphs import Graphed
from orthotrain_bench.ops import error_bound, relative_error
from tests.orthotrain_triton.calls import results, wide_mlp

pytestmark = pytest.mark.gpu
ATTENTION, PRODUCTS = "orthotrain_triton.hopper.attention", "orthotrain_triton.hopper.products"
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


def gluon_launches(module, function, call):
    """How many of the module's kernels a call launches, forward and backward."""
    module = importlib.import_module(module)
    kernels, launch = [], module.launch

    def counted(kernel, *args, **kwargs):
        kernels.append(kernel)
        launch(kernel, *args, **kwargs)

    # A Mock would keep the tensors, and with them an autograd graph that a later capture trips on.
    with mock.patch.object(module, "launch", counted):
        results(function, call)
    return len(kernels)


def without_gluon():
    return importlib.import_module("orthotrain_triton.hopper.compilers").forcing_gluon(False)


def assert_steady_and_the_same_without_gluon(function, call, draw):
    got = assert_steady(function, call, draw.device)
    with without_gluon():
        assert relative_error(got, results(function, call)) < error_bound(draw.dtype)


@pytest.mark.parametrize("mask", MASKS)
def test_attention_repeats_and_agrees_with_the_kernels_for_any_card(mask, kernel, draw):
    call = make_call(draw, shape=(4, 16, 1500, 128), kv_heads=8, **MASKS[mask])
    assert gluon_launches(ATTENTION, kernel("attention"), call) == 3
    assert_steady_and_the_same_without_gluon(kernel("attention"), call, draw)


@pytest.mark.parametrize(
    "how",
    [
        {"keys": 2500, "window": 200},  # keys that no query sees
        {"keys": 700},  # queries that see no key
        {"keys": 700, "causal": False, "documents": log_normal(200)},
        {"keys": 700, "causal": False, "means": (3, -3, 0)},  # padding outscores every key
    ],
)
def test_attention_sums_dq_with_unequal_lengths(how, kernel, draw):
    call = make_call(draw, shape=(4, 16, 1500, 128), kv_heads=8, **how)
    got = results(kernel("attention"), call)
    with without_gluon():
        assert relative_error(got, results(kernel("attention"), call)) < error_bound(draw.dtype)


def test_attention_keeps_its_bits_while_other_streams_take_multiprocessors(kernel, draw):
    """Its programs wait for each other, and here only some of them run at a time."""
    call = make_call(draw, shape=(2, 4, 4096, 128), kv_heads=2)
    expected, got = results(kernel("attention"), call), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(priority=-(i % 2)) for i in range(4)] * 5:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(2_000_000)  # so that the host gets ahead
            own = call.map(lambda x: x.detach().requires_grad_(x.requires_grad))
            got.append(results(kernel("attention"), own))
    torch.cuda.synchronize()
    torch.testing.assert_close(got, [expected] * len(got), rtol=0, atol=0)


@pytest.mark.parametrize(("activation", "width"), [("swiglu", 1000), ("geglu", 512)])
def test_the_mlp_repeats_and_agrees_with_the_kernels_for_any_card(activation, width, kernel, draw):
    call = wide_mlp(draw, rows=9001, hidden=2056, width=width, activation=activation)
    assert gluon_launches(PRODUCTS, kernel("mlp"), call) == 2  # those that end in the hidden layer
    assert_steady_and_the_same_without_gluon(kernel("mlp"), call, draw)


@pytest.mark.parametrize("width", [512, 1000])
def test_relu2_repeats_and_agrees_with_the_kernels_for_any_card(width, kernel, draw):
    """Those round its slope in another way, and they are what a compiled call gets."""
    mlp, call = (
        kernel("mlp"),
        wide_mlp(draw, rows=9001, hidden=2056, width=width, activation="relu2"),
    )
    assert gluon_launches(PRODUCTS, mlp, call) == 2
    first, graphed = results(mlp, call), Graphed(lambda: results(mlp, call), draw.device)
    for _ in range(20):
        torch.testing.assert_close(graphed(), first, rtol=0, atol=0)
    with without_gluon():
        assert relative_error(first, assert_steady(mlp, call, draw.device)) < error_bound(
            draw.dtype
        )


def test_low_rank_terms_repeat_and_agree_with_the_kernels_for_any_card(kernel, draw):
    call = wide_mlp(draw, rows=8191, hidden=2040, width=1000, rank=16)
    assert gluon_launches(PRODUCTS, kernel("mlp"), call) == 4  # each weight, forward and backward
    assert_steady_and_the_same_without_gluon(kernel("mlp"), call, draw)


def test_a_replayed_loss_follows_how_many_tokens_count(kernel, draw):
    hidden, weight = draw.activation(3000, 64), draw.weight(20_001, 64, std=0.1, narrow=True)
    every = draw.integers(3000, below=20_001)
    call = Call(hidden, weight, every.clone())
    graphed = Graphed(lambda: results(kernel("loss"), call), draw.device)
    for share in 1, 1, 0.3, 0.7, 0.01, 1:
        call.args[2].copy_(every.where(torch.rand(3000, device=draw.device) < share, -100))
        exact = results(lambda *x: BUILT_IN_OPS["loss"].reference(x[0].double(), *x[1:]), call)
        assert relative_error(graphed(), exact) < error_bound(draw.dtype)


@pytest.mark.parametrize(("mode", "launches"), [("selective", 1), ("on", 2)])
def test_selective_recompute_keeps_the_mlps_projections(mode, launches, kernel, draw):
    recomputed = partial(implementation("recompute", mode), kernel("mlp"))
    assert gluon_launches(PRODUCTS, recomputed, wide_mlp(draw, rows=3, hidden=8)) == launches


@pytest.mark.parametrize("cap", [None, 15, 100.0])
@pytest.mark.parametrize("gluon", [True, False])
def test_the_loss_repeats_and_agrees_with_its_reference(gluon, cap, kernel, draw):
    hidden, weight = draw.activation(3000, 256), draw.weight(20_001, 256, std=0.2, narrow=True)
    hidden.detach()[::500] *= 20  # these tokens' losses are so large that they are computed again
    call = Call(hidden, weight, draw.integers(3000, below=20_001), cap=cap)
    assert importlib.import_module("orthotrain_triton.hopper.loss").suits(hidden, weight)
    if gluon:
        assert gluon_launches(PRODUCTS, kernel("loss"), call) == 6  # two for each chunk

    def in_fp32(hidden, weight, targets, cap):
        return BUILT_IN_OPS["loss"].reference(hidden.float(), weight.float(), targets, cap=cap)

    with nullcontext() if gluon else without_gluon():
        got = assert_steady(kernel("loss"), call, draw.device)
    assert relative_error(got, results(in_fp32, call)) < error_bound(draw.dtype)


@pytest.mark.parametrize("below", [5, 20, 45, 60])
def test_the_loss_is_right_however_unlikely_its_targets(below, kernel, draw):
    """Its exponents are coarsest just short of a loss of 55, past which they are computed again."""
    hidden, weight = draw.activation(256, 64), draw.weight(1024, 64, std=0.125, narrow=True)
    hidden.detach()[:, 0], weight.detach()[:, 0], weight.detach()[0, 0] = 1, 0, -below
    call = Call(hidden, weight, draw.integers(256, below=1))
    assert gluon_launches(PRODUCTS, kernel("loss"), call) == 2
    exact = results(lambda *x: BUILT_IN_OPS["loss"].reference(x[0].double(), *x[1:]), call)
    assert relative_error(results(kernel("loss"), call), exact) < error_bound(draw.dtype)


def test_an_unknown_compiler_is_gated_in_the_middle_of_a_capture(
    kernel, draw, monkeypatch, tmp_path
):
    call = wide_mlp(draw, rows=300, hidden=264)
    expected = results(kernel("mlp"), call)
    graphed = Graphed(lambda: gluon_launches(PRODUCTS, kernel("mlp"), call), draw.device)
    assert [graphed(), graphed()] == [1, 1]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("triton.__version__", "9.0.0")
    assert graphed() == 1  # the third call is the one that is captured
    assert [path.read_text() for path in tmp_path.glob("orthotrain/*.txt")] == ["passed"]
    torch.testing.assert_close(results(kernel("mlp"), call), expected, rtol=0, atol=0)
