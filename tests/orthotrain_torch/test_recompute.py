import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import orthotrain
from orthotrain import DropoutKey, ModelConfig, bind, build_model
from orthotrain.ops.properties import peak_allocation

SHAPE = ModelConfig(layers=6, width=64, mlp_width=176, vocab_size=16)
TOKENS = torch.zeros(4, 64, dtype=torch.int64)


def loss_with(recompute, attention="auto"):
    model = build_model(SHAPE, bind({"recompute": recompute, "attention": attention}, model=SHAPE))
    return lambda: model(TOKENS, TOKENS, key=DropoutKey(0))


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__.partition(".")[0])
        return operator(*args, **(kwargs or {}))


def test_each_mode_keeps_less_than_the_one_before():
    off, selective, on = (
        peak_allocation(loss_with(mode), TOKENS.device) for mode in ("off", "selective", "on")
    )
    assert on < off / 2
    assert on < selective < off


@pytest.mark.parametrize(
    ("attention", "operator"), [("flash", "flash_attention"), ("native", "attention")]
)
def test_selective_repeats_no_product_and_no_attention(attention, operator):
    counts = {}
    for mode in "off", "selective", "on":
        loss = loss_with(mode, attention)()
        with Counter() as counter:
            loss.backward()
        counts[mode] = counter.names.count("mm"), counter.names.count(operator)
    assert counts["selective"] == counts["off"]
    assert counts["on"][0] > counts["off"][0]
    assert counts["on"][1] == SHAPE.layers


@pytest.mark.parametrize("mode", ["on", "selective"])
def test_a_layer_that_draws_from_the_global_generator_draws_the_same_again(mode):
    x = torch.ones(64, requires_grad=True)
    y = orthotrain.implementation("recompute", mode)(torch.nn.Dropout(0.5), x)
    y.sum().backward()
    assert torch.equal(x.grad, y)
