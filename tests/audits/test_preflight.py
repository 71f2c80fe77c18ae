import importlib
import sys
import threading
from contextlib import nullcontext

import pytest
import torch

from orthotrain import Implementation, RunFailed, Trainer, UsageError
from orthotrain.gates import default_registry
from tests.gates import faulty, sound
from tests.gates.support import on_cpu, registry_with
from tests.training.runs import assert_same_weights, exit_status, result, train
from tests.training.saboteur import installing

PLAIN = "model._target_=tests.audits.kernels.Plain"
NARROW = "model.layers=1", "trainer.steps=1", "model.dropout=0"


def size(samples, length):
    return f"trainer.batch_size={samples}", f"model.sequence_length={length}"


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ("rmsnorm=past_row_4096", size(80, 64)),
        ("attention=past_key_1024", size(1, 1100)),
        ("rope=past_position_2048", size(1, 2050)),
        ("loss=past_id_32767", ["model.vocab_size=32769"]),
        ("attention=only_multiples_of_256", size(2, 256)),
    ],
)
def test_a_kernel_that_is_wrong_only_at_the_runs_size_is_stopped(
    kernel, shape, precision, tmp_path
):
    train(tmp_path, *NARROW, *shape, f"ops.{kernel}", f"trainer.precision={precision}", status=1)
    ending = result(tmp_path)
    assert ending["steps"] == 0
    assert f"Preflight failed for ops.{kernel}" in ending["error"]
    assert "At the run's own size" in ending["error"]
    (saved,) = (tmp_path / "audits").iterdir()
    assert exit_status("replay", saved) == 1


def test_a_plugins_own_op_is_checked_in_a_users_own_model(tmp_path):
    train(tmp_path, PLAIN, "ops.softcap=softcap_past_row_5000", *size(80, 64), status=1)
    assert "own size:\nDeparts at: softcap, forward: output" in result(tmp_path)["error"]


def test_a_kernel_that_declines_the_runs_size_does_not_pass_on_skips(tmp_path):
    train(tmp_path, *NARROW, "ops.attention=only_multiples_of_256", status=2)
    assert (result(tmp_path)["status"], result(tmp_path)["steps"]) == ("declined", 0)


def fit(folder, op, function, others=None, *, model=None, given=None, computes_in=None, **trainer):
    """Trains one step with `function` as ops.<op>=mine, and returns the log."""
    model = {"layers": 2, "sequence_length": 16, "dropout": 0.1} | (model or {})
    pace = {"steps": 1, "batch_size": 2, "audit_every": 0, "eval_tokens": 32, "sample_tokens": 0}
    config = on_cpu({op: "mine"} | (others or {}), model=model, **pace | trainer)
    registry = registry_with(Implementation(op, "mine", function, computes_in=computes_in))
    Trainer(config, folder, model=given, registry=registry).fit()
    return (folder / "train.log").read_text()


@pytest.mark.parametrize("cap", [30.0, None, 1e5])
def test_a_kernel_is_judged_by_the_options_that_the_run_reaches(cap, tmp_path):
    with pytest.raises(RunFailed, match="cap-far-away") if cap == 1e5 else nullcontext():
        assert "0 failed" in fit(tmp_path, "loss", sound.loss_by_sigmoid, model={"logit_cap": cap})


def test_a_recompute_is_blamed_for_a_call_that_is_wrong_only_inside_it(tmp_path):
    def wrong_at_this_length(block, first, *rest):
        return (ring if first.shape[1:2] == (23,) else sound.recompute)(block, first, *rest)

    ring = faulty.ring_of_inputs(1)
    with pytest.raises(RunFailed, match=r"(?s)failed for ops.recompute=mine.*right by itself"):
        fit(tmp_path, "recompute", wrong_at_this_length, model={"sequence_length": 23})
    assert not (tmp_path / "audits").exists()


def test_a_declared_coarse_type_sets_the_bounds_of_a_run(tmp_path):
    def in_bf16(gate, up):
        return sound.swiglu(gate.bfloat16(), up.bfloat16()).to(gate.dtype)

    with pytest.raises(RunFailed, match="Preflight failed"):
        fit(tmp_path / "undeclared", "swiglu", in_bf16)
    log = fit(tmp_path / "declared", "swiglu", in_bf16, computes_in="bf16", audit_every=1)
    assert "passed, 0 failed" in log


def test_a_sound_plugin_passes_and_trains_as_it_would_unchecked(tmp_path):
    before = torch.get_rng_state()
    assert "passed, 0 failed" in fit(tmp_path / "gated", "rmsnorm", sound.rmsnorm)
    assert torch.equal(torch.get_rng_state(), before)
    assert "Preflight" not in fit(tmp_path / "plain", "rmsnorm", sound.rmsnorm, preflight=False)
    assert_same_weights(tmp_path / "gated", tmp_path / "plain")


def test_built_ins_need_no_preflight(tmp_path):
    assert "Preflight" not in (train(tmp_path, *NARROW) / "train.log").read_text()


