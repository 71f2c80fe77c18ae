"""The tutorial's examples work as an installed plugin, and the reference misses nothing."""

import dataclasses
import json
import re
import runpy
from pathlib import Path

import pytest

import orthotrain
from orthotrain.cli import main
from orthotrain.registry.validation import HOOKS
from orthotrain_bench.settings import BenchSettings
from orthotrain_bench.tune import TuneSettings
from tests.docs.test_run_pages import blocks
from tests.huggingface.commands import train

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (DOCS / f"{name}.md").read_text(encoding="utf-8")


def read(path):
    return json.loads(Path(path).read_text())


def names_in(text):
    return set(re.findall(r"`([\w.]+)[`(]", text))


@pytest.fixture
def tutorial(site):
    """The guide's plugin, with the manual's listener, and its model made to call the new op."""
    (model,) = blocks("extending", "python", "A model")
    capping = 'x = self.ops.softcap(x, limit=self.config.options.get("limit", 30.0))'
    model = model.replace("if targets is None:", f"{capping}\n        if targets is None:")
    (listener,) = blocks("extending", "python", "Callbacks and listeners")
    site.write("mine", "\n".join([*blocks("kernels", "python")[1:], model, listener]))
    return "model._target_=plugin_mine.Bigram"


def test_the_new_op_the_new_gate_and_the_model_are_gated(tutorial):
    brief = "gate.level=brief", "trainer.device=cpu", "trainer.precision=fp32", "gate.vary=false"
    main(["gate", tutorial, "ops.softcap=composed", *brief, "hydra.run.dir=gate"])
    passed = [x["name"] for x in read("gate/gates.json")["checks"] if x["status"] == "passed"]
    for part in "conformance/softcap=composed", "swiglu-of-zero", "invariants/", "orthogonality/":
        assert any(part in name for name in passed), part


def test_the_new_op_is_benchmarked(tutorial):
    main(["bench", "bench.ops=softcap", "bench.peers=[]", "bench.seconds=0", "hydra.run.dir=out"])
    (row,) = read("out/bench.json")["results"]
    assert (row["op"], row["workload"], row["status"]) == ("softcap", "256x1024", "timed")


def test_the_model_trains_and_the_listener_hears_it(tutorial):
    listening = "trainer.listeners=[plugin_mine.LossFile]"
    run = train(Path("run"), tutorial, listening, "+model.options.limit=5", "model.dropout=0.1")
    step, loss = (run / "losses.txt").read_text().split()
    assert (int(step), float(loss)) == (2, read(run / "result.json")["train_loss"])


def test_the_script_runs(tutorial):
    runpy.run_module("plugin_mine", run_name="__main__")
    (result,) = Path("runs").glob("*/result.json")
    assert read(result)["ops"]["swiglu"] == "draft"


def test_the_public_api_is_listed_in_full_and_exists():
    table = page("plugins").partition("## The public API")[2].split("\n\n")[2]
    assert names_in(table) == set(orthotrain.__all__)
    assert all(hasattr(orthotrain, name) for name in orthotrain.__all__)


def test_each_hook_field_and_event_is_described():
    kinds = orthotrain.Implementation, orthotrain.Op, orthotrain.Request, orthotrain.Run
    fields = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    events = [name for name in vars(orthotrain.Listener) if name.startswith("on_")]
    filled_in = {"plugin", "package"}  # by the registry
    assert {*HOOKS, *fields, *events} - names_in(page("plugins") + page("extending")) == filled_in


@pytest.mark.parametrize(("section", "kind"), [("bench", BenchSettings), ("tune", TuneSettings)])
def test_each_setting_is_described(section, kind):
    keys = {f"{section}.{field.name}" for field in dataclasses.fields(kind)}
    assert keys <= names_in(page("kernels-reference"))
