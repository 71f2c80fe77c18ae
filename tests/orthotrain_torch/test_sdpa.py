import pytest
import torch

import orthotrain
from orthotrain import Inputs
from orthotrain.gates.calls.variants import LAYOUTS, laid_out


@pytest.mark.gpu
@pytest.mark.parametrize("input_layout", ["dense", "permuted"])
def test_gradients_do_not_depend_on_the_layouts_of_earlier_ones(input_layout):
    draw = Inputs(torch.device("cuda"), torch.float16)
    *inputs, upstream = (draw.activation(2, 3, 72, 64) for _ in range(4))
    inputs = [laid_out(x, input_layout).requires_grad_() for x in inputs]

    def gradients(name, layout):
        out = orthotrain.implementation("attention", name)(*inputs)
        return torch.autograd.grad(out, inputs, laid_out(upstream, layout))

    expected = gradients("composed", "dense")
    for layout in LAYOUTS:
        torch.testing.assert_close(gradients("sdpa", layout), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 128])
def test_compiled_gradients_are_right_after_an_eager_call(window):
    draw = Inputs(torch.device("cuda"), torch.float16)
    *inputs, upstream = (draw.activation(2, 512, 3, 64).transpose(1, 2) for _ in range(4))
    inputs = [x.detach().requires_grad_() for x in inputs]
    composed, sdpa = (orthotrain.implementation("attention", x) for x in ("composed", "sdpa"))

    def gradients(attention):
        return torch.autograd.grad(attention(*inputs, window=window), inputs, upstream)

    expected = gradients(composed)
    for attention in sdpa, torch.compile(sdpa, fullgraph=True):
        torch.testing.assert_close(gradients(attention), expected, rtol=1e-2, atol=1e-2)
