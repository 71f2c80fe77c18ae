"""A model's weights are drawn or read one at a time, and equal those of a plain build."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import orthotrain
from orthotrain import ModelConfig, Session, bind, build_model
from tests.training.runs import small_config

SHAPE = {"layers": 2, "heads": 2, "width": 16, "mlp_width": 24, "vocab_size": 256}


def stock():
    layer = nn.TransformerEncoderLayer(16, 2, 24)
    return [nn.Embedding(9, 16, padding_idx=2), layer, copy.deepcopy(layer), nn.LSTM(4, 4)]


def drawn_again():
    layers = [nn.Linear(16, 16) for _ in range(6)]
    nn.init.normal_(layers[3].weight, std=0.1)
    nn.init.trunc_normal_(layers[0].weight)
    nn.init.orthogonal_(layers[2].weight)
    layers[1].weight.data.mul_(0.5).add_(1)
    layers[4].weight.data = torch.randn(16, 16) / 4
    layers[5].bfloat16()
    return layers


def other_draws():
    first, order = nn.Linear(16, 16), torch.randperm(16)
    first.register_buffer("order", order)
    first.register_buffer("noise", 2 * torch.rand(17), persistent=False)
    return [first, nn.Linear(16, 16), nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))]


def own_seeds():
    layers = [nn.Linear(16, 16)]
    with torch.random.fork_rng():
        layers.append(nn.Linear(16, 16))
        torch.manual_seed(torch.initial_seed())
        layers.append(nn.Linear(16, 16))
    layers.append(nn.Linear(16, 16))
    twin = torch.Generator().set_state(torch.get_rng_state())
    nn.init.normal_(layers[0].weight, generator=torch.Generator().manual_seed(1))
    nn.init.normal_(layers[1].weight, generator=twin)
    return layers


def read_back():
    layers = [nn.Linear(16, 16) for _ in range(5)]
    layers[0].weight.detach().numpy()[0] += 1
    layers[1].register_buffer("first", layers[1].weight.data)
    layers[2].bias = nn.Parameter(torch.tensor(layers[2].weight.tolist()[0]))
    layers[3].weight = layers[4].weight
    return layers


def shared_memory():
    layers = [nn.Linear(16, 16) for _ in range(5)]
    layers[1].weight.data = layers[0].weight.data
    layers[3].weight = nn.Parameter(layers[2].weight)
    array = layers[4].weight.detach().numpy()
    nn.init.normal_(layers[4].weight)
    array[0] = 0
    return [*layers, nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)]


SCRIPTED = """
def noisy(x: Tensor):
    return x + torch.randn_like(x)
"""


def scripted():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = nn.Parameter(torch.jit.CompilationUnit(SCRIPTED).noisy(first.weight))
    nn.functional.dropout(first.bias.data, inplace=True)
    return [first, second, nn.Linear(16, 16)]


def by_address():
    """DLPack takes a tensor's address in C++, as an extension does."""
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.bias = nn.Parameter(torch.from_dlpack(torch.to_dlpack(torch.randn(16))) + 1)
    return [first, second]


KINDS = stock, drawn_again, other_draws, own_seeds, read_back, shared_memory, scripted, by_address
PARTS = {x.__name__: x for x in KINDS}


class Parts(nn.ModuleList):
    def __init__(self, config, ops):
        super().__init__(PARTS[config.options["parts"]]())


@pytest.mark.parametrize("parts", [None, *PARTS])
def test_the_weights_are_those_of_a_plain_build(parts):
    own = {"_target_": f"{__name__}.Parts", "options": {"parts": parts}} if parts else {}
    shape = ModelConfig(**SHAPE, tie_embeddings=False, **own)
    model = build_model(shape, ops := bind(model=shape), seed=5)
    with torch.random.fork_rng():
        torch.manual_seed(5)
        plain = type(model)(shape, ops).float()
    ours, theirs = (x.state_dict() | dict(x.named_buffers()) for x in (model, plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert len({x.data_ptr() for x in model.parameters()}) == len(
        {x.data_ptr() for x in plain.parameters()}
    )


def test_no_weight_is_drawn_that_a_file_replaces(tmp_path):
    def draws(function, *arguments):
        with torch.profiler.profile() as profile:
            function(*arguments)
        return sum(event.name == "aten::normal_" for event in profile.events())

    config = small_config()
    (session := Session(config)).step()
    assert draws(build_model, session.config.model, session.ops) == 9
    assert draws(orthotrain.load_model, session.save(tmp_path)) == 0


def test_a_constructor_may_call_compiled_code_and_nothing_else_gets_compiled(monkeypatch):
    graphs = []
    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)

    def compiled():
        first, second = nn.Linear(16, 16), nn.Linear(16, 16)
        second.weight = nn.Parameter(doubled(first.weight.data))
        return [first, second]

    monkeypatch.setitem(PARTS, "compiled", compiled)
    test_the_weights_are_those_of_a_plain_build("compiled")
    assert len(graphs) <= 1


def test_a_model_that_is_built_again_gets_the_same_draws_from_every_generator(monkeypatch):
    drawn = []

    def drawing():
        drawn.append((random.random(), np.random.rand()))
        return by_address()

    monkeypatch.setitem(PARTS, "drawing", drawing)
    shape = ModelConfig(**SHAPE, _target_=f"{__name__}.Parts", options={"parts": "drawing"})
    build_model(shape, bind(model=shape))
    first, second = drawn
    assert first == second
