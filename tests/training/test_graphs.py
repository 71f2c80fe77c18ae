import dataclasses

import pytest
import torch

from orthotrain import (
    Config,
    Declined,
    ModelConfig,
    OptimizerConfig,
    TrainerConfig,
    bind,
    build_model,
)
from orthotrain.batch import Batch
from orthotrain.training.graphs import Graphed, wants_graphs
from orthotrain.training.step import TrainStep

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
                readings.append(step(number, Batch(*batch)))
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
