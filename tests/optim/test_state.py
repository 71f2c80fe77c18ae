"""Each kind of optimizer resumes bit for bit, and no way of splitting a step changes it."""

import dataclasses
import functools

import pytest
import torch
from safetensors.torch import load, save

from orthotrain import (
    Batch,
    Config,
    ModelConfig,
    OptimizerConfig,
    TrainerConfig,
    UsageError,
    bind,
    build_model,
)
from orthotrain.optim.state_dicts import pack, unpack
from orthotrain.system.sharding import assign, gathered
from orthotrain.system.world import World, run_ranks
from orthotrain.training.step import TrainStep

# Two ranks split an odd number of rows unevenly.
SHAPE = ModelConfig(layers=2, width=12, heads=2, mlp_width=9, vocab_size=17, sequence_length=8)
GROUPS = [{"match": "blocks.0.down", "frozen": True}, {"match": "blocks.1.*", "lr_scale": 0.5}]
CLASSES = "Adadelta Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop Adafactor Muon"
OPTIMIZERS = {
    "adamw": {},
    "muon": {},
    "torch.optim.SGD": {"momentum": 0.9},
    "tests.optim.own.Quirky": {},
    "tests.optim.own.Noisy": {},
} | {f"torch.optim.{name}": {} for name in CLASSES.split()}
SPLIT = [*list(OPTIMIZERS)[:5], "torch.optim.NAdam"]


def trained(name, steps, saved=None, *, device="cpu", dtype=torch.float32, **trainer):
    """The weights and the state after these steps, as a checkpoint has them, and the readings."""
    optimizer = OptimizerConfig(name=name, options=OPTIMIZERS[name], lr=0.01, groups=GROUPS)
    trainer = TrainerConfig(steps=8, batch_size=4, log_layers=True, **trainer)
    ops = bind(model=SHAPE, device=device, dtype=dtype)
    model = build_model(SHAPE, ops)
    config = Config(model=SHAPE, optimizer=optimizer, trainer=trainer)
    step, readings = TrainStep(model, ops, config, World.current()), []
    if saved:
        for key, weight in model.state_dict().items():
            assign(weight, saved.weights[key])
        step.load_state(saved.state)
    for number in steps:
        ids = torch.randint(17, (2, 4, 8), generator=torch.Generator().manual_seed(number))
        readings.append(step(number, Batch(*ids))[1].cpu())
    files = (
        {key: gathered(x).cpu() for key, x in y.items()} for y in (model.state_dict(), step.state())
    )
    return Saved(*(load(save(tensors)) for tensors in files), readings[-1], step.uses_graphs)


@dataclasses.dataclass
class Saved:
    weights: dict
    state: dict
    readings: torch.Tensor
    graphs: bool

    def assert_equal(self, other):
        torch.testing.assert_close(
            *((x.weights, x.state, x.readings) for x in (self, other)), rtol=0, atol=0
        )

    def assert_close(self, other):
        torch.testing.assert_close(self.weights, other.weights, rtol=0, atol=2e-5)
        torch.testing.assert_close(self.readings, other.readings, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_resume_equals_an_unbroken_run(name):
    trained(name, [3, 4], trained(name, [1, 2])).assert_equal(trained(name, [1, 2, 3, 4]))


@pytest.mark.parametrize("name", list(OPTIMIZERS)[:4])
def test_state_that_lacks_any_tensor_is_refused(name):
    saved = trained(name, [1])
    assert not any("blocks.0.down" in key for key in saved.state)  # which is frozen
    for lost in [key for key in saved.state if "blocks.1.down" in key or key == "outline"]:
        rest = {key: x for key, x in saved.state.items() if key != lost}
        with pytest.raises(UsageError, match=f"optimizer state lacks {lost}"):
            trained(name, [2], dataclasses.replace(saved, state=rest))


def sparsely_trained(**trainer):
    shape = dataclasses.replace(SHAPE, block="tests.model.blocks.SparselyRouted")
    ops = bind({"recompute": trainer.pop("recompute", "off")}, model=shape)
    model, config = build_model(shape, ops), Config(model=shape, trainer=TrainerConfig(**trainer))
    step = TrainStep(model, ops, config, World.current())
    for number in 1, 2, 3:
        ids = torch.randint(17, (2, 4, 8), generator=torch.Generator().manual_seed(number))
        step(number, Batch(*ids))
    return {key: gathered(x) for key, x in (model.state_dict() | step.state()).items()}


def sparsely_on_two_ranks(device):
    return [
        sparsely_trained(strategy=strategy, **switches)
        for strategy in ("ddp", "fsdp")
        for switches in ({}, {"micro_batch_size": 1, "recompute": "on"})
    ]


def test_ranks_that_leave_out_different_experts_give_the_result_of_one_process():
    alone = sparsely_trained()
    assert {int(x) for key, x in alone.items() if key.startswith("step/")} == {0, 1, 2, 3}
    for run in run_ranks(sparsely_on_two_ranks, 2):
        torch.testing.assert_close(run, alone, rtol=0, atol=2e-5)


def on_two_ranks(device, halfway):
    runs = {}
    for name in SPLIT:
        first = trained(name, [1, 2], strategy="fsdp")
        runs[name] = {
            "ddp": trained(name, [1, 2, 3, 4], strategy="ddp"),
            "fsdp": trained(name, [1, 2, 3, 4], strategy="fsdp"),
            "fsdp, resumed": trained(name, [3, 4], first, strategy="fsdp"),
            "fsdp, from one process": trained(name, [3, 4], halfway[name], strategy="fsdp"),
            "first": first,
        }
    return runs


def test_micro_batches_ddp_and_fsdp_give_the_result_of_one_process():
    halfway = {name: trained(name, [1, 2]) for name in SPLIT}
    for name, runs in run_ranks(functools.partial(on_two_ranks, halfway=halfway), 2).items():
        runs["one process, from fsdp"] = trained(name, [3, 4], runs.pop("first"))
        runs["micro-batches"] = trained(name, [1, 2, 3, 4], micro_batch_size=3)
        runs["fsdp, resumed"].assert_equal(runs["fsdp"])
        alone = trained(name, [3, 4], halfway[name])
        for run in runs.values():
            run.assert_close(alone)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_on_a_gpu_graphs_and_resumes_change_no_bit(name, caplog):
    gpu = {"device": "cuda:0", "dtype": torch.bfloat16}
    eager = trained(name, range(1, 9), cuda_graphs=False, **gpu)
    resumed = trained(name, range(5, 9), trained(name, range(1, 5), **gpu), **gpu)
    resumed.assert_equal(eager)
    uncaptured = ".SGD", "Quirky", "Noisy", "Adagrad", "Adafactor", "Muon"
    assert resumed.graphs != name.endswith(uncaptured)
    assert resumed.graphs != (f"CUDA graphs are off: optimizer.name={name}" in caplog.text)


def test_tensors_whose_paths_read_alike_are_all_kept():
    w, x, y, z = torch.arange(4)
    state, cpu = {"a/b": w, "a": {"b": x}, 1: y, "1": z}, torch.device("cpu")
    assert unpack(pack(state, cpu), cpu) == state
