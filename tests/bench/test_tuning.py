"""The search, over made-up costs so that no test rests on a timing. The gates are real."""

from types import SimpleNamespace

import pytest
import torch

import orthotrain
from orthotrain.bench import tuning
from orthotrain.bench.steps import StepResult, bind_config
from tests.gates.support import registry_with

REFERENCE = orthotrain.BUILT_IN_OPS["swiglu"].reference
# What each setting multiplies (time, memory) by. A step starts at 100 ms and 8 GiB.
COSTS = {
    "attention=composed": (1.5, 2),
    "recompute=on": (1.3, 0.25),
    "recompute=selective": (1.1, 0.75),
    "swiglu=quick": (0.8, 1),
    "swiglu=wrong": (0.5, 1),
    "swiglu=noise": (0.99, 1),
    "loss=wrong": (0.5, 1),
    "loss=older": (0.5, 1),
    "muon=wrong": (0.5, 1),
}


@pytest.fixture(autouse=True)
def _made_up_costs(monkeypatch):
    def measure(label, config, seconds, registry):
        result = StepResult.of(label, config)
        result.ops = bind_config(config, registry).names
        split = config.trainer.batch_size / (config.trainer.micro_batch_size or 8)
        result.step_ms, result.peak_memory_bytes = 100 * split**0.5, 8 * 2**30 / split
        for op, name in result.ops.items():
            time, memory = COSTS.get(f"{op}={name}", (1, 1))
            result.step_ms *= time
            result.peak_memory_bytes *= memory
        return result

    monkeypatch.setattr(tuning, "measure_step", measure)


def tuner(*swiglus, ops=None, memory_gib=None):
    offered = [
        orthotrain.Implementation("swiglu", name, torch.mul if name == "wrong" else REFERENCE)
        for name in swiglus
    ]
    plugin = SimpleNamespace(orthotrain_implementations=orthotrain.hookimpl(lambda: offered))
    config = tuning.TuneConfig(
        ops=ops or {},
        trainer=orthotrain.TrainerConfig(device="cpu", batch_size=8),
        tune=tuning.TuneSettings(memory_gib=memory_gib),
    )
    return tuning.Tuner(config, orthotrain.Registry({"acme": plugin}))


@pytest.mark.parametrize(
    ("memory_gib", "changes"),
    [
        (None, {}),
        (6, {"ops.recompute": "selective"}),
        (4, {"ops.recompute": "on"}),
        (0.5, {"ops.recompute": "on", "trainer.micro_batch_size": 2}),
    ],
)
def test_the_fastest_that_fits_wins(monkeypatch, memory_gib, changes):
    monkeypatch.setattr(tuning, "run_gates", lambda *args, **kwargs: SimpleNamespace(failed=0))
    assert tuner("noise", memory_gib=memory_gib).winner().changes == changes


def test_a_fast_kernel_that_fails_the_gates_gives_way_to_the_next():
    search = tuner("quick", "wrong", ops={"attention": "composed"})
    ops = search.pinned(search.winner()).ops
    assert (ops["swiglu"], ops["attention"]) == ("quick", "composed")
    assert {"ops.swiglu": "wrong"} in [one.changes for one in search.candidates]


def test_there_is_no_winner_if_what_the_user_named_fails_the_gates():
    with pytest.raises(orthotrain.RunFailed, match=r"ops\.swiglu=wrong"):
        tuner("wrong", ops={"swiglu": "wrong", "attention": "composed"}).winner()


def loss_that_ignores_its_cap(hidden, weight, targets, *, cap=None):
    return orthotrain.BUILT_IN_OPS["loss"].reference(hidden, weight, targets)


def muon_without_momentum(weights, gradients, momenta, copies=(), **options):
    reference = orthotrain.BUILT_IN_OPS["muon"].reference
    reference(weights, gradients, momenta, copies, **options | {"momentum": 0.0})


def test_a_modern_model_gets_only_what_passes_and_what_train_accepts(tmp_path):
    offered = [
        orthotrain.Implementation("swiglu", "quick", REFERENCE),  # which relu2 never calls
        orthotrain.Implementation("loss", "older", lambda hidden, weight, targets: None),
        orthotrain.Implementation("loss", "wrong", loss_that_ignores_its_cap),
        orthotrain.Implementation("muon", "wrong", muon_without_momentum),
    ]
    registry = registry_with(*offered)
    options = {"qk_norm": True, "activation": "relu2", "logit_cap": 2.0, "window": 8}
    config = tuning.TuneConfig(
        model=orthotrain.ModelConfig(layers=1, width=32, sequence_length=16, **options),
        optimizer=orthotrain.OptimizerConfig(name="muon"),
        trainer=orthotrain.TrainerConfig(
            device="cpu", batch_size=8, steps=1, eval_tokens=16, sample_tokens=0
        ),
    )
    search = tuning.Tuner(config, registry)
    pinned = search.pinned(search.winner())
    tried = {change for one in search.candidates for change in one.changes.items()}
    assert tried >= {("ops.loss", "wrong"), ("ops.muon", "wrong"), ("ops.qkv_rope", "composed")}
    assert not any(key == "ops.swiglu" for key, _ in tried)
    assert (pinned.ops["loss"], pinned.ops["muon"]) == ("composed", "composed")
    assert orthotrain.Trainer(pinned, tmp_path, registry=registry).fit().steps == 1
