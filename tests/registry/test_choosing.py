from types import SimpleNamespace

import pytest
import torch

import orthotrain
from orthotrain import Declined, DropoutKey, Implementation, ModelConfig, Registry, UsageError, bind

RMSNORM = orthotrain.BUILT_IN_OPS["rmsnorm"].reference


def offering(*implementations):
    hook = orthotrain.hookimpl(lambda: list(implementations))
    return Registry({"mine": SimpleNamespace(orthotrain_implementations=hook)})


@pytest.mark.parametrize(
    ("dtype", "expected"), [(torch.float32, "native"), (torch.bfloat16, "flash")]
)
def test_auto_takes_the_best_built_in_that_can_serve(dtype, expected):
    names = bind(model=ModelConfig(dropout=0.1), dtype=dtype).names
    assert (names["attention"], names["recompute"], names["dropout"]) == (expected, "off", "eager")


def test_auto_never_takes_a_third_party():
    registry = offering(Implementation("rmsnorm", "mine", RMSNORM, priority=999))
    assert bind(registry=registry).names["rmsnorm"] == "composed"


@pytest.mark.parametrize(("spelling", "name"), [(True, "on"), (False, "off"), ("true", "on")])
def test_yaml_booleans_name_recompute(spelling, name):
    assert bind({"recompute": spelling}).names["recompute"] == name


def test_a_named_implementation_that_cannot_serve_gives_the_reason_and_a_way_out():
    with pytest.raises(Declined) as refusal:
        bind({"attention": "sdpa"}, model=ModelConfig(dropout=0.1))
    assert str(refusal.value) == (
        "ops.attention=sdpa can't run with model.attention_dropout=0.1: its kernels draw "
        "their own masks.\nUse ops.attention=native, or set model.attention_dropout=0. "
        "Or set trainer.own_masks=true, which gives up exact resume."
    )
    with pytest.raises(Declined, match=r"runs on cuda, not cpu.\nUse ops.dropout=eager"):
        bind({"dropout": "fused"})


def test_unknown_names_are_refused_with_the_known_ones():
    with pytest.raises(UsageError, match=r"ops\.attention=flush .* composed, .*flash"):
        bind({"attention": "flush"})
    with pytest.raises(UsageError, match=r"ops\.atention is not an op"):
        bind({"atention": "flash"})


def test_a_fusion_never_bypasses_a_named_part():
    calls = []

    def swiglu(gate, up):
        calls.append(gate)
        return gate * up

    registry = offering(Implementation("swiglu", "mine", swiglu))
    assert bind(registry=registry).names["mlp"] == "native"
    ops = bind({"swiglu": "mine"}, registry=registry)
    ops.mlp(torch.ones(1, 2), torch.ones(6, 2), torch.ones(2, 3))
    assert (ops.names["mlp"], len(calls)) == ("composed", 1)
    with pytest.raises(Declined, match=r"ops\.mlp=native would bypass ops\.swiglu=mine"):
        bind({"swiglu": "mine", "mlp": "native"}, registry=registry)


def test_a_later_argument_is_passed_only_when_used_and_declined_if_undeclared():
    registry = offering(Implementation("dropout", "old", lambda x, *, p, key: x + 1))
    dropout = orthotrain.implementation("dropout", "old", registry=registry)
    x, key = torch.zeros(2), DropoutKey(0)
    assert dropout(x, p=0.5, key=key, mask=None, return_mask=False).tolist() == [1, 1]
    with pytest.raises(Declined, match="doesn't take the argument mask"):
        dropout(x, p=0.5, key=key, mask=x.bool())


def test_a_catch_all_does_not_swallow_a_later_argument_when_compiled():
    registry = offering(Implementation("dropout", "old", lambda x, *, p, key, **rest: x + 1))
    dropout = orthotrain.implementation("dropout", "old", registry=registry)
    x, key = torch.zeros(2), DropoutKey(0)
    assert torch.compile(dropout, backend="eager", fullgraph=True)(x, p=0.5, key=key).sum() == 2
    with pytest.raises(Declined, match="doesn't take the argument mask"):
        torch.compile(dropout, backend="eager")(x, p=0.5, key=key, mask=x.bool())


def test_own_masks_serve_only_where_they_are_named_and_accepted():
    model, q, key = ModelConfig(dropout=0.5), torch.ones(1, 1, 32, 8), DropoutKey(0)
    accepted = {"model": model, "dtype": torch.bfloat16, "own_masks": True}
    assert bind(**accepted).names["attention"] == "flash"
    attention = bind({"attention": "sdpa"}, **accepted).attention
    assert not torch.equal(*(attention(q, q, q, p=0.5, dropout_key=key) for _ in range(2)))
    refusing = orthotrain.implementation("attention", "sdpa")
    for function in refusing, torch.compile(refusing, backend="eager"):
        with pytest.raises(Declined, match="draw their own masks"):
            function(q, q, q, p=0.5, dropout_key=key)


def test_ops_run_outside_autocast():
    q = torch.randn(1, 1, 3, 8)
    attention = orthotrain.implementation("attention", "composed")
    with torch.autocast("cpu", torch.bfloat16):
        inside = attention(q, q, q)
    assert torch.equal(inside, attention(q, q, q))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight, **options: RMSNORM(x, weight, **options),
        lambda x, weight, **ops: RMSNORM(x, weight, **ops),
        lambda *options: RMSNORM(*options),
    ],
)
def test_a_catch_all_parameter_asks_for_nothing(function):
    ops = bind({"rmsnorm": "mine"}, registry=offering(Implementation("rmsnorm", "mine", function)))
    x, weight = torch.randn(2, 4), torch.ones(4)
    assert torch.equal(ops.rmsnorm(x, weight), RMSNORM(x, weight))


def test_a_declines_that_gives_no_text_is_reported():
    mine = orthotrain.Implementation("swiglu", "mine", torch.mul, declines=lambda request: True)
    (reason,) = mine.reasons(orthotrain.Request(torch.device("cpu"), torch.float32))
    assert "declines must return a str or None, not True" in reason