def test_a_fusion_is_taken_beside_the_parts_that_auto_picks(tmp_path):
    assert "passed, 0 failed" in fit(tmp_path, "add_norm", sound.add_norm)


def test_fp32_shows_what_bf16_would_hide(tmp_path):
    with pytest.raises(RunFailed, match=r"ops.rmsnorm=mine[\s\S]*preflight=false"):
        fit(tmp_path, "rmsnorm", faulty.weight_gradient_slightly_off, precision="bf16")


def test_the_runs_own_combination_is_tried(tmp_path):
    fit(tmp_path / "alone", "attention", faulty.other_backend_when_recomputed)
    with pytest.raises(RunFailed, match=r"ops\.attention=mine ops\.recompute=on"):
        fit(tmp_path / "on", "attention", faulty.other_backend_when_recomputed, {"recompute": "on"})


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_recompute_is_stopped_in_a_model_where_it_loses_gradients(tmp_path):
    model = {"_target_": "tests.gates.faulty.FrozenEmbedding", "tie_embeddings": False}
    with pytest.raises(RunFailed, match=r"(?s)Culprit: +ops\.recompute=mine.*grad blocks"):
        fit(tmp_path, "recompute", sound.recompute, model=model)


def forgets_on_large_tensors(weights, gradients, means, *others, **settings):
    for mean in means:
        mean.mul_(mean.numel() < 10_000)
    sound.adamw(weights, gradients, means, *others, **settings)


def test_an_update_that_is_wrong_only_at_the_runs_size_is_stopped(tmp_path):
    with pytest.raises(RunFailed, match=r"own size:\nDeparts at: adamw"):
        fit(tmp_path, "adamw", forgets_on_large_tensors, model={"vocab_size": 1024})


def test_a_scripts_own_module_is_checked_in_a_copy(tmp_path):
    def module(width):
        return torch.nn.Sequential(torch.nn.Embedding(256, width), torch.nn.Linear(width, 256))

    log = fit(tmp_path / "small", "adamw", forgets_on_large_tensors, given=module(8))
    assert "passed, 0 failed" in log
    large = module(64)
    before = large[0].weight.detach().clone()
    with pytest.raises(RunFailed, match=r"own size:\nDeparts at: adamw"):
        fit(tmp_path / "large", "adamw", forgets_on_large_tensors, given=large)
    assert torch.equal(large[0].weight, before)
    large.lock = threading.Lock()
    with pytest.raises(UsageError, match=r"copy\.deepcopy"):
        fit(tmp_path / "locked", "adamw", sound.adamw, given=large)


PLUGIN = """
import orthotrain
import cached_helper

def rmsnorm(x, weight, bias=None, *, eps=1e-5):
    reference = orthotrain.BUILT_IN_OPS["rmsnorm"].reference
    return {factor} * cached_helper.FACTOR * reference(x, weight, bias, eps=eps)

@orthotrain.hookimpl
def orthotrain_implementations():
    return [orthotrain.Implementation("rmsnorm", "mine", rmsnorm)]
"""


def test_a_pass_is_remembered_until_a_shape_or_a_source_changes(tmp_path, monkeypatch):
    def preflight(*settings, status=0, reload=True):
        for name in ("cached_plugin", "cached_helper") if reload else ():
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        default_registry.cache_clear()
        folder = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        train(folder, *NARROW, "ops.rmsnorm=mine", *settings, status=status)
        return "cached" if "(cached)" in (folder / "train.log").read_text() else "ran"

    plugin, helper = tmp_path / "cached_plugin.py", tmp_path / "cached_helper.py"
    plugin.write_text(PLUGIN.format(factor=1))
    helper.write_text("FACTOR = 1")
    with installing("cached_plugin", tmp_path, monkeypatch):
        assert [preflight(), preflight("seed=1")] == ["ran", "cached"]
        assert preflight("model.sequence_length=32") == "ran"
        assert preflight("adapter.rank=2") == "ran"
        with monkeypatch.context() as patch:
            (tmp_path / "elsewhere").mkdir()
            (tmp_path / "elsewhere" / helper.name).write_text("FACTOR = 1.5")
            patch.syspath_prepend(tmp_path / "elsewhere")
            assert preflight(status=1) == "ran"
        assert preflight() == "cached"
        helper.write_text("FACTOR = 1.5")
        assert preflight(reload=False) == "ran"  # the old code passes, as it would in a notebook
        assert [preflight(status=1), preflight(status=1)] == ["ran", "ran"]
        helper.write_text("FACTOR = 1")
        plugin.write_text(PLUGIN.format(factor=1.5))
        assert preflight(status=1) == "ran"


@pytest.mark.gpu
def test_a_gpu_with_no_time_for_small_cases_still_finds_a_stale_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("orthotrain.gates.preflight.GPU_SECONDS", 0)
    train(tmp_path, "trainer.device=cuda", "ops.mlp=stale_in_any_precision", status=1)
    assert "Preflight failed" in result(tmp_path)["error"]
    assert ".updated" in result(tmp_path)["error"]
