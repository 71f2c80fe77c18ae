"""Plugins that were written against the release still load, gate and train."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

import orthotrain
from tests.release.observing import RECORDED, command, write_corpus

SHAPE = {"layers": 1, "heads": 2, "width": 16, "mlp_width": 24, "sequence_length": 16}


def read(path):
    return json.loads(Path(path).read_text())


def train(folder, *overrides):
    shape = (f"model.{key}={value}" for key, value in SHAPE.items())
    quick = "trainer.steps=3", "trainer.sample_tokens=0", "trainer.device=cpu"
    data = f"data.path={write_corpus('.')}"
    command("train", *shape, *quick, data, f"hydra.run.dir={folder}", *overrides)
    return read(f"{folder}/result.json")


def test_the_plugin_that_the_release_wrote_loads_gates_and_trains(site):
    site.pip_install(RECORDED / "frozen")
    assert "frozen" in command("ops", "--device", "cpu", "--precision", "fp32")

    brief = "gate.level=brief", "gate.vary=false", "trainer.precision=fp32", "trainer.device=cpu"
    for part in "gate.op=rmsnorm", "gate.layer=orthogonality":
        command("gate", "ops.rmsnorm=frozen", *brief, part, "hydra.run.dir=gate")
        gates = read("gate/gates.json")
        assert gates["passed"] > 0 == gates["failed"]

    theirs, built_in = train("theirs", "experiment=frozen"), train("built-in")
    assert theirs["ops"]["rmsnorm"] == "frozen"
    assert read("theirs/config.json")["plugins"]["frozen"] == {"save_scale": False}
    assert theirs["val_loss"] == pytest.approx(built_in["val_loss"], abs=1e-4)

    Path("test_gates.py").write_bytes((RECORDED / "frozen/tests/test_gates.py").read_bytes())
    own_tests = [sys.executable, "-m", "pytest", "-q", "test_gates.py", "-k", "conformance and odd"]
    assert " passed" in subprocess.run(own_tests, check=True, capture_output=True, text=True).stdout


@dataclasses.dataclass
class Options:
    label: str = "default"


class EveryHook:
    """A plugin with each hook of API 1. It notes what reaches it."""

    def __init__(self):
        self.heard = set()

    @orthotrain.hookimpl
    def orthotrain_api_version(self):
        self.heard.add("api_version")
        return 1

    @orthotrain.hookimpl
    def orthotrain_config_path(self):
        self.heard.add("config_path")
        return f"file://{RECORDED}/frozen/orthotrain_frozen/conf"

    @orthotrain.hookimpl
    def orthotrain_options(self):
        return Options

    @orthotrain.hookimpl
    def orthotrain_ops(self):
        case = orthotrain.Case("small", lambda draw: orthotrain.Call(draw.activation(3, 5)))
        return [orthotrain.Op(name="double", reference=lambda x: 2 * x, cases=lambda: [case])]

    @orthotrain.hookimpl
    def orthotrain_implementations(self):
        def added(x, *, options):
            self.heard.add(options.label)
            return x + x

        return [orthotrain.Implementation(op="double", name="added", function=added)]

    @orthotrain.hookimpl
    def orthotrain_gates(self):
        return [orthotrain.Gate("noted", lambda *given: self.heard.add("gate"))]

    @orthotrain.hookimpl
    def orthotrain_listeners(self, run):
        heard = self.heard

        class Noting(orthotrain.Listener):
            def on_step(self, run, metrics):
                heard.update(metrics)

            def on_end(self, run):
                heard.add(run.result.status)

        return [Noting()]


def test_every_released_hook_is_still_called(tmp_path):
    plugin = EveryHook()
    registry = orthotrain.Registry({"every": plugin})
    assert registry.problems == []
    config = orthotrain.Config(
        model=orthotrain.ModelConfig(**SHAPE),
        data=orthotrain.DataConfig(path=str(write_corpus(tmp_path))),
        trainer=orthotrain.TrainerConfig(steps=1, sample_tokens=0, device="cpu"),
        plugins={"every": {"label": "options"}},
    )
    for gate in orthotrain.GateConfig(op="double"), orthotrain.GateConfig(layer="custom"):
        report = orthotrain.run_gates(config, gate, registry=registry)
        assert report.passed
        report.raise_if_failed()
    orthotrain.Trainer(config, tmp_path / "run", registry=registry).fit()
    assert plugin.heard >= {
        "api_version",
        "config_path",
        "options",
        "gate",
        "train/loss",
        "finished",
    }
