"""A plugin's own op, gate and model, and the preflight before training with one."""

import pytest
import torch
from torch import nn

import orthotrain
from orthotrain import Call, Case, Gate, GateConfig, Implementation, Measure, Op, run_gates
from tests.gates import sound
from tests.gates.support import BASELINES, failing, on_cpu, registry_with

SOFTCAP = Op(
    name="softcap",
    reference=lambda x, cap: cap * (x / cap).tanh(),
    cases=lambda: [Case("odd", lambda draw: Call(draw.activation(3, 67, std=4), 5.0))],
)


class Capped(nn.Module):
    """Plain PyTorch layers around the new op, and no dropout."""

    def __init__(self, config, ops):
        super().__init__()
        self.ops = ops
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.mix = nn.Linear(config.width, config.width)

    def forward(self, tokens, targets=None, *, key=None):
        hidden = self.ops.softcap(self.mix(self.embedding(tokens)), 2.0)
        if targets is None:
            return nn.functional.linear(hidden, self.embedding.weight)
        return self.ops.loss(hidden, self.embedding.weight, targets)


def test_naming_what_the_model_never_calls_is_refused():
    config = on_cpu({"recompute": "on"}, model={"_target_": f"{__name__}.Capped"})
    registry = registry_with(ops=[SOFTCAP])
    with pytest.raises(orthotrain.Declined, match=r"never calls ops\.recompute"):
        run_gates(config, registry=registry)
    assert run_gates(config, GateConfig(op="recompute", case="block"), registry=registry).passed


def test_a_new_op_in_a_users_model_is_gated_in_every_layer():
    by_sigmoid = Implementation(
        "softcap",
        "good",
        lambda x, cap: (cap * (2 * (2 * x.float() / cap).sigmoid() - 1)).to(x.dtype),
    )
    clamped = Implementation("softcap", "bad", lambda x, cap: x.clamp(-cap, cap))
    registry = registry_with(by_sigmoid, clamped, ops=[SOFTCAP])
    config = on_cpu(precision="auto", model={"_target_": f"{__name__}.Capped"})
    report = run_gates(config, GateConfig(level="brief", op="softcap"), registry=registry)
    assert report.culprits == [{"ops.softcap": "bad"}]

    report = run_gates(config, GateConfig(layer="orthogonality"), registry=registry)
    assert report.culprits == [{"ops.softcap": "bad"}]
    assert report.findings[0].departure.op == "softcap"
    reasons = {result.check.name: result.reason for result in report.results}
    assert reasons["orthogonality/ops.attention"] == "the model never calls this op"

    report = run_gates(config, GateConfig(layer="invariants"), registry=registry)
    assert report.passed > 0 == report.failed
    assert "no use of model.dropout" in "".join(result.reason for result in report.results)


def test_cases_that_raise_are_a_failed_check():
    broken = Op(name="broken", reference=lambda x: x, cases=lambda: 1 / 0)
    report = run_gates(on_cpu(), GateConfig(op="broken"), registry=registry_with(ops=[broken]))
    assert "ZeroDivisionError" in failing(report)[0].reason


def test_a_custom_gate_meets_each_implementation_and_blames_one():
    def zero_stays_zero(ops):
        zeros = torch.zeros(4, device=ops.device, dtype=ops.dtype)
        yield Measure("swiglu(0, 0)", ops.swiglu(zeros, zeros).abs().max(), 0)

    shifted = Implementation("swiglu", "mine", lambda gate, up: sound.swiglu(gate, up) + 1)
    registry = registry_with(shifted, gates=[Gate("zero", zero_stays_zero)])
    report = run_gates(on_cpu(), GateConfig(layer="custom"), registry=registry)
    assert report.passed
    assert report.culprits == [{"ops.swiglu": "mine"}]
    assert "swiglu(0, 0): error 1, bound 0" in report.explain()


def _declines(ops):
    raise orthotrain.Declined("not today")


def test_what_a_custom_gate_may_answer():
    gates = [
        Gate("none", lambda ops: None),
        Gate("measure", lambda ops: Measure("x", 1, 2)),
        Gate("false", lambda ops: False),
        Gate("nan", lambda ops: [Measure("x", float("nan"), 2)]),
        Gate("numbers", lambda ops: [1, 2]),
        Gate("declines", _declines),
        Gate("slow", lambda ops: False, slow=True),
    ]
    registry = registry_with(gates=gates)
    report = run_gates(on_cpu(BASELINES), GateConfig(layer="custom"), registry=registry)
    statuses = [result.status for result in report.results]
    assert statuses == 2 * ["passed"] + 3 * ["failed"] + 2 * ["skipped"]
    assert report.culprits == [{"gate.case": name} for name in ("false", "nan", "numbers")]
