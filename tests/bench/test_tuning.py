"""The search, over made-up costs so that no test rests on a timing. The gates are real."""

from types import SimpleNamespace

import pytest
import torch

import orthotrain
from orthotrain.bench import tuning
from orthotrain.bench.steps import StepResult, bind_config

REFERENCE = orthotrain.BUILT_IN_OPS["swiglu"].reference
# What each setting multiplies (time, memory) by. A step starts at 100 ms and 8 GiB.
COSTS = {
    "attention=composed": (1.5, 2),
    "recompute=on": (1.3, 0.25),
    "recompute=selective": (1.1, 0.75),
    "swiglu=quick": (0.8, 1),
    "swiglu=wrong": (0.5, 1),
    "swiglu=noise": (0.99, 1),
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
