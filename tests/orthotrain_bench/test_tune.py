import importlib
import json
import shlex
from pathlib import Path

import pytest
import yaml

from orthotrain.cli import main
from tests.huggingface.commands import SMALL
from tests.registry.installing import offering

# A clock that ticks once a reading, and that an implementation can put back. So every step takes
# as long as any other, less what its implementations save, and no test rests on a real timing.
SAVING = """
import functools

now = [0.0]

def clock():
    now[0] += 1e-3
    return now[0]

def saving(share, function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        now[0] -= 1e-3 * share
        return function(*args, **kwargs)
    return call

def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up

def mul(gate, up):
    return gate * up

def loss_that_ignores_its_cap(hidden, weight, targets, *, cap=None):
    return orthotrain.BUILT_IN_OPS["loss"].reference(hidden, weight, targets)

def muon_without_momentum(weights, gradients, momenta, copies=(), **options):
    reference = orthotrain.BUILT_IN_OPS["muon"].reference
    reference(weights, gradients, momenta, copies, **options | {"momentum": 0.0})
"""
QUICK = 'Implementation("swiglu", "quick", saving(0.1, swiglu))'
WRONG = 'Implementation("swiglu", "wrong", saving(0.2, mul))'
HELD = "ops.attention=composed", "ops.add_norm=composed", "ops.qkv_rope=composed"


@pytest.fixture
def tune(site, monkeypatch):
    def tune(offered, *overrides):
        """The winner's settings, and the candidates."""
        if not list(site.folder.iterdir()):
            site.write("acme", SAVING + offering(*offered))
        monkeypatch.setattr("time.perf_counter", importlib.import_module("plugin_acme").clock)
        main(
            [
                "tune",
                *SMALL,
                "trainer.device=cpu",
                "tune.seconds=0",
                "hydra.run.dir=out",
                *overrides,
            ]
        )
        tried = json.loads(Path("out/tune.json").read_text())["candidates"]
        return yaml.safe_load(Path("out/tuned.yaml").read_text()), tried

    return tune


def test_train_takes_the_winner_by_the_command_that_is_printed(site, capsys):
    Path("café ${x}.txt").write_text("to be or not to be " * 100)
    held = "ops.attention=composed", "data.path=café ${x}.txt", "trainer.device=cpu"
    main(["tune", *SMALL, *held, "tune.seconds=0", "hydra.run.dir=my tune"])
    printed = capsys.readouterr().out
    assert "0 failed" in printed
    tried = json.loads(Path("my tune/tune.json").read_text())["candidates"]
    assert [one["ops"]["recompute"] for one in tried[:3]] == ["off", "on", "selective"]
    assert {one["ops"]["mlp"] for one in tried} == {"native", "composed"}
    assert {one["ops"]["attention"] for one in tried} == {"composed"}

    _, *command = shlex.split(printed.splitlines()[-1])
    main([*command, "trainer.steps=1", "trainer.sample_tokens=0", "hydra.run.dir=run"])
    config = json.loads(Path("run/config.json").read_text())
    assert (config["model"]["width"], Path(config["data"]["path"]).name) == (32, "café ${x}.txt")
    assert json.loads(Path("run/result.json").read_text())["ops"] in [one["ops"] for one in tried]


def test_a_limit_that_nothing_meets_writes_no_config(site, capsys):
    held = "ops.attention=composed", "ops.recompute=off", "trainer.batch_size=2"
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *SMALL, *held, "tune.seconds=0", "tune.memory_gib=1e-6", "hydra.run.dir=out"])
    assert "Nothing fits tune.memory_gib" in capsys.readouterr().err
    assert not Path("out/tuned.yaml").exists()


def test_noise_wins_nothing_and_a_limit_is_met_by_the_largest_micro_batch_that_fits(tune):
    noise = 'Implementation("swiglu", "noise", saving(0.002, swiglu))'
    settings = *HELD, "ops.recompute=off", "trainer.batch_size=32"
    tuned, tried = tune([noise], *settings)
    assert {"ops.swiglu": "noise"} in [one["changes"] for one in tried]
    assert "noise" not in tuned["ops"].values()
    assert "micro_batch_size" not in tuned["trainer"]

    limit = 0.9 * tried[0]["peak_memory_bytes"] / 2**30
    tuned, _ = tune([noise], *settings, f"tune.memory_gib={limit}")
    assert tuned["trainer"]["micro_batch_size"] == 16


def test_recompute_wins_where_nothing_else_fits(tune):
    settings = *HELD, "model.layers=4", "trainer.micro_batch_size=32", "trainer.batch_size=32"
    tuned, tried = tune([], *settings)
    assert tuned["ops"]["recompute"] == "off"
    off, on, selective = (one["peak_memory_bytes"] / 2**30 for one in tried[:3])
    tuned, _ = tune([], *settings, f"tune.memory_gib={(on + min(off, selective)) / 2}")
    assert tuned["ops"]["recompute"] == "on"


def test_a_fast_kernel_that_fails_the_gates_gives_way_to_the_next(tune, capsys):
    tuned, _ = tune([QUICK, WRONG], *HELD)
    assert (tuned["ops"]["swiglu"], tuned["ops"]["attention"]) == ("quick", "composed")
    assert "Tuning again without ops.swiglu=wrong" in capsys.readouterr().err


def test_there_is_no_winner_if_what_the_user_named_fails_the_gates(tune, capsys):
    with pytest.raises(SystemExit, match="1"):
        tune([WRONG], *HELD, "ops.swiglu=wrong")
    assert "no winner" in capsys.readouterr().err


def test_a_modern_model_gets_only_what_passes_and_what_train_accepts(tune):
    offered = [
        QUICK,  # which relu2 never calls
        'Implementation("loss", "older", lambda hidden, weight, targets: None)',
        'Implementation("loss", "wrong", saving(0.2, loss_that_ignores_its_cap))',
        'Implementation("muon", "wrong", saving(0.05, muon_without_momentum))',
    ]
    options = "qk_norm=true", "activation=relu2", "logit_cap=2", "window=8", "layers=1"
    tuned, candidates = tune(offered, *(f"model.{x}" for x in options), "optimizer.name=muon")
    tried = {change for one in candidates for change in one["changes"].items()}
    assert tried >= {("ops.loss", "wrong"), ("ops.muon", "wrong"), ("ops.qkv_rope", "composed")}
    assert not any(key == "ops.swiglu" for key, _ in tried)
    assert (tuned["ops"]["loss"], tuned["ops"]["muon"]) == ("composed", "composed")
    main(["train", "--config-dir=out", "--config-name=tuned", "trainer.steps=1"])
