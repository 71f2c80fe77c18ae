"""A run that would be silently wrong is made right, or is refused."""

import time
from functools import partial

import pytest
import torch

from examples.plain_module import CausalConvolutions
from orthotrain import (
    Callback,
    DropoutKey,
    Listener,
    RunFailed,
    Session,
    Trainer,
    UsageError,
    generate,
    load_model,
)
from orthotrain.training.listeners import _checksums
from tests.training.runs import assert_same_weights, checkpoints, result, small_config
from tests.training.scripted import resume, train
from tests.training.test_session import SEAMS, STOPPING, assert_equal, saved


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("how", ["next", "faint", "gated", "mean", "training"])
def test_a_model_that_sees_ahead_is_stopped_before_step_1(how, precision):
    config = small_config(precision=precision)
    config.model.block, config.model.options = f"{SEAMS}.Peeking", {"how": how}
    with pytest.raises(UsageError, match="can see ahead"):
        Session(config)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_router_whose_shapes_follow_the_tokens_is_not_taken_for_one(precision):
    for seed in range(5):
        config = small_config(precision=precision)
        config.seed, config.model.block = seed, f"{SEAMS}.NoisyExperts"
        assert Session(config).step()["train/loss"] > 0


def test_so_is_one_that_sees_ahead_only_in_its_loss():
    config = small_config()
    config.model._target_ = f"{SEAMS}.ReadingItsTargets"
    with pytest.raises(UsageError, match="can see ahead"):
        Session(config)


def test_a_small_sum_trains_and_a_large_mean_is_refused(tmp_path, capsys):
    train(tmp_path / "sum", f"model._target_={SEAMS}.Distilled")
    train(tmp_path / "mean", f"model._target_={SEAMS}.MeanOverTokens", status=2)
    assert "returns a mean loss" in capsys.readouterr().err


def test_pythons_and_numpys_draws_follow_the_seed(tmp_path):
    block = f"model.block={SEAMS}.Drawing"
    whole = train(tmp_path / "whole", block)
    resume(train(tmp_path / "parts", block, STOPPING), "trainer.listeners=[]")
    assert_same_weights(whole, tmp_path / "parts")
    for mode in "on", "selective":
        assert_same_weights(
            whole, train(tmp_path / mode, block, f"ops.recompute={mode}"), atol=1e-6
        )


def test_a_listeners_change_of_the_weights_reaches_every_rank(tmp_path, capsys):
    shrinking = f"trainer.listeners=[{SEAMS}.Shrinking]"
    alone = train(tmp_path / "alone", shrinking)
    assert_same_weights(alone, train(tmp_path / "ddp", shrinking, "trainer.processes=2"), atol=2e-5)
    train(tmp_path / "fsdp", shrinking, "trainer.processes=2", "trainer.strategy=fsdp", status=2)
    assert "orthotrain.Callback" in capsys.readouterr().err


class Scaling(Callback):
    def __init__(self, factors):
        self.factors = factors

    def on_update(self, run):
        run.model.norm.weight.data.mul_(self.factors.get(run.step, 1))


@pytest.mark.parametrize("factor", [300.0, 1e30, torch.inf])
def test_ruined_weights_fail_the_run_and_never_replace_sound_ones(factor, tmp_path):
    config = small_config(checkpoint_every=2, keep_checkpoints=1, eval_every=2)
    with pytest.raises(RunFailed, match="diverged"):
        Trainer(config, tmp_path, callbacks=[Scaling({4: factor})]).fit()
    assert result(tmp_path)["status"] == "failed"
    assert checkpoints(tmp_path) == ["best-00000002", "step-00000002"]


def test_a_spike_that_passes_is_no_failure(tmp_path):
    config = small_config(checkpoint_every=2, keep_checkpoints=9)
    Trainer(config, tmp_path, callbacks=[Scaling({4: 300, 5: 1 / 300})]).fit()
    assert checkpoints(tmp_path)[1:] == [f"step-0000000{step}" for step in (2, 6, 8)]


def test_a_run_that_does_not_recover_ends_early(tmp_path):
    config = small_config(steps=10_000, log_every=10)
    config.optimizer.lr = 0.0
    with pytest.raises(RunFailed, match="diverged"):
        Trainer(config, tmp_path, callbacks=[Scaling({4: 300})]).fit()
    assert result(tmp_path)["steps"] == 210


