"""The kernels as PyTorch operators: under opcheck, torch.compile and graph capture."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orthotrain import DropoutKey, Inputs
from orthotrain.system.graphs import Graphed
from tests.orthotrain_triton.calls import (
    OPS,
    WITH_OPTIONS,
    call_of,
    results,
    with_options,
    with_terms,
)

each_call = pytest.mark.parametrize(
    ("op", "make"),
    [(op, call_of) for op in OPS]
    + [(op, with_options) for op in WITH_OPTIONS]
    + [(op, with_terms) for op in ("mlp", "qkv_rope")],
)


@pytest.fixture
def draw(device):
    return Inputs(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "orthotrain_triton":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@each_call
def test_every_operator_passes_opcheck(op, make, kernel, draw):
    function = kernel(op)
    with Recorder() as recorder:
        results(function, make(op, draw))
    assert recorder.calls
    for index, (operator, args) in enumerate(recorder.calls):
        # Only an op's first operator is differentiated, and a fusion does even that by itself.
        if index > 0 or op in ("qkv_rope", "mlp", "linear"):
            args = tuple(x.detach() if torch.is_tensor(x) else x for x in args)
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@each_call
def test_compiled_whole_it_gives_the_same_results(op, make, kernel, draw):
    torch.compiler.reset()
    backend = "inductor" if draw.device.type == "cuda" else "aot_eager"
    compiled = torch.compile(kernel(op), fullgraph=True, backend=backend)
    call = make(op, draw)
    torch.testing.assert_close(results(compiled, call), results(kernel(op), call))


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_replay_gives_the_same_bits_with_fresh_masks(op, kernel, draw):
    step, function = torch.tensor(0, device=draw.device), kernel(op)
    call = call_of(op, draw, DropoutKey(7, step))
    graphed = Graphed(lambda: results(function, call), draw.device)
    for number in range(5):
        step.fill_(number)
        expected = call_of(op, Inputs(draw.device, draw.dtype), DropoutKey(7, number))
        torch.testing.assert_close(graphed(), results(function, expected), rtol=0, atol=0)
