"""What a caller gets back, what is refused, and how a failure is reproduced."""

import copy
import itertools
import json
import random
import runpy
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import orthotrain
from orthotrain import RunFailed, Subject, Switch, UsageError, gate_model
from orthotrain.testing import gate_tests
from tests.orthotrain_modules import models, planted
from tests.orthotrain_modules.models import mean_square, seeded

X = torch.arange(12.0).view(4, 3) / 12
HARMLESS = Switch("harmless", model=lambda model: None)


def state():
    flags = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
    flags += torch.backends.cuda.flash_sdp_enabled(), torch.is_grad_enabled()
    return (
        flags,
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )


def test_the_model_the_generators_and_the_flags_come_back_untouched():
    def meddle(model):
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.enable_flash_sdp(False)
        np.random.seed(random.randrange(99))

    subject = seeded(models.resnet, norm=nn.BatchNorm2d)
    weights, batch = copy.deepcopy((subject.model.state_dict(), subject.batch))
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.no_grad(), torch.autocast("cpu"):
            before = state()
            report = gate_model(subject, switches=["autocast", Switch("x", model=meddle)])
            assert state() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (report.passed, report.failed) == (6, 0)
    assert max(x.worst.bound for x in report.results if x.check.precision == "fp32") < 1e-4
    torch.testing.assert_close((subject.model.state_dict(), subject.batch), (weights, batch))
    assert all(weight.grad is None for weight in subject.model.parameters())
    assert not any("forward" in vars(module) for module in subject.model.modules())


def test_the_default_loss_is_the_models_own_and_the_report_can_be_written(tmp_path):
    class WithLoss(nn.Linear):
        def forward(self, x, labels):
            return SimpleNamespace(loss=(super().forward(x) - labels).square().mean())

    report = gate_model(WithLoss(3, 3).eval(), {"x": X, "labels": X}, folder=tmp_path)
    written = json.loads((tmp_path / "gates.json").read_text())
    assert written["passed"] == report.passed > 0 == report.failed
    assert "eval mode" in written["notes"][0]
    reasons = {check["name"]: check.get("reason") for check in written["checks"]}
    assert "never calls scaled_dot_product_attention" in reasons["orthogonality/sdpa"]
    assert "gate.level=full" in reasons["orthogonality/compile"]


