"""The FP8 projections' real kernels. tests/training/test_fp8.py has `trainer.precision=fp8`."""

import pytest
import torch

import orthotrain
from orthotrain import BUILT_IN_OPS, Config, GateConfig, Inputs, ModelConfig, Session, TrainerConfig
from tests.orthotrain_triton.calls import call_of, results
from tests.training.runs import assert_same_weights, resume, train

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

OPS = "linear", "mlp", "qkv_rope"


@pytest.fixture
def precision(device):
    return "bf16" if device.type == "cuda" else "fp16"


@pytest.fixture
def draw(device):
    return Inputs(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


@pytest.fixture
def linear(registry):
    return orthotrain.implementation("linear", "fp8", registry=registry)


@pytest.fixture
def gate(registry, device, precision):
    def run(op, case):
        trainer = TrainerConfig(device=str(device), precision=precision)
        config, gate = (
            Config(ops={op: "fp8"}, trainer=trainer),
            GateConfig(op=op, case=case, workers=0),
        )
        report = orthotrain.run_gates(config, gate, registry=registry)
        assert report.passed == len(report.results) > 0, report.explain()

    return run


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("linear", "plain.layouts-1"),
        ("mlp", "odd"),
        ("mlp", "relu2.each-frozen"),
        ("mlp", "relu2-zeros"),
        ("qkv_rope", "bias"),
        ("qkv_rope", "qk-norm"),
    ],
)
def test_values_and_gradients(gate, op, case):
    gate(op, case)


@pytest.mark.gpu
def test_products_that_fill_the_card(gate):
    gate("linear", "plain-wide*")


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [8192, 65536])
def test_a_deep_sum_of_one_sign_does_not_drift(linear, depth):
    """FP8 holds both values exactly, so all the error is the sum's."""
    x = torch.full((8192, depth), 1.5, device="cuda", dtype=torch.bfloat16)
    y = linear(x, torch.full((2048, depth), 1.25, device="cuda")).float()
    torch.testing.assert_close(y, torch.full_like(y, 1.875 * depth), rtol=0.02, atol=0)


def test_auto_never_takes_it(registry, device, draw):
    ops = orthotrain.bind(device=device, dtype=draw.dtype, registry=registry)
    assert "fp8" not in ops.names.values()


@pytest.mark.parametrize("outlier", [2.0**20, torch.inf, torch.nan])
def test_a_value_that_the_sample_misses_never_saturates(linear, draw, monkeypatch, outlier):
    monkeypatch.setattr("orthotrain_triton.fp8.quantise.SAMPLES", 1)
    x, weight = draw.activation(130, 16).detach(), torch.eye(16, device=draw.device)
    x[-1, 3], dy = outlier, x.clone().flip(0)
    dy[-1, 5] = outlier
    y = linear(x.requires_grad_(), weight)
    for got in y[-1, 3], torch.autograd.grad(y, x, dy)[0][-1, 5]:
        assert got == outlier if outlier < torch.inf else got.isnan()


def test_a_scale_changes_no_rounding(linear, draw):
    """So a sample gets the same result beside others that are larger, as in another split."""
    x, weight = draw.activation(16, 16, mean=4, std=0.5), draw.weight(16, 16)
    assert linear(torch.cat((x, 37 * x)), weight)[:16].equal(linear(x, weight))


def test_compiled_whole_it_gives_the_same_results(registry, draw):
    torch.compiler.reset()
    backend = "inductor" if draw.device.type == "cuda" else "aot_eager"
    for op in "mlp", "qkv_rope":
        function, call = orthotrain.implementation(op, "fp8", registry=registry), call_of(op, draw)
        compiled = torch.compile(function, fullgraph=True, backend=backend)
        torch.testing.assert_close(results(compiled, call), results(function, call), rtol=0, atol=0)


def test_recompute_and_the_weights_that_a_step_shares_change_no_bit(device, precision):
    """Without recompute a step rounds each weight once, and the next step must do so again."""
    model = ModelConfig(layers=1, heads=1, width=16, mlp_width=16, sequence_length=8, dropout=0)
    trainer = TrainerConfig(
        device=str(device), precision=precision, batch_size=2, micro_batch_size=1
    )
    ops = {name: op.baseline for name, op in BUILT_IN_OPS.items()} | {"mlp": "fp8"}
    del ops["swiglu"], ops["dropout"]
    weights = []
    for recompute in "off", "selective":
        config = Config(model=model, trainer=trainer, ops=ops | {"recompute": recompute})
        config.optimizer.lr = 1.0
        session = Session(config, registry=orthotrain.Registry())
        assert session.step()["train/loss"] != session.step()["train/loss"]
        weights.append(session.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_run_passes_its_audits_and_resumes_exactly(tmp_path):
    settings = (
        *("trainer.device=cuda", "trainer.precision=fp8", "optimizer.name=muon", "model.layers=1"),
        *("model.width=1024", "model.heads=8", "model.mlp_width=2048", "model.sequence_length=512"),
        *("trainer.batch_size=32", "trainer.micro_batch_size=16", "trainer.eval_tokens=4096"),
    )
    whole = train(tmp_path / "whole", *settings, "trainer.audit_every=8")
    resume(train(tmp_path / "paused", *settings, "trainer.pause_at=5"))
    assert_same_weights(whole, tmp_path / "paused")
