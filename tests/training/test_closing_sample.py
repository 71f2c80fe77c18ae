"""Where a GPU run generates its closing sample. Choosing that needs no GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from orthotrain import (
    Call,
    Case,
    Config,
    Implementation,
    ModelConfig,
    Op,
    Registry,
    bind,
    build_model,
    hookimpl,
)
from orthotrain.registry import default_registry
from orthotrain.training.closing_sample import CPU_SAMPLE_PARAMETERS, sampling_ops

ON_THE_CPU, ON_THE_GPU = ("cpu", torch.float32), ("cuda", torch.bfloat16)


def place_of_sample(shape, parameters, registry):
    gpu = SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16, implementations={})
    model = build_model(replace(shape, vocab_size=4), bind())
    run = SimpleNamespace(config=Config(model=shape), ops=gpu, model=model)
    ops = sampling_ops(run, parameters, registry) or gpu
    return ops.device.type, ops.dtype


@pytest.mark.parametrize(
    ("shape", "parameters", "place"),
    [
        (ModelConfig(), CPU_SAMPLE_PARAMETERS, ON_THE_CPU),
        (ModelConfig(), CPU_SAMPLE_PARAMETERS + 1, ON_THE_GPU),
        (ModelConfig(block="tests.model.blocks.Routed"), 100, ON_THE_GPU),
        (ModelConfig(_target_="tests.model.blocks.Keyless"), 100, ON_THE_GPU),
    ],
)
def test_only_a_small_model_of_ours_leaves_the_gpu(shape, parameters, place):
    assert place_of_sample(shape, parameters, default_registry()) == place


def test_a_plugins_op_that_needs_the_gpu_keeps_the_sample_there():
    def double(x):
        return 2 * x

    case = Case("small", lambda draw: Call(draw.activation(2, 8)))
    op = Op(name="mine", reference=double, cases=lambda: [case], baseline="kernel")
    kernel = Implementation("mine", "kernel", double, devices=("cuda",))
    plugin = SimpleNamespace(
        orthotrain_ops=hookimpl(lambda: [op]),
        orthotrain_implementations=hookimpl(lambda: [kernel]),
    )
    assert place_of_sample(ModelConfig(), 100, Registry({"mine": plugin})) == ON_THE_GPU
