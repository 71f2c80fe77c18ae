"""An op may add a micro-batch's gradient to the sum so far, and nobody who watches can tell."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from orthotrain import Batch, DropoutKey, take_gradient
from orthotrain.ops.accumulation import accumulating
from orthotrain.training.backprop import Backprop


class Scale(torch.autograd.Function):
    """x · weight. It notes each sum that it is given."""

    @staticmethod
    def forward(ctx, x, weight, given):
        ctx.x, ctx.weight, ctx.given = x, weight, given
        return x * weight

    @staticmethod
    def backward(ctx, dy):
        total = take_gradient(ctx.weight)
        ctx.given.append(None if total is None else total.tolist())
        return None, dy * ctx.x if total is None else total.add_(dy * ctx.x), None


@pytest.fixture
def weight():
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([100.0])
    return weight


def scaled(weight, given, by=3.0):
    return Scale.apply(torch.tensor([by]), weight, given)


def accumulate(loss):
    with accumulating(loss):
        loss.backward()


def test_the_sum_comes_back_without_a_copy_before_the_hooks_that_wait_for_it(weight):
    given, seen, address = [], [], weight.grad.data_ptr()
    weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.item()))
    accumulate(scaled(weight, given))
    assert (given, seen, weight.grad.data_ptr()) == ([[100]], [103], address)


def test_a_weight_with_several_uses_gets_each_once(weight):
    accumulate(scaled(weight, given := []) + 20 * weight + scaled(weight, given, by=5.0))
    assert (given, weight.grad.item()) == ([[100], None], 128)


@pytest.mark.parametrize("place", ["weight", "op", "before the sum", "after the sum"])
def test_a_hook_on_the_way_sees_one_micro_batch(place, weight):
    y, end, seen = scaled(weight, given := []), get_gradient_edge(weight).node, []
    {
        "weight": lambda: weight.register_hook(lambda x: seen.append(x.item())),
        "op": lambda: y.grad_fn.register_hook(lambda x, _: seen.append(x[1].item())),
        "before the sum": lambda: end.register_prehook(lambda x: seen.append(x[0].item())),
        "after the sum": lambda: end.register_hook(lambda _, x: seen.append(x[0].item())),
    }[place]()
    accumulate(y)
    assert (given, seen, weight.grad.item()) == ([[0]], [3], 103)


def test_no_other_backward_gives_the_sum_away(weight):
    given, inner = [], []
    scaled(weight, given).backward()
    y, other = weight * 0, scaled(weight, given)
    y.grad_fn.register_prehook(lambda _: inner.extend(torch.autograd.grad(other, weight)))
    accumulate(y)
    assert (given, inner, weight.grad.item()) == ([None, None], [3], 103)


def test_a_tensor_that_is_not_the_ops_own_input_keeps_its_sum(weight):
    y = scaled(2 * weight, given := [])
    y.grad_fn.weight = weight
    accumulate(y)
    assert (given, weight.grad.item()) == ([None], 106)


@pytest.mark.parametrize("strategy", [None, "ddp"])
def test_a_step_gives_each_later_micro_batch_the_sum(strategy, weight):
    class Model(nn.Module):
        def forward(self, tokens, targets, key=None):
            return Scale.apply(tokens.sum(0).float(), self.weight, given).sum()

    given, model, tokens = [], Model(), torch.tensor([[1], [2], [4]])
    model.weight = weight
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        backprop = Backprop(model, torch.float32, micro_batch_size=1, strategy=strategy)
        for _ in range(2):
            weight.grad = None
            backprop(Batch(tokens, tokens), DropoutKey(0), 1.0)
            assert (given[-3:], weight.grad.item()) == ([None, [1], [3]], 7)
    finally:
        torch.distributed.destroy_process_group()
