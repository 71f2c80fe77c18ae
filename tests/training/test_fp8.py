"""`trainer.precision=fp8`: what it chooses, and where it is refused. The kernels are emulated."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from orthotrain import (
    BUILT_IN_OPS,
    GateConfig,
    Session,
    UsageError,
    load_config,
    load_model,
    run_gates,
)
from orthotrain.registry import default_registry
from orthotrain.training import fp8
from tests.training.runs import assert_same_weights, curve, result, resume, small_config, train

FP8 = "trainer.precision=fp8", "trainer.steps=4", "model.layers=1"

rope, swiglu = BUILT_IN_OPS["rope"].reference, BUILT_IN_OPS["swiglu"].reference
fault = SimpleNamespace(gain=1.0)  # of the weights' gradients


def rounded(x, dtype=torch.float8_e4m3fn):
    scale = 2 ** (x.abs().max().float() + 1e-30).log2().ceil() / 256
    return (x.float() / scale).to(dtype).float() * scale


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(a := rounded(x), b := rounded(weight))
        return (a @ b.T).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        (x, weight), dy = ctx.saved_tensors, rounded(dy, torch.float8_e5m2)
        return dy @ weight, fault.gain * dy.reshape(-1, len(weight)).T @ x.reshape(-1, x.shape[-1])


def linear(x, weight, bias=None):
    y = Product.apply(x, weight)
    return y if bias is None else y + bias.to(y.dtype)


def mlp(x, gate_up, down):
    return linear(swiglu(*linear(x, gate_up).chunk(2, -1)), down)


def qkv_rope(x, weight, cos, sin, *, heads, kv_heads):
    packed = linear(x, weight).unflatten(-1, (heads + 2 * kv_heads, -1)).transpose(1, 2)
    q, k, v = packed.split([heads, kv_heads, kv_heads], 1)
    return *rope(q, k, cos, sin), v


@pytest.fixture
def emulated(monkeypatch):
    anywhere = dict.fromkeys(["devices", "dtypes", "declines", "precompiling"])

    def on_cpu(one):
        return replace(one, function=globals()[one.op], **anywhere)

    registry = default_registry()
    offered = [on_cpu(x) if x.name == "fp8" else x for x in registry.implementations]
    monkeypatch.setattr(registry, "implementations", offered)


@pytest.fixture
def at_any_size(emulated, monkeypatch):
    for limit in "MIN_WIDTH", "MIN_TOKENS", "MIN_WORK":
        monkeypatch.setattr(fp8, limit, 0)


def test_a_cpu_declines_it():
    with pytest.raises(UsageError, match=r"precision=fp8 is refused: it runs on cuda, not cpu"):
        Session(small_config(precision="fp8"))


def test_a_run_is_audited_resumes_exactly_and_leaves_ordinary_weights(at_any_size, tmp_path):
    settings = *FP8, "ops.linear=composed", "optimizer.name=muon", "trainer.micro_batch_size=2"
    whole = train(tmp_path / "whole", *settings, "trainer.audit_every=4")
    resume(train(tmp_path / "paused", *settings, "trainer.pause_at=2"))
    assert_same_weights(whole, tmp_path / "paused")
    ran = result(whole)
    assert ran["precision"] == "fp8"
    assert [ran["ops"][op] for op in ("qkv_rope", "mlp", "linear")] == ["fp8", "fp8", "composed"]
    assert [share < 1 for _, share in curve(whole, "audit/mlp")] == [True, True]
    assert "fp8" not in load_model(whole).ops.names.values()
    with pytest.raises(UsageError, match="fp8 is only for training"):
        load_model(whole, precision="fp8")


def test_an_audit_stops_a_wrong_gradient(at_any_size, tmp_path, monkeypatch):
    monkeypatch.setattr(fault, "gain", 0.5)  # a scale that is off by one power of two
    assert "backward" in result(train(tmp_path, *FP8, "trainer.audit_every=4", status=1))["error"]


@pytest.mark.parametrize("gain", [1.0, 0.96])
def test_the_gates_judge_it_by_bounds_for_fp8(emulated, monkeypatch, gain):
    monkeypatch.setattr(fault, "gain", gain)
    gate = GateConfig(op="linear", case="plain.signed", workers=0)
    report = run_gates(small_config(precision="fp8"), gate)
    assert [x.check.name for x in report.results] == ["conformance/linear=fp8/bf16/plain.signed"]
    assert bool(report.failed) == (gain != 1)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["adapter.rank=2"], "a weight with an adapter"),
        ([f"ops.{op}=composed" for op in ("qkv_rope", "mlp", "linear")], "nothing to do"),
    ],
)
def test_it_is_refused_where_it_would_not_run(at_any_size, tmp_path, capsys, settings, reason):
    train(tmp_path, *FP8, *settings, status=2)
    assert reason in capsys.readouterr().err


def test_a_plain_module_is_refused(at_any_size):
    with pytest.raises(UsageError, match="leaves it nothing to do"):
        Session(small_config(precision="fp8"), model=torch.nn.Embedding(256, 256))


def test_it_is_refused_where_it_would_be_slower(emulated):
    with pytest.raises(UsageError, match="width of 16 and 32 tokens in a micro-batch it gains"):
        Session(small_config(precision="fp8", micro_batch_size=2))


def test_the_presets_that_gain_are_accepted_until_their_micro_batches_shrink():
    for preset in "125m", "qwen", "d12", "d24":
        config = load_config(f"model={preset}", "trainer.precision=fp8")
        fp8.refuse_small_fp8(config, processes=1)
        with pytest.raises(UsageError, match=r"needs at least [\d,]+ tokens"):
            fp8.refuse_small_fp8(config, processes=32)