class Locked(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.lock = threading.Lock()


def leaky():
    outside = SimpleNamespace(gain=1.0)
    switch = Switch("leaky", model=lambda model: setattr(outside, "gain", 1.01))
    return {"loss": lambda model, x: mean_square(model, x) * outside.gain, "switches": [switch]}


def with_own_model():
    model = nn.Linear(3, 3)
    return {"model": model, "loss": lambda _, x: model(x).sum()}


def unseedable():
    calls = itertools.count(1)
    return {"loss": lambda model, x: mean_square(model, x) * next(calls)}


REFUSED = {
    "must be a torch.nn.Module": {"model": print},
    "no parameter that takes a gradient": {"model": nn.Linear(3, 3).requires_grad_(False)},
    "lazy modules": {"model": nn.LazyLinear(3)},
    "too large to gate here.*\n.*two layers": {"model": nn.Linear(10**6, 10**6, device="meta")},
    "copy.deepcopy raised": {"model": Locked()},
    "batch must be a tensor": {"batch": "text"},
    "this batch is not a dict": {"loss": None},
    r"scalar tensor, or \(sum, count\). It gave shape \(4, 3\)": {"loss": lambda m, x: m(x)},
    "can't be computed: it raised RuntimeError": {"batch": torch.ones(4, 5)},
    "not finite": {"loss": lambda model, x: model(x).sum() * torch.nan},
    "every gradient is zero": {"loss": lambda model, x: model(x).sum().detach()},
    "reaches the model that you passed in": with_own_model(),
    "different gradients each time": unseedable(),
    "left a change behind": leaky(),
    "Did you mean checkpoint": {"switches": ["checkpiont"]},
    "No switch was named": {"switches": []},
    "both harmless=true": {"switches": [HARMLESS, HARMLESS]},
    "no repeated blocks": {"switches": ["checkpoint", HARMLESS]},
    "never calls scaled_dot_product_attention": {"switches": ["sdpa", HARMLESS]},
    "never calls the model's repeated blocks": {
        "model": nn.ModuleDict({"used": nn.Linear(3, 3), "rest": nn.ModuleList([nn.Linear(3, 3)])}),
        "loss": lambda model, x: model["used"](x).sum(),
        "switches": ["checkpoint"],
    },
    "both halves of the batch give the same": {
        "loss": lambda model, _: mean_square(model, X),
        "switches": ["micro_batches"],
    },
    "returned a function": {"switches": [Switch("x", model=lambda model: lambda x: 2 * model(x))]},
    "only one sample": {"batch": X[:1], "switches": ["micro_batches"]},
    "x=true can't be applied: it raised ZeroDivisionError": {
        "switches": [HARMLESS, Switch("x", model=lambda model: 1 / 0)]
    },
    r"no \(3, 3\) weight weight": {"switches": [Switch("x", model=lambda _: nn.Linear(3, 2))]},
    "gate.only can't use autocast=fp8": {"only": {"autocast": "fp8"}},
    "gate.layer=custom selects no check": {"layer": "custom"},
    "gate.op is for ops": {"op": "rope"},
    "lvel is not a setting": {"lvel": "full"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_checked_is_refused(message):
    arguments = {"model": nn.Linear(3, 3), "batch": X, "loss": mean_square} | REFUSED[message]
    with pytest.raises(UsageError, match=message):
        gate_model(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "would change nothing"),
        ({"value": print}, "Pass a function as model="),
        ({"context": torch.autocast("cpu")}, "must be a function"),
    ],
)
def test_a_switch_that_is_written_wrongly(arguments, message):
    with pytest.raises(UsageError, match=message):
        Switch("mine", **arguments)


SCRIPT = """
from orthotrain import gate_model as check
from tests.orthotrain_modules import models, planted

café = models.tied(layers=1, p=0.0)
report = check(
    café.model, café.batch,
    loss=lambda net, pair: models.classify(net, pair),  # a comment
    switches=["checkpoint", planted.fused(1.01)],
)
"""


def reproduces(report, names):
    with pytest.raises(RunFailed, match="0 passed, 1 failed") as again:
        exec(report.findings[0].command, names)
    return report.findings[0].example.detail in str(again.value)


def test_the_printed_call_works_in_the_script_that_printed_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT, encoding="utf-8")
    names = runpy.run_path(str(tmp_path / "script.py"))
    assert reproduces(names["report"], names)


def test_the_printed_call_works_at_a_prompt_that_keeps_no_source():
    names = {"orthotrain": orthotrain, "net": seeded(planted.slightly_wrong)}
    exec("report = orthotrain.gate_model(net, seed=3)", names)
    assert reproduces(names["report"], names)


def test_a_plugin_adds_and_replaces_switches_and_adapts_a_subject():
    def switches(model):
        off = Switch("autocast", "mine", model=lambda model: None)
        return [planted.fused(1.01), off] if isinstance(model, models.LanguageModel) else []

    def adapt(subject):
        batch = subject.batch or models.text()
        return Subject(subject.model, batch, models.classify, default_switches=["micro_batches"])

    hooks = {"orthotrain_switches": switches, "orthotrain_adapt_subject": adapt}
    plugin = SimpleNamespace(**{name: orthotrain.hookimpl(hook) for name, hook in hooks.items()})
    model = seeded(models.tied, layers=1, p=0.0).model
    report = gate_model(model, registry=orthotrain.Registry({"mine": plugin}))
    assert report.culprits == [{"fused": True}]
    assert report.advice.endswith(": autocast=mine micro_batches=true")


def test_workers_give_the_results_of_this_process(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as in a worker, since the count decides the rounding
    subject = seeded(planted.slightly_wrong)
    here, there = (gate_model(subject, workers=count) for count in (0, 1))
    assert [x.detail for x in there.results] == [x.detail for x in here.results]
    assert there.culprits == [{"fused": True}]


def test_in_pytest_each_switch_is_a_test():
    test = gate_tests(subject=planted.slightly_wrong)
    checks = {check.name.partition("/")[2]: check for check in test.pytestmark[0].args[1]}
    test(checks["checkpoint=on"])
    with pytest.raises(
        pytest.fail.Exception, match=r"(?s)Culprit: +fused=true\n.*gate subject=tests"
    ):
        test(checks["fused=True"])
