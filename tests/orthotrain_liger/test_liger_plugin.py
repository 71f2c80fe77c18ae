from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import orthotrain
from orthotrain.registry import default_registry

PROJECT = Path(__file__).parents[2] / "plugins" / "orthotrain-liger"
OPS = "rmsnorm", "swiglu", "rope", "loss"


def test_it_installs_and_says_what_it_cannot_serve(site, monkeypatch):
    site.pip_install(PROJECT)
    registry, gpu = default_registry(), torch.device("cuda")
    assert registry.problems == []
    monkeypatch.setattr("orthotrain_liger.find_spec", lambda name: None)
    for op in OPS:
        reasons = registry.find(op, "liger", gpu).reasons(orthotrain.Request(gpu, torch.bfloat16))
        assert reasons == ["liger-kernel isn't installed"]
    wide = orthotrain.Request(gpu, torch.bfloat16, width=70_000)
    assert "at most 65536" in registry.find("rmsnorm", "liger", gpu).reasons(wide)[0]
    with pytest.raises(orthotrain.UsageError, match="loss_memory=0"):
        registry.options("liger", {"liger": {"loss_memory": 0}})


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")
def test_the_adapters_pass_their_gates(site):
    site.pip_install(PROJECT)
    config = orthotrain.Config(ops=dict.fromkeys(OPS, "liger"))
    gate = orthotrain.GateConfig(level="brief", vary=False)
    orthotrain.run_gates(config, gate).raise_if_failed()


def test_it_is_a_switch_of_transformers_models_alone(site, monkeypatch):
    site.pip_install(PROJECT)
    monkeypatch.setattr("orthotrain_liger.patching.find_spec", lambda name: None)
    gate = orthotrain.GateConfig(switches=["liger"])
    with pytest.raises(orthotrain.UsageError, match="liger-kernel isn't installed"):
        orthotrain.run_gates(gate=gate, subject="transformers:llama")
    with pytest.raises(orthotrain.UsageError, match="liger is not a switch"):
        orthotrain.gate_model(torch.nn.Linear(2, 2), torch.ones(2), lambda m, x: m(x), gate=gate)
