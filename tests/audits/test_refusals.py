"""Runs that would finish without having trained what was asked for."""

import random
from unittest import mock

import pytest
import torch

from orthotrain import Declined, Graphed
from tests.training.runs import assert_same_weights, losses, result, resume, train

PLAIN = "model._target_=tests.audits.kernels.Plain"
UNCHECKED = "trainer.preflight=false", "trainer.audit_every=0"


@pytest.mark.parametrize("reduction", ["mean", "mean over samples", "mean over tokens", "pair"])
def test_a_model_must_return_its_summed_loss(reduction, tmp_path):
    train(tmp_path, PLAIN, f"+model.options.reduction='{reduction}'", status=2)
    assert result(tmp_path)["steps"] == 0
    assert ("one number" if reduction == "pair" else "mean loss") in result(tmp_path)["error"]


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ([PLAIN, "ops.recompute=on"], "never calls ops.recompute"),
        ([PLAIN, "+model.options.capped=false", "ops.softcap=composed"], "never calls ops.softcap"),
        (["ops.softcap=softcap_past_row_5000"], "never calls ops.softcap"),
        (["model.qk_norm=true", "ops.qkv_rope=unfused"], "model.qk_norm=true"),
    ],
)
def test_a_named_implementation_that_would_never_run_is_refused(settings, why, tmp_path):
    train(tmp_path, *settings, *UNCHECKED, status=2)
    assert why in result(tmp_path)["error"]


def test_dropout_may_be_named_where_a_rate_of_zero_turns_it_off(tmp_path):
    train(tmp_path, "ops.dropout=own_dropout", "model.dropout=0", *UNCHECKED)


@pytest.mark.parametrize(("steps", "stop"), [(3, 3), (100, 21)])
def test_fp16_fails_when_no_loss_scale_gives_finite_gradients(steps, stop, tmp_path):
    settings = "ops.rmsnorm=never_finite_gradients", "trainer.precision=fp16", *UNCHECKED
    train(tmp_path, *settings, f"trainer.steps={steps}", status=1)
    assert (result(tmp_path)["status"], result(tmp_path)["steps"]) == ("failed", stop)
    assert not (tmp_path / "checkpoints").exists()


def test_own_masks_are_opted_into_recorded_and_reproducible(tmp_path):
    train(tmp_path / "refused", "ops.attention=sdpa", status=2)
    own = "ops.attention=sdpa", "trainer.own_masks=true", "optimizer.final_lr_fraction=1"
    own += ("optimizer.warmup_steps=0",)
    first = train(tmp_path / "first", *own)
    assert (result(first)["own_masks"], result(first)["exact_resume"]) == (True, False)
    torch.rand(3)
    before = torch.get_rng_state()
    second = train(tmp_path / "second", *own, "trainer.steps=5")
    assert torch.equal(torch.get_rng_state(), before)
    resume(second, "trainer.steps=8")
    assert_same_weights(first, second)
    unused = train(tmp_path / "unused", *own[1:])
    assert (result(unused)["own_masks"], result(unused)["exact_resume"]) == (False, True)
    assert losses(unused) != losses(first)


@pytest.mark.parametrize(
    ("drawer", "recomputes", "captures"),
    [
        (None, True, True),
        ("gpu", False, True),
        ("gpu", True, False),
        ("cpu", False, False),
        ("python", False, False),
    ],
)
def test_no_graph_holds_draws_that_a_replay_would_get_wrong(drawer, recomputes, captures):
    gpu = torch.Generator()
    draws = {"gpu": lambda: torch.rand(1, generator=gpu), "cpu": lambda: torch.rand(1)}

    def step():
        return drawer and (draws | {"python": random.random})[drawer]()

    both = torch.default_generator, gpu
    with (
        mock.patch("orthotrain.system.generators.torch_generators", return_value=both),
        mock.patch("orthotrain.system.graphs.torch.cuda"),
        mock.patch.object(Graphed, "_has_room", return_value=True),
    ):
        optional, required = (
            Graphed(step, torch.device("cpu"), required=one, recomputes=recomputes)
            for one in (False, True)
        )
        optional(), optional(), required()
        assert optional.enabled == captures
        if not captures:
            with pytest.raises(Declined, match="generator"):
                required()