def test_a_loop_of_ones_own_cannot_save_weights_that_are_not_finite(tmp_path):
    session = Session(small_config(), callbacks=[Scaling({1: torch.inf})])
    session.step()
    with pytest.raises(RunFailed, match="weights are not finite"):
        session.save(tmp_path)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_run_saves_by_the_clock_and_keeps_what_was_asked_for(tmp_path, monkeypatch):
    kept = {}

    class Watch(Listener):
        def on_step(self, run, metrics):
            monkeypatch.setattr(time, "monotonic", lambda step=run.step: 1e9 + 400 * step)

        def on_checkpoint(self, run, folder):
            kept[run.step] = [int(x[5:]) for x in checkpoints(tmp_path) if x.startswith("step")]

    config = small_config(checkpoint_every=4, keep_checkpoints=1)
    Trainer(config, tmp_path, listeners=[Watch()]).fit()
    assert (kept[2], kept[4], kept[6], kept[8]) == ([2], [4], [4, 6], [8])


def test_an_optimizers_own_weights_for_evaluation_are_validated_and_saved(tmp_path):
    name = f"optimizer.name={SEAMS}.Averaging"
    whole = train(tmp_path / "whole", name)
    resume(
        train(tmp_path / "parts", name, STOPPING, "trainer.eval_every=1"), "trainer.listeners=[]"
    )
    assert_same_weights(whole, tmp_path / "parts")
    config = small_config()
    config.optimizer.name = f"{SEAMS}.Averaging"
    session = Session(config)
    for _ in range(8):
        session.step()
    assert_equal(saved(whole), {k: 0.7 * x for k, x in session.model.state_dict().items()})
    plain = Session(small_config(), model=load_model(whole))
    assert plain.validate() == result(whole)["val_loss"]


def test_a_blocks_norm_is_the_final_norm_too():
    config = small_config()
    config.model.block = f"{SEAMS}.LayerNormed"
    assert isinstance(Session(config).model.norm, torch.nn.LayerNorm)


def test_a_compiled_backward_is_not_rounded_by_autocast(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))

    def gradients(compile):
        config = small_config(precision="bf16", compile=compile)
        config.model.layers, config.ops = 1, {"attention": "composed"}
        session = Session(config)
        session.backprop(session.batch(1), DropoutKey(0), 1.0)
        return [p.grad for p in session.model.parameters()]

    assert_equal(gradients(True), gradients(False))


class Muted(torch.nn.Identity):
    """It acts on a change of mode, as a layer that merges its adapter for eval mode does."""

    def train(self, mode=True):
        self.gain = float(mode)
        return super().train(mode)


@pytest.mark.parametrize("generates", [False, True])
def test_validating_or_generating_leaves_each_part_in_its_own_mode(generates):
    session = Session(small_config())
    model = session.model
    model.muted = Muted().train()
    model.blocks[0].eval()
    modes = [module.training for module in model.modules()]
    if generates:
        list(generate(model, [1], max_tokens=2, sequence_length=8))
    else:
        session.validate()
    assert [module.training for module in model.modules()] == modes
    assert model.muted.gain == 1


def test_a_listeners_change_shows_in_a_16_bit_weight_of_odd_size():
    model = torch.nn.Linear(3, 5, dtype=torch.bfloat16)  # as a frozen base's shard may be
    before = _checksums(model)
    model.bias.data[-1] += 1
    assert [x == y for x, y in zip(before, _checksums(model), strict=True)] == [True, False]


def test_the_closing_sample_of_a_given_model_is_from_the_weights_that_are_saved(tmp_path):
    class Saying(Callback):
        def on_evaluate(self, run):
            run.model.head.bias[ord("z")] = 1e4

    class Hearing(Listener):
        def on_sample(self, run, text):
            self.text = text

    model, heard = CausalConvolutions(), Hearing()
    model.register_forward_hook(lambda *_: None)  # for which a built model would be copied
    config = small_config(steps=1, sample_tokens=4, max_loss=1e9)
    Trainer(config, tmp_path, model=model, callbacks=[Saying()], listeners=[heard]).fit()
    assert heard.text == "zzzz"


def test_a_given_model_gets_the_adapter_that_its_ranks_trained(tmp_path):
    config, model = small_config(steps=2, processes=2), CausalConvolutions()
    config.adapter.rank = 2
    Trainer(config, tmp_path, model=model).fit()
    assert_equal(dict(model.state_dict()), saved(tmp_path))


def test_adding_an_adapter_leaves_a_frozen_part_in_eval_mode():
    config, model = small_config(), CausalConvolutions()
    config.adapter.rank = 2
    model.embedding.eval()
    Session(config, model=model)
    assert [x for x in model.modules() if not x.training] == [model.embedding]
