"""The caller's autocast reaches neither the forward nor the backward of an op."""

import pytest
import torch

import orthotrain
from tests.orthotrain_triton.calls import OPS, call_of, results

CPU = torch.device("cpu")
ON_A_CPU = [
    (one.op, one.name)
    for one in orthotrain.Registry().implementations
    if one.built_in and one.op in OPS and one.runs_on(CPU) and one.plugin != "triton"
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("op", "name"), ON_A_CPU)
def test_every_implementation_gives_the_same_bits_inside_autocast(op, name, dtype):
    function = orthotrain.implementation(op, name)
    call = call_of(op, orthotrain.Inputs(CPU, torch.float32 if name == "native" else dtype))
    if name == "sdpa":
        call.kwargs.clear()
    expected = results(function, call)

    def forward_outside(*args, **kwargs):
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    with torch.autocast("cpu", torch.bfloat16):
        for one in function, forward_outside:
            torch.testing.assert_close(results(one, call), expected, rtol=0, atol=0)


def test_a_compiled_kernels_backward_is_outside_autocast_too():
    function = orthotrain.implementation("attention", "flash")
    call = call_of("attention", orthotrain.Inputs(CPU, torch.float32))
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    expected = results(compiled, call)
    with torch.autocast("cpu", torch.bfloat16):
        got = results(torch.autocast("cpu", enabled=False)(compiled), call)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_the_callers_own_layers_keep_its_autocast_in_backward():
    call, seen = call_of("mlp", orthotrain.Inputs(CPU, torch.float32)), []
    with torch.autocast("cpu", torch.bfloat16):
        before = call.args[0] * 2
        after = orthotrain.implementation("mlp", "native")(before, *call.args[1:]) * 2
        for x in before, after:
            x.grad_fn.register_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
        after.sum().backward()
        assert [*seen, torch.is_autocast_enabled("cpu")] == [True] * 3
