"""Each kernel's values and gradients, held to its op's reference by the gates.

The interpreter takes milliseconds for each program, so this is a choice among the gates' checks.
`orthotrain gate gate.interpreter=true` runs all the small ones.
"""

import pytest

from orthotrain import BUILT_IN_OPS, Config, GateConfig, TrainerConfig, run_gates
from tests.orthotrain_triton.calls import OPS

# The interpreter's NumPy warns of the infinities that kernels use on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

# The ops that are too slow for every small case. Attention has other tiles in each precision, and
# only the 16-bit ones are read through descriptors.
CHOSEN = {
    "attention": [
        ("fp32", "head-24"),
        ("fp32", "largest-key"),
        ("fp16", "more-queries"),
        ("fp16", "one-past-a-tile"),
        ("fp16", "fewer-queries"),
        ("fp16", "large-values"),
        ("fp16", "dropout-more-queries"),
        ("fp16", "dropout-all"),
        ("fp16", "window-past-tiles"),
        ("fp16", "documents-that-jump"),
        ("fp16", "documents-more-queries"),
        ("fp16", "window-documents-fewer-queries"),
    ],
    "loss": [
        ("fp32", "half-ignored"),
        ("fp32", "large-logits"),
        ("fp32", "aligned-past-a-tile"),
        ("fp32", "all-ignored"),
        ("fp32", "z-loss-large-logits"),
        ("fp32", "z-loss-negative-logits"),
        ("fp16", "narrow-weights"),
        ("fp32", "cap-far-away"),
        ("fp32", "cap-saturated"),
        ("fp32", "cap-one-past-a-tile"),
        ("fp16", "z-loss-large-logits"),
    ],
}


def cases_of(op):
    small = [case for case in BUILT_IN_OPS[op].cases() if case.size == "small"]
    every = [("fp32" if "fp32" in case.precisions else "fp16", case.name) for case in small]
    return CHOSEN.get(op, every)


@pytest.fixture
def gate(registry, device):
    def run(op, precision, case):
        config = Config(
            ops={op: "flash" if op == "attention" else "fused"},
            trainer=TrainerConfig(device=str(device), precision=precision),
        )
        report = run_gates(config, GateConfig(op=op, case=case, workers=0), registry=registry)
        assert not report.failed, report.explain()
        assert report.passed == len(report.results) > 0

    return run


@pytest.mark.parametrize(
    ("op", "precision", "case"), [(op, *case) for op in OPS for case in cases_of(op)]
)
def test_values_and_gradients(gate, op, precision, case):
    gate(op, precision, case)


@pytest.mark.parametrize("case", ["half-ignored", "large-logits", "z-loss-negative-logits"])
def test_the_loss_that_cards_other_than_hopper_use(gate, case, monkeypatch):
    monkeypatch.setattr("orthotrain_triton.hopper.loss.suits", lambda *_: False)
    gate("loss", "fp32", case)


@pytest.mark.parametrize("manner", ["layouts-[12]", "summed", "no-grad", "accumulated"])
@pytest.mark.parametrize("op", OPS)
def test_other_manners_of_calling_in_fp16(gate, op, manner):
    """Between them, the two layouts give every tensor strides that aren't dense."""
    gate(op, "fp16", f"{next(iter(BUILT_IN_OPS[op].cases())).name}.{manner}")


@pytest.mark.parametrize("manner", ["layouts-[12]", "summed", "accumulated"])
@pytest.mark.parametrize(("op", "case"), [("qkv_rope", "qk-norm-and-bias"), ("mlp", "relu2")])
def test_other_manners_of_calling_with_options(gate, op, case, manner):
    gate(op, "fp16", f"{case}.{manner}")
