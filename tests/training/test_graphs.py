import dataclasses

import pytest
import torch
from torch.nn import functional

from orthotrain import (
    Batch,
    Config,
    Declined,
    Decoder,
    ModelConfig,
    OptimizerConfig,
    Trainer,
    TrainerConfig,
    bind,
    build_model,
)
from orthotrain.system.graphs import Graphed
from orthotrain.training.graphs import wants_graphs
from orthotrain.training.step import TrainStep
from tests.training.runs import assert_same_weights, curve

SHAPE = ModelConfig(layers=2, width=32, heads=2, mlp_width=48, vocab_size=16, dropout=0.2)


def test_graphs_are_off_on_a_cpu_and_refused_if_asked_for():
    assert not wants_graphs("auto", bind())
    with pytest.raises(Declined, match="not on a GPU"):
        wants_graphs(True, bind())


def test_an_implementation_that_cannot_be_captured_is_named(caplog):
    ops = bind({"attention": "composed"})
    ops.device = torch.device("cuda")
    assert wants_graphs("auto", ops)
    ops.implementations["rope"] = dataclasses.replace(ops.implementations["rope"], capturable=False)
    assert not wants_graphs("auto", ops)
    assert "CUDA graphs are off: ops.rope=composed can't be captured" in caplog.text
    with pytest.raises(Declined, match=r"Use trainer\.cuda_graphs=false"):
        wants_graphs(True, ops)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_captured_steps_equal_eager_ones_and_never_wait_for_the_device(dtype):
    batches = torch.randint(16, (8, 2, 4, 64), generator=torch.Generator().manual_seed(0))
    runs = []
    for graphs in False, True:
        trainer = TrainerConfig(steps=8, batch_size=4, micro_batch_size=2, cuda_graphs=graphs)
        config = Config(model=SHAPE, trainer=trainer, optimizer=OptimizerConfig(warmup_steps=5))
        ops = bind(model=SHAPE, device="cuda:0", dtype=dtype)
        model = build_model(SHAPE, ops)
        step, readings = TrainStep(model, ops, config), []
        try:
            for number, batch in enumerate(batches, 1):
                torch.cuda.set_sync_debug_mode("error" if number > 3 else "default")
                readings.append(step(number, Batch(*batch))[1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert step.uses_graphs == graphs
        runs.append([*readings, *model.parameters()])
    torch.testing.assert_close(*runs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_function_that_waits_for_the_device_runs_uncaptured_and_says_where(caplog):
    x = torch.zeros((), device="cuda")
    graphed = Graphed(lambda: x.add_(1).item(), x.device, required=False)
    assert [graphed() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert not graphed.enabled
    assert "test_graphs.py" in caplog.text


@pytest.mark.gpu
def test_garbage_that_holds_an_earlier_graph_does_not_break_a_capture():
    x = torch.zeros((), device="cuda")
    earlier = [Graphed(lambda: x + 1, x.device)]
    assert [earlier[0]().item() for _ in range(4)] == [1] * 4

    def function():
        if torch.cuda.is_current_stream_capturing():
            cycle = [earlier.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(1_000_000)]  # which would set the collector off
        return x + 2

    later = Graphed(function, x.device)
    assert [later().item() for _ in range(4)] == [2] * 4


class Drawing(Decoder):
    """Each block also drops out with PyTorch's own generator."""

    def __init__(self, config, ops):
        super().__init__(config, ops)
        for block in self.blocks:
            block.attention.register_forward_hook(lambda _, __, y: functional.dropout(y, 0.5))


def trained(folder, model=SHAPE, ops=None, **trainer):
    pace = {"steps": 9, "batch_size": 4, "eval_tokens": 256, "sample_tokens": 0, "device": "cuda"}
    model = dataclasses.replace(model, vocab_size=None)
    config = Config(model=model, trainer=TrainerConfig(**pace, **trainer), ops=ops or {})
    return Trainer(config, folder).fit()


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["off", "on"])
def test_a_models_own_draws_are_those_of_an_eager_run(recompute, tmp_path):
    model = dataclasses.replace(SHAPE, _target_=f"{__name__}.Drawing")
    trained(tmp_path / "eager", model, cuda_graphs=False)
    result = trained(tmp_path / "auto", model, {"recompute": recompute}, audit_every=3)
    assert result.cuda_graphs == (recompute == "off")
    assert_same_weights(tmp_path / "eager", tmp_path / "auto")


@pytest.mark.gpu
def test_a_step_that_fills_the_gpu_goes_on_without_a_graph(tmp_path, monkeypatch):
    assert trained(tmp_path / "roomy").cuda_graphs
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    assert not trained(tmp_path / "full").cuda_graphs
    assert_same_weights(tmp_path / "roomy", tmp_path / "full")


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["off", "on"])
def test_audits_change_no_bit_even_if_the_graph_must_make_room(recompute, tmp_path, monkeypatch):
    ops = {"recompute": recompute}
    trained(tmp_path / "off", ops=ops, cuda_graphs=True, audit_every=0)
    trained(tmp_path / "roomy", ops=ops, cuda_graphs=True, audit_every=3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    trained(tmp_path / "tight", ops=ops, cuda_graphs=True, audit_every=3)
    for name in "roomy", "tight":
        assert_same_weights(tmp_path / "off", tmp_path / name)


@pytest.mark.gpu
def test_a_captured_validation_gives_the_losses_of_an_eager_one(tmp_path):
    pace = {"steps": 9, "eval_every": 3, "eval_tokens": 5000, "sample_tokens": 0, "device": "cuda"}
    for graphs in False, True:
        config = Config(trainer=TrainerConfig(**pace, cuda_graphs=graphs))
        Trainer(config, tmp_path / str(graphs)).fit()
    assert curve(tmp_path / "True", "val/loss") == curve(tmp_path / "False", "val/loss")


class Annealing(Decoder):
    passes = 0

    def loss(self, hidden, targets):
        self.passes += self.training
        return super().loss(hidden * (1 + 1 / (1 + self.passes)), targets)


@pytest.mark.gpu
def test_a_model_that_counts_in_python_is_not_captured(tmp_path):
    model = dataclasses.replace(SHAPE, _target_=f"{__name__}.Annealing")
    trained(tmp_path / "eager", model, cuda_graphs=False)
    assert not trained(tmp_path / "auto", model).cuda_graphs
    assert_same_weights(tmp_path / "eager", tmp_path / "auto")
